"""A Program as a PyTorch training step."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.program import ADAMW, SGD, Program


def _window(x: Any, pads: Any) -> Any:
    return 0 if pads is None else pads[: x.ndim - 2]


def _conv(
    x: Any, w: Any, b: Any = None, *, strides: Any, pads: Any, dilations: Any, group: int, **_: Any
) -> Any:
    return getattr(F, f"conv{x.ndim - 2}d")(x, w, b, strides, _window(x, pads), dilations, group)


def _conv_transpose(x: Any, w: Any, b: Any = None, *, strides: Any, pads: Any, **rest: Any) -> Any:
    return F.conv_transpose2d(x, w, b, strides, _window(x, pads), rest["output_padding"] or 0)


def _recurrent(function: Any, states: int) -> Callable[..., Any]:
    def run(x: Any, *weights: Any, **_: Any) -> Any:
        directions = len(weights) // 4
        zeros = x.new_zeros(directions, x.shape[1], weights[1].shape[1])
        initial = (zeros, zeros) if states == 2 else zeros
        y, *finals = function(x, initial, weights, True, 1, 0.0, True, directions == 2, False)
        return y.unflatten(2, (directions, -1)).transpose(1, 2), *finals

    return run


def _slice(x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> Any:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _unsqueeze(x: Any, axes: Any) -> Any:
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "MatMul": operator.matmul,
    "Gemm": lambda x, w, b=None, **_: F.linear(x, w.T, b),
    "ReLU": F.relu,
    "CheckBounds": lambda ids, **_: ids,
    "Elu": F.elu,
    "Gelu": F.gelu,
    "ReLU6": F.relu6,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda x, kernel_shape, strides, pads, **_: F.max_pool2d(
        x, kernel_shape, strides, _window(x, pads)
    ),
    "AveragePool": lambda x, kernel_shape, strides, pads, **_: F.avg_pool2d(
        x, kernel_shape, strides, _window(x, pads), count_include_pad=False
    ),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "Resize": lambda x, **_: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "BatchNorm": lambda x, scale, bias, mean, variance, epsilon, **_: F.batch_norm(
        x, mean, variance, scale, bias, True, 0.1, epsilon
    ),
    "LayerNorm": lambda x, scale, bias, epsilon, **_: F.layer_norm(
        x, scale.shape, scale, bias, epsilon
    ),
    "GroupNorm": lambda x, scale, bias, num_groups, **_: F.group_norm(x, num_groups, scale, bias),
    "InstanceNorm": lambda x, scale, bias, **_: F.instance_norm(x, None, None, scale, bias),
    "Attention": lambda q, k, v, mask, is_causal, **_: F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal
    ),
    "LSTM": _recurrent(torch.lstm, 2),
    "GRU": _recurrent(torch.gru, 1),
    "Gather": lambda table, ids, axis: F.embedding(ids, table),
    "Arange": lambda start, limit, delta: torch.arange(start, limit, delta),
    "ReduceMean": lambda x, axes, keepdims: x.mean(axes, keepdim=keepdims),
    "Flatten": lambda x, axis: x.reshape(x.shape[:axis].numel(), -1),
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Transpose": lambda x, perm: x.permute(perm or (1, 0)),
    "BroadcastTo": lambda x, shape: x.expand(shape),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Pad": lambda x, pads, **_: F.pad(
        x, [pads[i + j] for i in range(x.ndim)[::-1] for j in (0, x.ndim)]
    ),
    "SoftmaxCrossEntropy": lambda x, labels, *_, **__: F.cross_entropy(x, labels),
}


def step_of(program: Program, channels_last: bool = False, compiled: bool = False) -> Any:
    def converted(array: Any) -> Any:
        tensor = torch.from_numpy(array)
        images = channels_last and tensor.ndim == 4
        return tensor.contiguous(memory_format=torch.channels_last) if images else tensor

    parameters = {i: converted(array).requires_grad_() for i, array in program.parameters.items()}
    values = parameters | {i: converted(array) for i, array in program.constants.items()}
    program.parameters.clear()
    settings = SGD if program.optimizer == "SGD" else ADAMW
    optimizer = getattr(torch.optim, program.optimizer)(parameters.values(), **settings, fused=True)

    batches = itertools.cycle(map(converted, program.batches))

    def loss_of(x: Any) -> Any:
        return program.run(OPERATORS, values | {0: x})

    # torch.compile leaves recurrent layers to eager mode.
    recurrent = any(call.name in ("LSTM", "GRU") for call in program.calls)
    forward = torch.compile(loss_of, fullgraph=True) if compiled and not recurrent else loss_of

    def step() -> Any:
        loss = forward(next(batches))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
