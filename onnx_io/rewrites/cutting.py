"""Ending a graph at other values than its own outputs."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

import onnx
import onnx_ir as ir

from onnx_io.errors import ModelError
from onnx_io.files.conversion import outline, set_type
from onnx_io.graphs import name_of, names_of, prune, values_defined


def cut(model: ir.Model, outputs: Sequence[str]) -> None:
    """Keep only what `outputs` depend on. All the inputs stay, so callers need not change."""
    graph = model.graph
    values = {name_of(value): value for value in values_defined(graph)}
    if not outputs:
        raise ModelError("At least one output must be named.")
    for name in outputs:
        if name not in values:
            raise ModelError(f"The model has no value {name!r}. {_suggestion(name, graph, values)}")
    inferred = _inferred_types(model)
    for name in inferred.keys() & set(outputs):
        set_type(values[name], inferred[name])
    graph.outputs[:] = [values[name] for name in outputs]
    prune(graph)


def _inferred_types(model: ir.Model) -> dict[str, onnx.TypeProto]:
    try:
        inferred = onnx.shape_inference.infer_shapes(outline(model), data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}  # Linking names the faulty node, unless the cut drops it.
    return {value.name: value.type for value in inferred.graph.value_info}


def _suggestion(name: str, graph: ir.Graph, known: Collection[str]) -> str:
    for node in graph:
        if node.name == name:
            return f"That is a node, whose outputs are {names_of(node.outputs)}."
    similar = get_close_matches(name, known)
    return f"Similar names: {similar}." if similar else "`singa-lite inspect --nodes` lists them."
