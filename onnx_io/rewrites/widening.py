"""Computing a float16 graph in float32.

Gradients are far smaller than the values that they belong to. With a loss that is a mean over many
elements, most fall below float16's smallest number, 6e-8. No CPU is faster in float16 either.
"""

import numpy as np
import onnx_ir as ir

from onnx_io.graphs import all_values
from onnx_io.stored import as_tensor, is_released, is_stored, set_array, tensor_of

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_DTYPE_ATTRIBUTES = {"dtype", "output_datatype", "output_dtype", "to"}


def widened(model: ir.Model) -> ir.Model | None:
    """A copy with float32 wherever the model has float16, or None if there is nothing to widen."""
    graphs = [model.graph, *[function.graph for function in model.functions.values()]]
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    has_half = any(_holds_half(a) for node in nodes for a in node.attributes.values())
    has_half |= any(map(_is_half, all_values(model.graph)))
    if not has_half or any(node.op_type == "BitCast" for node in nodes):
        return None
    result = model.clone()
    for graph in result.graph, *[function.graph for function in result.functions.values()]:
        for value in filter(_is_half, all_values(graph)):
            _widen_value(value)
        for node in graph.all_nodes():
            for attribute in list(filter(_holds_half, node.attributes.values())):
                _widen_attribute(node, attribute)
    return result


def _is_half(value: ir.Value) -> bool:
    if is_stored(value):
        return tensor_of(value).dtype == _HALF
    return isinstance(value.type, ir.TensorType | ir.SequenceType) and value.dtype == _HALF


def _holds_half(attribute: ir.Attr) -> bool:
    if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
        return attribute.as_tensor().dtype == _HALF
    return attribute.name in _DTYPE_ATTRIBUTES and attribute.value == _HALF


def _widen_value(value: ir.Value) -> None:
    if is_stored(value) and not is_released(value):
        set_array(value, tensor_of(value).numpy().astype(np.float32))
    single = ir.TensorType(_SINGLE)  # A new object, since a clone shares its types.
    value.type = ir.SequenceType(single) if isinstance(value.type, ir.SequenceType) else single


def _widen_attribute(node: ir.Node, attribute: ir.Attr) -> None:
    if attribute.type != ir.AttributeType.TENSOR:
        node.attributes.add(ir.AttrInt64(attribute.name, _SINGLE))
    elif not any(map(is_stored, node.outputs)):
        values = attribute.as_tensor().numpy().astype(np.float32)
        node.attributes.add(ir.AttrTensor(attribute.name, as_tensor(values)))
