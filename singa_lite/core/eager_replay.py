"""How eager mode borrows the tracer: one function of arrays, traced alone and then replayed."""

from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from singa_lite import backend
from singa_lite.backend import Array, spec_of
from singa_lite.core.residuals import Residuals, repays_storing
from singa_lite.ir.devices import compile_graph
from singa_lite.ir.trace import Trace
from singa_lite.ir.value import CONSTANT, INPUT, Graph, Value, ancestors

Function = Callable[[Sequence[Any]], Sequence[Any]]
"""Takes a list of arrays and returns one. Any of them may be None."""

LARGE = 1 << 15
"""From this many elements in all, a kernel repays the cost of calling it."""

_WORK_PER_ELEMENT = {
    **dict.fromkeys([INPUT, CONSTANT, backend.reshape, backend.transpose], 0),
    **dict.fromkeys([backend.broadcast_to, backend.slice, backend.unfold], 0),
    **dict.fromkeys([backend.conv, backend.conv_transpose, backend.conv_weight_gradient], 32),
    backend.matmul: 4,
}

_QUIET = Context()
"""NumPy keeps its error settings in a context. Entering a ready one costs a tenth of `errstate`."""
_QUIET.run(np.seterr, all="ignore")


class Replayable(NamedTuple):
    run: Function
    computes: bool
    """False if it only passes arrays on, or takes views of them."""
    nbytes: int
    """The size of the constants that it holds, such as a causal mask or a table of offsets."""
    residuals: Residuals
    """What `run` gives after the function's own results."""


class ForBackward(NamedTuple):
    """What a function returns if a backward one will follow it, and will read `needed`."""

    results: Sequence[Array]
    needed: Sequence[Array | None]


def traced(
    function: Function, arrays: Sequence[Array | None], earlier: Residuals | None = None
) -> Replayable | None:
    """`function` for arrays laid out like these: as kernels if it is large, else as NumPy calls.

    The choice rests on shapes alone, so no result depends on what ran before. It is None for a
    function that reads values or state, whose trace would not hold. With `earlier`, the arrays end
    in a forward function's arguments and then its residuals.
    """
    if any(isinstance(x, Value) for x in arrays):
        return None
    trace = Trace()
    real = {i: x for i, x in enumerate(arrays) if isinstance(x, np.ndarray)}
    inputs = {i: trace.input(spec_of(x), x) for i, x in real.items()}
    given: list[Any] = [inputs.get(i, x) for i, x in enumerate(arrays)]
    if earlier:
        earlier.supply(trace, given)
    with trace.recording():
        found = function(given)
        returned, needed = found if isinstance(found, ForBackward) else (found, ())
        results = [trace.lift(y) if isinstance(y, np.ndarray) else y for y in returned]
    trace.forget_arrays()
    if trace.obstacle or trace.reads or trace.ran_host_code or not trace.is_numeric():
        return None
    work = sum(map(_work, _computed(results, trace)))
    residuals = Residuals.behind([x for x in needed if isinstance(x, Value)], given, _is_worth)
    results += residuals.arrays()
    if work < LARGE:
        values = _computed(results, trace)
        nbytes = sum(x.size * x.dtype.itemsize for x in values if x.primitive is CONSTANT)
        return Replayable(_through_numpy(given, values, results), work > 0, nbytes, residuals)
    outputs = [y for y in results if isinstance(y, Value) and y.primitive is not INPUT]
    graph = Graph([*inputs.values()], outputs, {}, trace.effects)
    plan = compile_graph(graph, [*real.values()], same_strides=True)
    arguments, chosen = _picker([*inputs]), _finder([*given, *outputs, None])(results)

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        return chosen([*arrays, *plan.run(arguments(arrays)), None])

    return Replayable(run, True, plan.nbytes, residuals)


def _computed(results: Sequence[Any], trace: Trace) -> list[Value]:
    wanted = [y for y in results if isinstance(y, Value)] + trace.effects
    return [x for x in ancestors(wanted) if x.primitive is not INPUT]


def _is_worth(value: Value) -> bool:
    return _work(value) > 0 and (value.size < LARGE or repays_storing(value))


def _work(value: Value) -> int:
    elements = max(value.size, sum(x.size for x in value.inputs), 1)
    return elements * _WORK_PER_ELEMENT.get(value.primitive, 1)


def _through_numpy(
    given: Sequence[Any],
    values: list[Value],
    results: Sequence[Any],
) -> Function:
    """The very NumPy calls that the function would make, without its checks and its Python."""
    fixed: dict[Any, Any] = {None: None}
    for value in values:
        if not value.primitive.can_fail and all(x in fixed for x in value.inputs):
            fixed[value] = value.compute([fixed[x] for x in value.inputs])
    varying = [value for value in values if value not in fixed]
    find, constants = _finder([*given, *fixed, *varying]), [*fixed.values()]
    steps = [(partial(y.primitive.numpy, **y.settings), find(y.inputs), y.dtype) for y in varying]
    chosen, asarray = find(results), np.asarray

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        known = [*arrays, *constants]
        for numpy, operands, dtype in steps:
            known.append(asarray(numpy(*operands(known)), dtype))
        return chosen(known)

    return lambda arrays: _QUIET.copy().run(run, arrays)


def _finder(
    order: Sequence[Any],
) -> Callable[[Sequence[Any]], Function]:
    """Given some symbols, a function that picks their arrays out of a list in this `order`."""
    places = {symbol: place for place, symbol in enumerate(order)}
    return lambda symbols: _picker([places[symbol] for symbol in symbols])


def _picker(places: list[int]) -> Function:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
