"""From what a recorder wrote down to a finished model."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

import onnx_ir as ir

from onnx_io.exporting.axes import NAMELESS
from onnx_io.exporting.recorder import Recorder
from onnx_io.exporting.signature import Signature
from onnx_io.files.writing import lowest_ir_version
from onnx_io.graphs import dims_of, prune


def assemble(recorder: Recorder, signature: Signature, results: Sequence[str]) -> ir.Model:
    """The nodes and initializers that the values named `results` need."""
    builder = recorder.builder
    model, graph = builder.model, builder.model.graph
    sources = [builder.value(name) for name in results]
    graph.inputs.extend(map(builder.value, signature.inputs))
    graph.extend(builder.graph_nodes)
    for name, y in zip(signature.outputs, sources):
        if y.producer() is None or y.is_graph_output():  # It has to keep its own name too.
            label, copy = builder.node_names.claim("Identity"), ir.val(name, y.dtype, y.shape)
            graph.append(ir.node("Identity", [y], outputs=[copy], name=label))
            y = copy
        y.name = name
        graph.outputs.append(y)
    for y, axes in zip(graph.outputs, signature.output_axes):
        _name_axes(y, axes)
    prune(graph)
    for name, failure in sorted(recorder.failures.items()):
        if builder.value(name).uses():
            raise failure
    for value in [y for node in graph for y in node.outputs if not y.is_graph_output()]:
        value.type = value.shape = None  # Runtimes infer these, and would trust a wrong one.

    graph.name = type(signature.function.net).__name__
    model.producer_name, model.producer_version = "singa_lite", version("singa_lite")
    bodies = graph, *[function.graph for function in model.functions.values()]
    used = {node.domain for body in bodies for node in body.all_nodes()}
    for domain in model.opset_imports.keys() - used - {""}:
        del model.opset_imports[domain]
    model.ir_version = max(model.ir_version, lowest_ir_version(model))
    return model


def _name_axes(output: ir.Value, chosen: Mapping[int, str]) -> None:
    dims = dims_of(output) or []
    for axis, dim in enumerate(dims):
        if isinstance(dim, str):
            default = f"{output.name}_{axis}" if dim.startswith(NAMELESS) else dim
            dims[axis] = chosen.get(axis, default)
    output.shape = ir.Shape(dims)
