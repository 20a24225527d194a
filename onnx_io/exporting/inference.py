"""Putting an imported graph in inference mode, as `eval()` puts its model."""

import onnx

from onnx_io.protos.graphs import all_nodes, free_inputs, keep_only, names_read


def set_inference_mode(model: onnx.ModelProto) -> None:
    """A mode that is an input stays one, and so does a BatchNorm whose statistics are read."""
    inputs = {value.name for value in free_inputs(model.graph)}
    bodies = [(function.node, set(function.output)) for function in model.functions]
    for nodes, results in (model.graph.node, {y.name for y in model.graph.output}), *bodies:
        read = results.union(*map(names_read, nodes))
        for node in all_nodes(nodes):
            if node.op_type == "Dropout" and inputs.isdisjoint(node.input[2:]):
                del node.input[2:]
            if node.op_type == "BatchNormalization" and read.isdisjoint(node.output[1:]):
                del node.output[1:]
                keep_only(node.attribute, lambda a: a.name != "training_mode" or not a.i)
