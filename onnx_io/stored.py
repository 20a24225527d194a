"""What a model stores: initializers, Constant nodes and attributes, as arrays and Python values.

Tensors wrap NumPy arrays, which a `clone()` of the model shares. So the weights are in memory
once, and protobuf's limit of 2 GB never applies to them.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from onnx_io.errors import ModelError
from onnx_io.graphs import name_of, names_in, values_defined
from singa_lite.backend import NumpyArray

ROLE_KEY = "singa_lite.role"
"""In a tensor's metadata, our exports say whether it is a "weight" that trains or a "constant"."""
_SMALL = 1024
"""Shape inference is shown the values of tensors with up to this many elements."""
_LITERAL_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


def is_large(shape: Iterable[int]) -> bool:
    return math.prod(shape) > _SMALL


def is_constant(node: ir.Node) -> bool:
    standard = node.op_type == "Constant" and not node.domain
    return standard and len(node.attributes) == len(node.outputs) == 1


def is_stored(value: ir.Value | None) -> bool:
    """Whether it is an initializer or a Constant's output."""
    if value is None:
        return False
    maker = value.producer()
    return value.is_initializer() if maker is None else is_constant(maker)


def stored_in(graph: ir.Graph | ir.GraphView) -> dict[str, ir.Value]:
    """What `graph` itself stores, by name, leaving out its subgraphs."""
    return {name_of(value): value for value in values_defined(graph) if is_stored(value)}


def stored_values(graph: ir.Graph) -> dict[str, ir.Value]:
    """What `graph` and its subgraphs store, by name."""
    graphs = graph, *graph.subgraphs()
    return {name: value for inner in graphs for name, value in stored_in(inner).items()}


def stored_arrays(graph: ir.Graph) -> dict[str, NumpyArray]:
    """The same as arrays, leaving out those that were released."""
    values = stored_values(graph).items()
    return {name: array_of(value) for name, value in values if not is_released(value)}


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    """A stored value's tensor. It has a dtype and a shape even once it is released."""
    maker = value.producer()
    if maker is None:
        assert value.const_value is not None, f"{value.name} is not stored."
        return value.const_value
    (attribute,) = maker.attributes.values()
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.as_tensor()
    dtype = _LITERAL_DTYPES.get(attribute.name.removeprefix("value_").removesuffix("s"))
    try:
        return as_tensor(np.array(attribute_value(attribute), dtype))
    except (NotImplementedError, TypeError, ValueError):
        raise ModelError(f"The Constant {value.name!r} has no usable {attribute.name!r}.") from None


def array_of(value: ir.Value) -> NumpyArray:
    return as_array(tensor_of(value))


def set_array(value: ir.Value, array: NumpyArray) -> None:
    """Give a stored value other contents. Clones of its model keep the old ones."""
    set_tensor(value, as_tensor(array))


def set_tensor(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    if (maker := value.producer()) is None:
        if (old := value.const_value) is not None:
            tensor.metadata_props.update(old.metadata_props)
        value.const_value = tensor
    else:
        maker.attributes.clear()
        maker.attributes.add(ir.AttrTensor("value", tensor))
    if value.type is not None and not value.is_graph_input():
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def store(model: ir.Model, name: str, array: NumpyArray) -> ir.Value:
    """Add an initializer to the main graph, under a name that is not taken."""
    model.ir_version = max(model.ir_version, 4)  # Before, it had to be an input too.
    value = ir.val(name, const_value=as_tensor(array))
    model.graph.register_initializer(value)
    return value


def turn_into_inputs(graph: ir.Graph, values: Iterable[ir.Value]) -> None:
    """Make inputs of `graph` out of values that it stores, at any depth, under the same names."""
    names, listed = names_in(graph), set(graph.inputs)
    for value in values:
        holder, tensor, maker = value.graph, tensor_of(value), value.producer()
        assert holder is not None
        given = value if value in listed else ir.val(value.name, tensor.dtype, tensor.shape.numpy())
        if holder is not graph and value.is_graph_output():  # A subgraph must make its outputs.
            made = ir.val(names.claim(name_of(value)), type=given.type, shape=given.shape)
            holder.append(ir.node("Identity", [given], outputs=[made], name=""))
            holder.outputs[:] = [made if y is value else y for y in holder.outputs]
        if given is not value:
            graph.inputs.append(given)
            value.replace_all_uses_with(given, replace_graph_outputs=True)
        if maker is None:
            del holder.initializers[name_of(value)]
            value.const_value = None
        else:
            holder.remove(maker)


class Released(ir.serde.TensorProtoTensor):
    """A dtype and a shape with no values, which is also how it is serialized."""

    def numpy(self) -> NumpyArray:
        raise LookupError("The values of this tensor were released.")


def release(value: ir.Value) -> None:
    """Let go of a stored value's array, because whoever runs or saves the model will bring one."""
    tensor = tensor_of(value)
    empty = onnx.TensorProto(dims=tensor.shape.numpy(), data_type=tensor.dtype)
    set_tensor(value, Released(empty))


def is_released(value: ir.Value) -> bool:
    return isinstance(tensor_of(value), Released)


def as_tensor(array: NumpyArray, name: str = "", doc_string: str = "") -> ir.TensorProtocol:
    """It shares the array's memory, unless that holds text, which ONNX keeps as UTF-8."""
    if array.dtype.kind in "OU":
        return ir.serde.deserialize_tensor(numpy_helper.from_array(array, name))
    return ir.Tensor(array, name=name, doc_string=doc_string)


def as_array(tensor: ir.TensorProtocol) -> NumpyArray:
    if tensor.dtype == ir.DataType.STRING:
        return decoded(ir.serde.serialize_tensor(tensor), tensor.name or "")
    return tensor.numpy()


def decoded(tensor: onnx.TensorProto, name: str) -> NumpyArray:
    """onnx_ir's own decoding gives zeros for a tensor whose values are missing."""
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"The stored tensor {name!r} is damaged: {error}") from None


def attribute_value(attribute: ir.Attr) -> Any:
    """Text is a str, a list a tuple, and a tensor an array."""
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return as_array(value)
    if attribute.type == ir.AttributeType.TENSORS:
        return tuple(map(as_array, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The attributes that the node spells out."""
    given = node.attributes.values()
    return {a.name: attribute_value(a) for a in given if a.value is not None}
