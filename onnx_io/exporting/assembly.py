"""From what a recorder wrote down to a finished model."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

import onnx
from onnx import helper

from onnx_io.exporting.axes import NAMELESS
from onnx_io.exporting.recorder import Recorder
from onnx_io.exporting.signature import Signature
from onnx_io.files.contents import Contents
from onnx_io.protos.graphs import all_nodes, keep_only, needed_nodes, rename
from singa_lite import Tensor


def assemble(recorder: Recorder, signature: Signature, results: Sequence[Tensor]) -> Contents:
    """The nodes and initializers that `results` need."""
    builder = recorder.builder
    sources = [recorder.name_of(y) for y in results]
    nodes, needed = needed_nodes(builder.graph_nodes, sources)
    for name in sorted(needed & recorder.failures.keys()):
        raise recorder.failures[name]

    model, graph = builder.model, builder.model.graph
    model.producer_name, model.producer_version = "singa_lite", version("singa_lite")
    graph.name = type(signature.function.net).__name__
    graph.node.extend(nodes)
    used = {node.domain for body in (graph, *model.functions) for node in all_nodes(body.node)}
    keep_only(model.opset_import, lambda entry: not entry.domain or entry.domain in used)
    lowest = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(model.ir_version, lowest)
    contents = Contents(model)
    for name, array in builder.initializers.items():
        if name in needed:
            contents.store(name, array)

    graph.input.extend(helper.make_value_info(x, builder.types[x]) for x in signature.inputs)
    made, renamed = {name for node in nodes for name in node.output}, dict[str, str]()
    for name, source, axes in zip(signature.outputs, sources, signature.output_axes):
        graph.output.append(_described(name, builder.types[source], axes))
        if source in made and source not in renamed:
            renamed[source] = name
        else:  # It is an input, a stored tensor or another output, and keeps that name too.
            label = builder.node_names.claim("Identity")
            graph.node.append(helper.make_node("Identity", [source], [name], label))
    rename(graph, renamed)
    return contents


def _described(name: str, kind: onnx.TypeProto, axes: Mapping[int, str]) -> onnx.ValueInfoProto:
    value = helper.make_value_info(name, kind)
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.dim_param.startswith(NAMELESS):
            dim.dim_param = f"{name}_{axis}"
        if axis in axes and dim.dim_param:
            dim.dim_param = axes[axis]
    return value
