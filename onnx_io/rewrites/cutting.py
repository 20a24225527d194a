"""Ending a graph at other values than its own outputs."""

from collections.abc import Sequence
from difflib import get_close_matches

import onnx

from onnx_io.errors import ModelError
from onnx_io.files.contents import Contents
from onnx_io.files.stored import stored_tensors
from onnx_io.protos.graphs import names_defined, prune, refill


def cut(contents: Contents, outputs: Sequence[str]) -> Contents:
    """Only what `outputs` depend on. All the inputs stay, so callers need not change."""
    result = contents.copy()
    graph = result.proto.graph
    defined = set(names_defined(graph))
    if not outputs:
        raise ModelError("At least one output must be named.")
    for name in outputs:
        if name not in defined:
            raise ModelError(f"The model has no value {name!r}. {_suggestion(name, graph)}")
    try:
        inferred = onnx.shape_inference.infer_shapes(result.proto, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        inferred = graph  # Linking names the faulty node, unless the cut drops it.
    typed = {value.name: value for value in (*inferred.value_info, *graph.input, *graph.output)}
    refill(graph.output, [typed.get(name, onnx.ValueInfoProto(name=name)) for name in outputs])
    prune(graph)
    stored = stored_tensors(graph)
    result.arrays = {name: array for name, array in result.arrays.items() if name in stored}
    return result


def _suggestion(name: str, graph: onnx.GraphProto) -> str:
    for node in graph.node:
        if node.name == name:
            return f"That is a node, whose outputs are {list(node.output)}."
    similar = get_close_matches(name, names_defined(graph))
    return f"Similar names: {similar}." if similar else "`singa-lite inspect --nodes` lists them."
