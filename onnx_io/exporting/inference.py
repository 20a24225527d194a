"""Putting an imported graph in inference mode, as `eval()` puts its model."""

import onnx_ir as ir

from onnx_io.graphs import free_inputs


def set_inference_mode(model: ir.Model) -> None:
    """A mode that is an input stays one, and so does a BatchNorm whose statistics are read."""
    inputs = set(free_inputs(model.graph))
    for graph in model.graph, *[function.graph for function in model.functions.values()]:
        for node in graph.all_nodes():
            if node.op_type == "Dropout" and inputs.isdisjoint(node.inputs[2:]):
                node.resize_inputs(len(node.inputs[:2]))
            elif node.op_type == "BatchNormalization" and not any(map(_is_read, node.outputs[1:])):
                node.resize_outputs(1)
                if "training_mode" in node.attributes and node.attributes["training_mode"].value:
                    del node.attributes["training_mode"]


def _is_read(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())
