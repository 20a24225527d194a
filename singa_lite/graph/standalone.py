"""How eager mode borrows the compiler: one function of arrays, compiled alone and cached."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from singa_lite import backend
from singa_lite.backend import NumpyArray, spec_of
from singa_lite.graph.plan import Plan, exact_view
from singa_lite.graph.trace import Trace
from singa_lite.graph.value import CONSTANT, INPUT, Graph, Value

Function = Callable[..., Sequence[Any]]
"""Takes and returns arrays, any of which may be None. Given the same key, it does the same."""

_FREE = {
    INPUT,
    CONSTANT,
    backend.reshape,
    backend.transpose,
    backend.broadcast_to,
    backend.slice,
    backend.unfold,
}
_MOST_CACHED = 2048
_cache: dict[Hashable, Function | None] = {}


def compiled(key: Hashable, function: Function, arrays: Sequence[Any]) -> Function | None:
    """`function` for arrays laid out like these; or None if there is nothing to gain by it.

    It is also None for a function that reads values or state, whose trace would not hold.
    """
    key = key, *[None if x is None else (x.shape, x.strides, x.dtype) for x in arrays]
    found = _cache.pop(key) if key in _cache else _compile(function, arrays)
    _cache[key] = found
    if len(_cache) > _MOST_CACHED:
        _cache.pop(next(iter(_cache)), None)
    return found


def _compile(function: Function, arrays: Sequence[NumpyArray | None]) -> Function | None:
    trace = Trace()
    symbols = [None if x is None else trace.input(spec_of(x), x) for x in arrays]
    with trace.recording():
        results = [None if y is None else trace.lift(y) for y in function(*symbols)]
    only_views = all(value.primitive in _FREE for value in trace.values)
    if only_views or trace.obstacle or trace.reads or trace.ran_host_code or not trace.is_numeric():
        return None
    inputs: list[Value] = [x for x in symbols if x is not None]
    outputs = [y for y in results if y is not None and y.primitive is not INPUT]
    views = [exact_view(x) for x in arrays if x is not None]
    plan = Plan(Graph(inputs, outputs, {}, trace.effects), views)
    places = [None if y is None else [*inputs, *outputs].index(y) for y in results]

    def run(*arrays: NumpyArray | None) -> list[NumpyArray | None]:
        known = [x for x in arrays if x is not None]
        known += plan.run(known)
        return [None if place is None else known[place] for place in places]

    return run
