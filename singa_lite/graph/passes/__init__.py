"""Rewrites of a graph, a file each. A rule gives what replaces a value, or None to leave it."""

import numpy as np

from singa_lite.backend import Array, spec_of
from singa_lite.graph.passes import convolutions, shared_weights, simplify, slices
from singa_lite.graph.passes.rewrite import Rewrite
from singa_lite.graph.trace import Trace
from singa_lite.graph.value import CONSTANT, HOST_CALL, HOST_RESULT, INPUT, Graph, Value

RULES = [slices.rule, shared_weights.rule, simplify.rule, convolutions.rule]


def optimize(graph: Graph) -> Graph:
    """Trace the graph again under `RULES`, which also folds constants and merges equal values."""
    trace, rewrite = Trace(), Rewrite(graph)
    with np.errstate(all="ignore"):
        for value in rewrite.values:
            rewrite.new[value] = _rewritten(trace, rewrite, value)

    def lifted(value: Value) -> Value:
        return trace.lift(rewrite.new[value])

    return Graph(
        [*map(lifted, graph.inputs)],
        [*map(lifted, graph.outputs)],
        {lifted(old): lifted(updated) for old, updated in graph.updates.items()},
        [*map(lifted, graph.effects)],
    )


def _rewritten(trace: Trace, rewrite: Rewrite, value: Value) -> Array:
    if value.primitive is CONSTANT:
        return value.compute([])
    if value.primitive in (INPUT, HOST_CALL, HOST_RESULT):
        lifted = tuple(trace.lift(rewrite.new[x]) for x in value.inputs)
        return Value(trace, value.primitive, lifted, value.settings, spec_of(value))
    if not value.size:
        return np.empty(value.shape, value.dtype)
    for rule in RULES:
        if (replacement := rule(value, rewrite)) is not None:
            return replacement
    return value.primitive(*rewrite.inputs(value), **value.settings)
