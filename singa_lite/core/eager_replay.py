"""How eager mode borrows the tracer: one function of arrays, traced alone and then replayed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from singa_lite import backend
from singa_lite.backend import Array, spec_of
from singa_lite.backend.attention import attention, attention_gradient
from singa_lite.core.context import switched
from singa_lite.core.tracer import Impure, Tracer
from singa_lite.ir.devices import compile_graph
from singa_lite.ir.extraction import extracted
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
    **dict.fromkeys([attention, attention_gradient], 8),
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


def traced(function: Function, arrays: Sequence[Array | None]) -> Replayable | None:
    """`function` for arrays like these. None if it reads values or state."""
    with suppress(Impure), Tracer() as tracer, switched(observers=()):
        trace = tracer.trace
        given = [trace.input(spec_of(x)) if isinstance(x, np.ndarray) else x for x in arrays]
        results = [trace.lift(y) if isinstance(y, np.ndarray) else y for y in function(given)]
        return replayable(given, results, [*tracer.effects], arrays)
    return None


def replayable(
    given: Sequence[Any], results: Sequence[Any], effects: list[Value], arrays: Sequence[Any]
) -> Replayable | None:
    """From `given` values to `results`: as kernels if the work is large, else as NumPy calls.

    `arrays` show how the arguments lie in memory. The choice rests on shapes alone, so no result
    depends on what ran before.
    """
    places = {x: place for place, x in enumerate(given) if isinstance(x, Value)}
    outputs = [y for y in results if isinstance(y, Value) and y not in places]
    values = ancestors([*outputs, *effects], stop=places.__contains__)
    if any(value.dtype.kind in "OUSc" for value in (*places, *values)):
        return None
    if (work := sum(map(_work, values))) < LARGE:
        nbytes = sum(x.size * x.dtype.itemsize for x in values if x.primitive is CONSTANT)
        return Replayable(_through_numpy(given, values, results), work > 0, nbytes)
    arguments, chosen = _picker([*places.values()]), _finder([*given, *outputs, None])(results)
    graph = extracted(Graph([*places], outputs, {}, effects))
    plan = compile_graph(graph, arguments(arrays), same_strides=True)

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        return chosen([*arrays, *plan.run(arguments(arrays)), None])

    return Replayable(run, True, plan.nbytes)


def is_free(value: Value) -> bool:
    """Whether it is given, or a view."""
    return _WORK_PER_ELEMENT.get(value.primitive) == 0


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
