"""Checking that a graph can be evaluated at all, and putting its nodes in an order to do so."""

from collections import Counter
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from onnx_io.errors import ModelError
from onnx_io.interpreter.blocks import describe
from onnx_io.protos.graphs import names_defined, names_read, refill, subgraphs_of


def check_and_sort(graph: onnx.GraphProto, outer: Sequence[set[str]] = ()) -> None:
    """`outer` holds the names that each enclosing graph defines."""
    defined = Counter(names_defined(graph))
    for name, count in defined.items():
        if count > 1:
            raise ModelError(f"The value {name!r} is defined {count} times, and must be once.")
    scopes = [set(defined), *outer]

    def require(name: str, node: onnx.NodeProto | None) -> None:
        if not any(name in scope for scope in scopes):
            reader = describe(node) if node else "the graph's list of outputs"
            raise ModelError(
                f"The value {name!r} is undefined: {reader} needs it, but it is no input, "
                "initializer or output of a node."
            )

    for node in graph.node:
        for name in filter(None, node.input):
            require(name, node)
        for subgraph in subgraphs_of(node).values():
            check_and_sort(subgraph, scopes)
    for value in graph.output:
        require(value.name, None)
    _sort(graph)


def _sort(graph: onnx.GraphProto) -> None:
    nodes = list(graph.node)
    makers = {name: i for i, node in enumerate(nodes) for name in node.output}
    sources = {
        i: [makers[name] for name in sorted(names_read(node)) if name in makers]
        for i, node in enumerate(nodes)
    }
    if all(source < i for i in sources for source in sources[i]):
        return
    try:
        refill(graph.node, [nodes[i] for i in TopologicalSorter(sources).static_order()])
    except CycleError as error:
        cycle = " -> ".join(describe(nodes[i]) for i in error.args[1][:10])
        raise ModelError(f"The graph has a cycle, so no node can go first: {cycle}.") from None
