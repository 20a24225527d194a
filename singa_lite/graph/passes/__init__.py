"""Rewrites of a graph. Each is a rule: given a value and its rewritten inputs, what replaces it."""

from collections.abc import Callable

import numpy as np

from singa_lite.backend import Array, spec_of
from singa_lite.graph.passes import convolutions, simplify
from singa_lite.graph.trace import Trace
from singa_lite.graph.value import CONSTANT, HOST_CALL, HOST_RESULT, INPUT, Graph, Value

Rule = Callable[..., Array | None]
RULES: list[Rule] = [simplify.rule, convolutions.rule]


def optimize(graph: Graph) -> Graph:
    """Trace the graph again under `RULES`, which also folds constants and merges equal values."""
    trace = Trace()
    new: dict[Value, Array] = {}
    with np.errstate(all="ignore"):
        for value in graph.values():
            new[value] = _rewritten(trace, value, [new[x] for x in value.inputs])

    def lifted(value: Value) -> Value:
        return trace.lift(new[value])

    return Graph(
        [*map(lifted, graph.inputs)],
        [*map(lifted, graph.outputs)],
        {lifted(old): lifted(updated) for old, updated in graph.updates.items()},
        [*map(lifted, graph.effects)],
    )


def _rewritten(trace: Trace, value: Value, inputs: list[Array]) -> Array:
    if value.primitive is CONSTANT:
        return value.compute([])
    if value.primitive in (INPUT, HOST_CALL, HOST_RESULT):
        lifted = tuple(map(trace.lift, inputs))
        return Value(trace, value.primitive, lifted, value.settings, spec_of(value))
    if not value.size:
        return np.empty(value.shape, value.dtype)
    inputs = [x if x.size else np.empty(x.shape, x.dtype) for x in inputs]
    for rule in RULES:
        if (replacement := rule(value, *inputs)) is not None:
            return replacement
    return value.primitive(*inputs, **value.settings)
