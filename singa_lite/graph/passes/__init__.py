"""Rewrites of a graph, a file each. A rule gives what replaces a value, or None to leave it."""

from collections.abc import Callable, Sequence

import numpy as np

from singa_lite.backend import Array, spec_of
from singa_lite.graph.passes import convolutions, halves, shared_weights, simplify, slices
from singa_lite.graph.passes.rewrite import Rewrite
from singa_lite.graph.trace import Trace
from singa_lite.graph.value import CONSTANT, HOST_CALL, HOST_RESULT, INPUT, Graph, Value

Rule = Callable[[Value, Rewrite], Array | None]
RULES: list[Rule] = [slices.rule, shared_weights.rule, simplify.rule, convolutions.rule]


def optimize(graph: Graph) -> Graph:
    if any(map(halves.computes_in_half, graph.values())):
        graph = _retraced(graph, [halves.rule])
    return _retraced(graph, RULES)


def _retraced(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Tracing again also folds constants and merges equal values."""
    trace, rewrite = Trace(), Rewrite(graph)
    with np.errstate(all="ignore"):
        for value in rewrite.values:
            rewrite.new[value] = _rewritten(trace, rewrite, value, rules)

    def lifted(value: Value) -> Value:
        return trace.lift(rewrite.new[value])

    return Graph(
        [*map(lifted, graph.inputs)],
        [*map(lifted, graph.outputs)],
        {lifted(old): lifted(updated) for old, updated in graph.updates.items()},
        [*map(lifted, graph.effects)],
    )


def _rewritten(trace: Trace, rewrite: Rewrite, value: Value, rules: Sequence[Rule]) -> Array:
    if value.primitive is CONSTANT:
        return value.compute([])
    if value.primitive in (INPUT, HOST_CALL, HOST_RESULT):
        lifted = tuple(trace.lift(rewrite.new[x]) for x in value.inputs)
        return Value(trace, value.primitive, lifted, value.settings, spec_of(value))
    if not value.size:
        return np.empty(value.shape, value.dtype)
    for rule in rules:
        if (replacement := rule(value, rewrite)) is not None:
            return replacement
    return value.primitive(*rewrite.inputs(value), **value.settings)
