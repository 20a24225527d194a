"""Rewrites of a graph that suit the CPU's kernels."""

from singa_lite.cpu.lowering.passes import checks, convolutions, halves
from singa_lite.ir.passes import RULES, rewritten
from singa_lite.ir.value import Graph


def optimize(graph: Graph) -> Graph:
    if any(map(halves.computes_in_half, graph.values())):
        graph = rewritten(graph, [halves.rule])
    return rewritten(graph, [*RULES, checks.rule, convolutions.rule])
