"""A Program as a JAX training step. It has the operators of the core workloads."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.program import ADAMW, SGD, Program, Step, in_rounds


def _conv(x: Any, w: Any, b: Any = None, *, strides: Any, pads: Any, group: int, **_: Any) -> Any:
    padding = [*zip(pads[:2], pads[2:])]
    y = lax.conv_general_dilated(x, w, strides, padding, feature_group_count=group)
    return y if b is None else y + b[:, None, None]


def _batch_norm(x: Any, scale: Any, bias: Any, *_: Any, epsilon: float, **__: Any) -> Any:
    y = jax.nn.standardize(x, (0, 2, 3), epsilon=epsilon)
    return y * scale[:, None, None] + bias[:, None, None]


def _attention(q: Any, k: Any, v: Any, mask: None, **_: Any) -> Any:
    return jax.nn.softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])) @ v


def _lstm(x: Any, W: Any, R: Any, input_bias: Any, state_bias: Any, **_: Any) -> Any:
    def step(state: Any, projected: Any) -> Any:
        i, f, g, o = jnp.split(projected + state[0] @ R.T, 4, axis=1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], R.shape[1]))
    (h, c), y = lax.scan(step, (zeros, zeros), x @ W.T + input_bias + state_bias)
    return y[:, None], h[None], c[None]


def _cross_entropy(x: Any, labels: Any, *_: Any, **__: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean()


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Gemm": lambda x, w, b, **_: x @ w + b,
    "ReLU": jax.nn.relu,
    "Gelu": lambda x, approximate: jax.nn.gelu(x, approximate == "tanh"),
    "Conv": _conv,
    "MaxPool": lambda x, kernel_shape, strides, **_: lax.reduce_window(
        x, -jnp.inf, lax.max, (1, 1, *kernel_shape), (1, 1, *strides), "VALID"
    ),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdims=True),
    "BatchNorm": _batch_norm,
    "LayerNorm": lambda x, scale, bias, epsilon, **_: (
        jax.nn.standardize(x, epsilon=epsilon) * scale + bias
    ),
    "Attention": _attention,
    "LSTM": _lstm,
    "ReduceMean": lambda x, axes, keepdims: x.mean(axes, keepdims=keepdims),
    "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), -1),
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "SoftmaxCrossEntropy": _cross_entropy,
}


def _sgd(count: Any, gradient: Any, value: Any, velocity: Any) -> Any:
    velocity = SGD["momentum"] * velocity + gradient
    return value - SGD["lr"] * velocity, velocity


def _adamw(count: Any, gradient: Any, value: Any, m: Any, v: Any) -> Any:
    m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
    change = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
    return value - ADAMW["lr"] * (change + ADAMW["weight_decay"] * value), m, v


def training(program: Program) -> Step:
    rule, slots = (_sgd, 1) if program.optimizer == "SGD" else (_adamw, 2)
    constants = {i: jnp.asarray(array) for i, array in program.constants.items()}
    inputs = [constants | {0: jnp.asarray(x)} for x in program.batches]
    weights = {
        i: (jnp.asarray(array), *[jnp.zeros_like(array) for _ in range(slots)])
        for i, array in program.parameters.items()
    }
    state = jnp.ones(()), weights

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, constants: Any) -> Any:
        count, weights = state
        loss_of = jax.value_and_grad(lambda values: program.run(OPERATORS, values | constants))
        loss, gradients = loss_of({i: value for i, (value, *_) in weights.items()})
        return (count + 1, {i: rule(count, gradients[i], *weights[i]) for i in weights}), loss

    def step(values: dict[int, jax.Array]) -> float:
        nonlocal state
        state, loss = update(state, values)
        return float(loss)

    return in_rounds(step, inputs)
