"""Activation checkpointing: trading a second forward pass for the memory of the first."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from singa_lite.backend import Array
from singa_lite.core.context import Apply, mode, observing, switched
from singa_lite.core.eager_cache import signature_of
from singa_lite.core.operator import Inputs, Operator, Outputs, arrays_of
from singa_lite.core.tape import Call
from singa_lite.ir.trace import active, untraced
from singa_lite.ops.random import generator

__all__ = ["checkpoint"]


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, keeping only what goes in. Backward computes the rest again.

    It is the operators that run again, not the Python, so dropout masks and weights are those of
    the first time, and statistics and hooks are not touched. In graph mode it changes nothing.
    """
    if not mode.recording or active.trace or mode.exported_shape:
        return function(*args, **kwargs)
    with observing(Segment().record):
        return function(*args, **kwargs)


class Result(NamedTuple):
    step: int
    position: int


class Step(NamedTuple):
    op: Operator
    inputs: list[Array | Result | None]
    random_state: Array
    call: Callable[[], Call | None]


class Segment:
    """A list of operator calls that holds the arrays from outside it, and none of its own."""

    def __init__(self) -> None:
        self.outer = mode.apply
        self.steps: list[Step] = []
        self.results: dict[int, tuple[weakref.ref[Any], Result]] = {}

    def record(self, apply: Apply, op: Operator, inputs: Inputs) -> Outputs:
        arrays = arrays_of(inputs)
        in_parts = op.has_parts and (self.outer or not signature_of(op, arrays).forward)
        if in_parts or not op.traceable:  # Users' NumPy code may not repeat, so it is kept.
            return apply(op, inputs)
        sources = [None if x is None else self._source(x) for x in arrays]
        random_state = generator.state.array
        with switched(apply=self.outer):
            outputs = apply(op, inputs)
        for position, y in enumerate(outputs):
            self.results[id(y.held)] = weakref.ref(y.held), Result(len(self.steps), position)
        call = next((y.node for y in outputs if isinstance(y.node, Call)), None)
        if call is not None:
            call.release()
            call.refill = self.recompute if call.released else None
        self.steps.append(Step(op, sources, random_state, weakref.ref(call) if call else _no_call))
        return outputs

    def _source(self, array: Array) -> Array | Result:
        reference, result = self.results.get(id(array), (_no_call, array))
        return result if reference() is array else array

    @untraced()
    def recompute(self) -> None:
        results: list[Sequence[Array]] = []
        random_state = generator.state.array
        try:
            for op, sources, generator.state.array, reference in self.steps:
                arrays = [results[x[0]][x[1]] if isinstance(x, Result) else x for x in sources]
                results.append(op.on_arrays(arrays))
                if (call := reference()) is not None and call.refill is not None:
                    call.save(arrays, results[-1])
        finally:
            generator.state.array = random_state


def _no_call() -> None:
    return None
