"""Checking that a graph can be evaluated at all, and putting its nodes in an order to do so."""

from collections import Counter
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx
import onnx_ir as ir
from onnx import helper

from onnx_io.errors import ModelError
from onnx_io.files.respelling import graphs_held_by
from onnx_io.graphs import describe, describe_parts, values_read


def check_names(model: onnx.ModelProto) -> None:
    """Each value that is read is defined, once. onnx_ir would log a warning and make one up."""
    _check_graph(model.graph, [])
    for function in model.functions:
        try:
            _check_body(function.input, function.node, function.output, [])
        except ModelError as error:
            raise ModelError(f"In the function {function.name!r}: {error}") from None


def _check_graph(graph: onnx.GraphProto, outer: Sequence[set[str]]) -> None:
    """`outer` holds the names that each enclosing graph defines."""
    inputs = [value.name for value in graph.input]
    stored = {tensor.name for tensor in graph.initializer}
    if "" in stored:
        raise ModelError("The file is damaged: a stored tensor has no name.")
    outputs = [value.name for value in graph.output]
    own = _check_body(stored.union(inputs), graph.node, outputs, outer)
    for value in graph.output:
        if value.name not in own:  # In onnx_ir, a subgraph must make its own outputs.
            name = value.name
            while any(value.name in scope for scope in (own, *outer)):
                value.name += "_out"
            own.add(value.name)
            graph.node.append(helper.make_node("Identity", [name], [value.name]))


def _check_body(
    given: Iterable[str],
    nodes: Sequence[onnx.NodeProto],
    outputs: Iterable[str],
    outer: Sequence[set[str]],
) -> set[str]:
    """Returns the names that the body defines."""
    defined = Counter([*given, *[name for node in nodes for name in node.output if name]])
    for name, count in defined.items():
        if count > 1:
            raise ModelError(f"The value {name!r} is defined {count} times, and must be once.")
    scopes = [set(defined), *outer]

    def require(name: str, node: onnx.NodeProto | None) -> None:
        if not any(name in scope for scope in scopes):
            reader = "the graph's list of outputs"
            if node:
                reader = describe_parts(node.op_type, node.name, node.output)
            raise ModelError(
                f"The value {name!r} is undefined: {reader} needs it, but it is no input, "
                "initializer or output of a node."
            )

    for node in nodes:
        for name in filter(None, node.input):
            require(name, node)
        for graph in graphs_held_by(node):
            _check_graph(graph, scopes)
    for name in outputs:
        require(name, None)
    return scopes[0]


def sort(graph: ir.Graph) -> None:
    """Nodes that are in order already stay as they are."""
    try:
        graph.sort()
    except ValueError:
        cycle = " -> ".join(map(describe, _cycle_in(graph)[:10]))
        raise ModelError(f"The graph has a cycle, so no node can go first: {cycle}.") from None


def _cycle_in(graph: ir.Graph) -> list[ir.Node]:
    """onnx_ir says only that there is one."""
    sources = {
        node: [maker for x in values_read(node) if (maker := x.producer())]
        for node in graph.all_nodes()
    }
    try:
        TopologicalSorter(sources).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
