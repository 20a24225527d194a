"""Calling one operator's `backward`, and checking what it returns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from singa_lite.backend import Array, same
from singa_lite.core import eager_replay
from singa_lite.core.context import context
from singa_lite.core.eager_cache import are_numpy, kept
from singa_lite.core.gradient_flow import forbid_second_derivative
from singa_lite.core.hooks import private
from singa_lite.core.observers import Event, Observer, observed
from singa_lite.core.operator import Grads, arrays_of, outputs_of, wrapped
from singa_lite.core.tape import Call, Edge
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import GradientError


def input_gradients(call: Call, arrived: Grads, wanted: Sequence[Edge | None]) -> Grads:
    """The gradient for each input of `call` that has an edge in `wanted`, and None for the rest."""
    for gradient in arrived:
        if gradient is not None:
            break
    else:
        return [None] * len(wanted)
    if context.observers:
        return observed(Event(call.op, arrived, call), partial(_run_rule, call, arrived, wanted))
    return _run_rule(call, arrived, wanted)


def _run_rule(call: Call, arrived: Grads, wanted: Sequence[Edge | None]) -> Grads:
    if call.refill is not None:
        call.refill()
    if call.released:
        raise GradientError(
            f"An earlier backward pass freed the values that {call.op!r} saved. "
            "Give that pass retain_graph=True."
        )
    return context.interpreter.pull_back(_own_rule, call, arrived, [*wanted])


def _own_rule(call: Call, arrived: Grads, wanted: Sequence[Edge | None]) -> Grads:
    if call.apply_rule is not None:
        return call.apply_rule(arrived, wanted)  # type: ignore[no-any-return]
    if call.signature.forward and not (context.recording or context.interpreter.sees_parts):
        dys = arrays_of(arrived)
        strides = [None if dy is None else dy.strides for dy in dys]
        key, rules = (*map(bool, wanted), *strides), call.signature.rules
        arrays = [*dys, *call.outputs, *call.inputs]
        if key not in rules and are_numpy(dys):
            rules[key] = kept(eager_replay.traced(partial(_on_arrays, call, wanted), arrays))
        if rule := rules.get(key):
            return wrapped(rule(arrays))
    return _on_tensors(call, arrived, wanted)


def _on_arrays(call: Call, wanted: Sequence[Edge | None], arrays: Any) -> list[Array | None]:
    """The rule as a function of the gradients that arrived, the outputs and the inputs."""
    count = len(call.outputs)
    dys, ys, xs = arrays[:count], arrays[count : 2 * count], arrays[2 * count :]
    stand_in = Call(call.op, call.edges, xs, ys, call.signature)
    return arrays_of(_on_tensors(stand_in, wrapped(dys), wanted))


def _on_tensors(call: Call, arrived: Grads, wanted: Sequence[Edge | None]) -> Grads:
    op, shown = call.op, len(call.outputs) - call.op.saved_outputs
    ys = [*outputs_of(call, call.outputs), *map(Tensor.wrap, call.outputs[shown:])]
    # A gradient that is differentiated later depends on every input, wanted now or not.
    edges = call.edges if context.recording else wanted
    xs = [None if x is None else Tensor.wrap(x, edge) for x, edge in zip(call.inputs, edges)]
    dys = list(arrived[:shown])
    if op.materializes_gradients:
        dys = [_zeros_like(y) if dy is None else dy for dy, y in zip(dys, ys)]
    results = _call_backward(call, dys, ys, xs) if op.traceable else _call_users(call, dys, ys, xs)
    return [
        _fit(call, gradient, x) if edge and gradient is not None and x is not None else None
        for gradient, x, edge in zip(results, xs, wanted)
    ]


def _call_backward(call: Call, dys: Grads, ys: Grads, xs: Grads) -> Sequence[Any]:
    dy, y = (group[0] if len(group) == 1 else tuple(group) for group in (dys, ys))
    result = call.op.backward(dy, y, *xs)
    results = result if isinstance(result, tuple | list) else [result]
    if len(results) < len(xs) or any(extra is not None for extra in results[len(xs) :]):
        raise GradientError(
            f"The backward of {call.op!r} must return a gradient or None for each of its "
            f"{len(xs)} inputs, but returned {len(results)}."
        )
    return results[: len(xs)]


class _Reads(Observer):
    any = False

    def value_read(self, tensor: Tensor) -> None:
        self.any = True


def _call_users(call: Call, dys: Grads, ys: Grads, xs: Grads) -> Grads:
    """A user's rule may leave the tape for NumPy, and is then differentiable only once."""
    context.interpreter.enter_users_code()
    with _Reads() as reads:
        results = _call_backward(call, [*map(private, dys)], ys, xs)
    if context.recording and (reads.any or any(isinstance(g, np.ndarray) for g in results)):
        return forbid_second_derivative(call.op, _tensors(results), [*dys, *xs])
    return _tensors(results)


def _tensors(results: Sequence[Any]) -> Grads:
    return [None if gradient is None else as_tensor(gradient) for gradient in results]


def _zeros_like(y: Tensor) -> Tensor:
    return Tensor.wrap(np.zeros((), y.dtype)).broadcast_to(y.shape)


def _fit(call: Call, gradient: Tensor, x: Tensor) -> Tensor:
    """Sum away the axes that broadcasting added or stretched, and return to x's dtype."""
    if x.dtype.kind == "c":  # They are on the tape only so that no gradient is silently lost.
        raise GradientError(
            f"No gradient passes through complex numbers, as {call.op!r} takes. Keep the real and "
            "imaginary parts in real tensors, or detach() what needs no gradient."
        )
    have, want = gradient.held.shape, x.held.shape
    if not same(have, want):
        added = len(have) - len(want)
        if added < 0 or not all(same(n, 1) or n in (m, 1) for n, m in zip(want, have[added:])):
            raise GradientError(
                f"The backward of {call.op!r} gave a gradient of shape {have} for an input of "
                f"shape {want}."
            )
        pairs = enumerate(zip(want, have[added:]), added)
        stretched = [axis for axis, (n, m) in pairs if not same(n, m) and n == 1]
        if summed := [*range(added), *stretched]:
            gradient = gradient.sum(summed, keepdims=True)
        gradient = gradient.squeeze(range(added)) if added else gradient
    return gradient.astype(x.dtype)
