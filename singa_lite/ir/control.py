"""Loops and branches: nodes that hold graphs, and have several results.

A node's own value is only a handle. Each of its results is a `RESULT` value that reads it:

    %3 = loop(%h, %xs, %W)       # The body takes h, one row of xs, and W.
    %4 = result(%3, position=0)  # The last h.
    %5 = result(%3, position=1)  # What each step put out, stacked.

Arrays that are not traced go through the body a primitive at a time, so any device can run it.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singa_lite import backend
from singa_lite.backend import Array, NumpyArray, Primitive, Span, Spec, spec_of
from singa_lite.ir.extraction import extracted
from singa_lite.ir.trace import key_of
from singa_lite.ir.value import CONSTANT, Graph, Value

_HANDLE = Spec((), np.dtype([("results", object)]))


class Subgraph:
    """A graph as a setting. Two that compute the same have the same repr, and so the same key."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph = extracted(graph)
        listing: list[object] = []
        for y in graph.values():
            settings = y.settings["array"].tobytes() if y.primitive is CONSTANT else y.settings
            listing += y.primitive, _numbers(y.inputs), key_of(settings), key_of(y.shape), y.dtype
        listing += map(_numbers, (graph.outputs, [*graph.updates.values()], graph.effects))
        self._digest = digest(listing)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The updates, and then the outputs."""
        known = self.graph.evaluate(arrays)
        return [known[y] for y in (*self.graph.updates.values(), *self.graph.outputs)]

    def __repr__(self) -> str:
        return f"<graph {self._digest}>"


def digest(listing: object) -> str:
    """A short name for whatever has this repr."""
    return hashlib.blake2b(repr(listing).encode(), digest_size=12).hexdigest()


def _numbers(values: Sequence[Value]) -> list[int]:
    return [value.number for value in values]


class _Node(Primitive):
    """`interpret` gives its results as a list."""

    def __init__(self, name: str, interpret: Callable[..., list[Array]], can_fail: bool) -> None:
        def numpy(*arrays: Array, **settings: Any) -> NumpyArray:
            handle = np.empty(*_HANDLE)
            handle["results"][()] = interpret(*arrays, **settings)
            return handle

        super().__init__(name, lambda *arrays, **settings: _HANDLE, numpy)
        self.can_fail = can_fail

    def __call__(self, *arrays: Any, **settings: Any) -> Array:
        for x in arrays:
            if isinstance(x, Value):
                return x.answer(self, arrays, settings, _HANDLE)
        return self.numpy(*arrays, **settings)  # type: ignore[no-any-return]


class _Result(Primitive):
    def __call__(self, *handles: Any, **settings: Any) -> Array:
        if isinstance(handles[0], Value):
            return super().__call__(*handles, **settings)
        return self.numpy(*handles, **settings)  # type: ignore[no-any-return]


def _run_loop(
    *arrays: Array, body: Subgraph, scanned: int, length: int | None, reverse: bool
) -> list[Array]:
    carried, outputs = len(body.graph.updates), body.graph.outputs
    carry, sequences = list(arrays[:carried]), arrays[carried : carried + scanned]
    rows = []
    for step in itertools.count() if length is None else range(length)[:: -1 if reverse else 1]:
        if length is None and not np.asarray(carry[0]):
            break
        results = body([*carry, *[_row(x, step) for x in sequences], *arrays[carried + scanned :]])
        carry = results[:carried]
        rows.append([backend.reshape(y, shape=(1, *y.shape)) for y in results[carried:]])
    if not rows:
        return [*carry, *[np.empty((0, *y.shape), y.dtype) for y in outputs]]
    columns = zip(*(rows[::-1] if reverse else rows))
    return [*carry, *[backend.concatenate(*column, axis=0) for column in columns]]


def _row(x: Array, step: int) -> Array:
    row = backend.slice(x, region=backend.along(x.shape, 0, Span(step, 1)))
    return backend.reshape(row, shape=x.shape[1:])


def _run_branch(holds: Array, *arrays: Array, then: Subgraph, otherwise: Subgraph) -> list[Array]:
    return (then if np.asarray(holds) else otherwise)(arrays)


# Whether a value can fail is a property of its primitive, so each node comes in two kinds.
LOOPS = _Node("loop", _run_loop, False), _Node("checked_loop", _run_loop, True)
BRANCHES = _Node("branch", _run_branch, False), _Node("checked_branch", _run_branch, True)
NODES = (*LOOPS, *BRANCHES)
RESULT = _Result(
    "result",
    lambda handle, position, shape, dtype: Spec(shape, dtype),
    lambda handle, position, shape, dtype: handle["results"][()][position],
)


def loop(
    body: Graph,
    arrays: Sequence[Array],
    scanned: int = 0,
    length: int | None = None,
    reverse: bool = False,
) -> list[Array]:
    """The last value of each carry, and then each output of the `body`, stacked over the steps.

    The body's inputs are the carries, which its `updates` list in order; a row of each of `scanned`
    sequences; and arrays that stay the same. `reverse` starts at the last row, and stacks likewise.
    Without a `length` it has no sequences or outputs, and goes on while the first carry is true.
    """
    node = LOOPS[1] if body.effects else LOOPS[0]
    handle = node(*arrays, body=Subgraph(body), scanned=scanned, length=length, reverse=reverse)
    stacks = [] if length is None else [Spec((length, *y.shape), y.dtype) for y in body.outputs]
    return _results(handle, [*map(spec_of, body.updates), *stacks])


def branch(holds: Array, then: Graph, otherwise: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of one graph or the other, which agree in their specs. `holds` is a 0-d bool."""
    node = BRANCHES[1] if then.effects or otherwise.effects else BRANCHES[0]
    handle = node(holds, *arrays, then=Subgraph(then), otherwise=Subgraph(otherwise))
    return _results(handle, [*map(spec_of, then.outputs)])


def may_raise(value: Value) -> bool:
    """Whether a run may end there: it checks something, or is a loop that Ctrl-C can stop."""
    return value.primitive.can_fail or value.primitive in NODES


def _results(handle: Array, specs: Sequence[Spec]) -> list[Array]:
    return [RESULT(handle, position=i, **spec._asdict()) for i, spec in enumerate(specs)]
