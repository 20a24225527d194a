"""Copying an imported file's own nodes into a larger model."""

import onnx
from onnx import helper, inliner, version_converter

from onnx_io.errors import ExportError
from onnx_io.exporting.builder import Builder
from onnx_io.exporting.inference import set_inference_mode
from onnx_io.files.contents import Contents
from onnx_io.files.stored import decoded, stored_tensors, unstore
from onnx_io.interpreter.variants import ImportedGraph
from onnx_io.protos.graphs import (
    Dims,
    all_nodes,
    dims_of,
    dtype_of,
    keep_only,
    make_names_unique,
    names_in,
    opset_of,
    prune,
    rename,
    stored_names,
)
from onnx_io.table import writes


@writes(ImportedGraph)
def write_imported_graph(builder: Builder, op: ImportedGraph, *inputs: str) -> list[str]:
    given = dict(zip(op.names, inputs))
    model = _with_weights_as_inputs(op.runner.contents, {*given, *op.runner.contents.arrays})
    if opset_of(model) != builder.opset:
        model = _converted(model, builder.opset)
    graph = model.graph
    _share_model_fields(builder, op.runner.contents.proto, model)

    names: dict[str, str] = {}
    axes: dict[int | str | None, int | str | None] = {}
    for value in graph.input:
        if name := given.get(value.name):
            if builder.dtype(name) != dtype_of(value.type):
                name = builder.node("Cast", name, to=value.type.tensor_type.elem_type)
            names[value.name] = name
            axes |= dict(zip(dims_of(value.type) or [], builder.dims(name)))
        elif (array := op.runner.contents.arrays.get(value.name)) is not None:
            names[value.name] = builder.initializer(builder.scoped(value.name), array)
    for tensor in graph.initializer:
        name = tensor.name
        names[name] = builder.initializer(builder.scoped(name), decoded(tensor, name))
    for name in sorted(names_in(graph).taken - names.keys() - {""}):
        names[name] = builder.names.claim(builder.scoped(name))
    rename(graph, names)
    for node in all_nodes(graph.node):
        node.name = builder.node_names.claim(builder.scoped(node.name or node.op_type))
    builder.graph_nodes += graph.node
    for value, y in zip(graph.output, builder.outputs):
        if value.name not in builder.types:
            builder.declare(value.name, y.dtype, _output_dims(value.type, axes, y.held.shape))
    return [value.name for value in graph.output]


def _with_weights_as_inputs(contents: Contents, weights: set[str]) -> onnx.ModelProto:
    model = contents.copy().proto
    graph = model.graph
    set_inference_mode(model)
    prune(graph)
    stored = {name: x for name, x in stored_tensors(graph).items() if name in weights}
    defaults = set(stored_names(graph))
    keep_only(graph.input, lambda value: value.name not in defaults)
    for name, tensor in stored.items():
        graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    unstore(graph, stored)
    model.ir_version = max(model.ir_version, 4)
    return model


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        model = version_converter.convert_version(inliner.inline_local_functions(model), opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as e:
        raise ExportError(f"The imported graph cannot be brought to opset {opset}: {e}") from None
    make_names_unique(model.graph)
    return model


def _share_model_fields(builder: Builder, source: onnx.ModelProto, model: onnx.ModelProto) -> None:
    whole = builder.model
    known = {(f.domain, f.name, f.overload): f for f in whole.functions}
    for function in model.functions:
        key = function.domain, function.name, function.overload
        if key not in known:
            whole.functions.append(function)
        elif known[key] != function:
            raise ExportError(f"Two imported files define the function {function.name!r} apart.")
    for entry in model.opset_import:
        if entry.domain != "ai.onnx":
            builder.use_domain(entry.domain, entry.version)
    keys = {entry.key for entry in whole.metadata_props}
    whole.metadata_props.extend(entry for entry in source.metadata_props if entry.key not in keys)
    whole.doc_string = whole.doc_string or source.doc_string
    whole.ir_version = max(whole.ir_version, source.ir_version)


def _output_dims(
    kind: onnx.TypeProto, axes: dict[int | str | None, int | str | None], shape: tuple[int, ...]
) -> Dims:
    """As declared, in terms of the inputs' `axes`, where the example does not contradict that."""
    dims = dims_of(kind) or []
    if len(dims) != len(shape):
        return [None] * len(shape)
    dims = [axes.get(dim) if isinstance(dim, str) else dim for dim in dims]
    return [None if isinstance(dim, int) and dim != n else dim for dim, n in zip(dims, shape)]
