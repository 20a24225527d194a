"""Between protobuf messages and `onnx_ir` models, with what the package cannot hold on its own.

It has no sparse tensors, so those become dense. It has no map types, which scikit-learn's files
end in, so such a type travels as an opaque one that carries the original's bytes.
"""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from onnx_io.errors import ModelError
from onnx_io.files.external_data import ExternalData
from onnx_io.files.validation import check_names, sort
from onnx_io.graphs import make_names_unique, names_of
from onnx_io.limits import check_nesting, check_size
from onnx_io.stored import (
    Released,
    array_of,
    as_tensor,
    decoded,
    is_large,
    is_released,
    release,
    set_array,
    stored_values,
    tensor_of,
)
from singa_lite.backend import NumpyArray

_CARRIER = "singa_lite.carried_type"
"""The domain of an opaque type whose name is another type, serialized."""
_DTYPES = {dtype.value for dtype in ir.DataType}


def from_proto(proto: onnx.ModelProto, path: Path | None = None) -> ir.Model:
    """A checked and sorted model. `proto` is used up, and its external data lies beside `path`."""
    return _checked(proto, ExternalData(path), {})


def _checked(
    proto: onnx.ModelProto, external: ExternalData, apart: Mapping[str, NumpyArray | None]
) -> ir.Model:
    _adapt(proto, external)
    check_names(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise ModelError(f"The file is damaged: {_first_cause(error)}") from None
    for name, value in stored_values(model.graph).items():
        if name in apart:
            array = apart[name]
            if array is None:
                release(value)
            else:
                set_array(value, array)
    _decode_tensors(model, external)
    make_names_unique(model.graph)
    for graph in model.graph, *[function.graph for function in model.functions.values()]:
        sort(graph)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    for graph in _graphs_in(proto.graph):
        # onnx_ir repeats each initializer's type and shape here.
        stored = {tensor.name for tensor in graph.initializer}
        inner = [v for v in graph.value_info if v.name not in stored or v.metadata_props]
        del graph.value_info[:]
        graph.value_info.extend(inner)
        for value in *graph.input, *graph.output, *graph.value_info:
            if value.type.opaque_type.domain == _CARRIER:
                value.type.ParseFromString(bytes.fromhex(value.type.opaque_type.name))
    return proto


def outline(model: ir.Model) -> onnx.ModelProto:
    """The model without the values of its large tensors, for onnx's inference and converters."""
    bare = model.clone()
    for value in stored_values(bare.graph).values():
        if is_large(tensor_of(value).shape.numpy()):
            release(value)
    return to_proto(bare)


def from_outline(proto: onnx.ModelProto, tensors: Mapping[str, NumpyArray | None]) -> ir.Model:
    """The inverse of `outline`, given what `left_out_of_outline` found. `proto` is used up."""
    return _checked(proto, ExternalData(None), tensors)


def left_out_of_outline(model: ir.Model) -> dict[str, NumpyArray | None]:
    """The large arrays by name, and None for each one that was released."""
    return {
        name: None if is_released(value) else array_of(value)
        for name, value in stored_values(model.graph).items()
        if is_released(value) or is_large(tensor_of(value).shape.numpy())
    }


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _graphs_in(attribute.g)


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _adapt(message: Message, external: ExternalData, depth: int = -1) -> None:
    """Respell all that is inside `message` as onnx_ir takes it, innermost first.

    On the way it refuses deep nesting, and text that is not UTF-8, which protobuf gives as bytes.
    """
    if isinstance(message, onnx.GraphProto):
        check_nesting(depth := depth + 1)
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its values.
        fields = message.DESCRIPTOR.fields_by_name
        names = "name", "external_data", "metadata_props"
        present = [(fields[name], getattr(message, name)) for name in names]
    else:
        present = message.ListFields()
    for field, value in present:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            for item in value if field.is_repeated else [value]:
                if field.type == field.TYPE_MESSAGE:
                    _adapt(item, external, depth)
                elif isinstance(item, bytes) and field.name == "doc_string":
                    message.doc_string = item.decode(errors="replace")
                elif isinstance(item, bytes):
                    raise ModelError(
                        f"The file is damaged: the {field.name} {item!r:.60} is no text."
                    )
    if isinstance(message, onnx.TensorProto):
        _hide_external_data(message)
    elif isinstance(message, onnx.ValueInfoProto):
        _carry_type(message.type)
    elif isinstance(message, onnx.NodeProto):
        _densify_attributes(message, external)
    elif isinstance(message, onnx.GraphProto):
        _densify_initializers(message, external)


def _hide_external_data(tensor: onnx.TensorProto) -> None:
    """Leave only the entries that say where the values are, so that nobody else goes reading."""
    if tensor.data_location != tensor.EXTERNAL:
        del tensor.external_data[:]
    elif not tensor.external_data:
        tensor.external_data.add(key="location")
    tensor.ClearField("data_location")


def _carry_type(kind: onnx.TypeProto) -> None:
    inner = kind
    while (case := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, case).elem_type
    is_tensor = case == "tensor_type" and inner.tensor_type.elem_type in _DTYPES
    if is_tensor:
        inner.tensor_type.elem_type = inner.tensor_type.elem_type  # If absent, it is UNDEFINED.
    elif kind.WhichOneof("value"):
        carried = kind.SerializeToString().hex()
        kind.opaque_type.domain, kind.opaque_type.name = _CARRIER, carried


def _densify_attributes(node: onnx.NodeProto, external: ExternalData) -> None:
    for attribute in node.attribute:
        if attribute.type == attribute.SPARSE_TENSOR and node.op_type == "Constant":
            dense = _densified(attribute.sparse_tensor, "".join(node.output), external)
            attribute.CopyFrom(helper.make_attribute("value", dense))


def _densify_initializers(graph: onnx.GraphProto, external: ExternalData) -> None:
    for sparse in graph.sparse_initializer:
        graph.initializer.append(_densified(sparse, sparse.values.name, external))
    del graph.sparse_initializer[:]


def _densified(
    sparse: onnx.SparseTensorProto, name: str, external: ExternalData
) -> onnx.TensorProto:
    values, indices = (_values(part, name, external) for part in (sparse.values, sparse.indices))
    check_size(sparse.dims, values.dtype)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.flat[flat] = values
        return numpy_helper.from_array(dense, name)
    except (IndexError, MemoryError, NotImplementedError, TypeError, ValueError) as error:
        raise ModelError(f"The sparse tensor {name!r} cannot be read: {error}") from None


def _values(tensor: onnx.TensorProto, name: str, external: ExternalData) -> NumpyArray:
    if tensor.external_data:
        tensor = copy.deepcopy(tensor)  # The copy's memory can be freed alone.
        external.bring_in(tensor)
    return decoded(tensor, name)


def _decode_tensors(model: ir.Model, external: ExternalData) -> None:
    """Replace every view into the protobuf message, whose memory is freed only all at once."""

    def detached(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
        if isinstance(tensor, ir.Tensor | Released):
            return tensor
        is_view = isinstance(tensor, ir.serde.TensorProtoTensor)
        proto = tensor.raw if is_view else ir.serde.serialize_tensor(tensor)
        result = as_tensor(_values(proto, name, external))
        result.name, result.doc_string = proto.name, proto.doc_string
        result.metadata_props.update(tensor.metadata_props)
        return result

    def detach_attributes(holder: ir.Node | ir.Function, name: str) -> None:
        for a in list(holder.attributes.values()):
            if a.type == ir.AttributeType.TENSOR and a.value is not None:
                holder.attributes.add(ir.AttrTensor(a.name, detached(a.value, name)))
            elif a.type == ir.AttributeType.TENSORS and a.value is not None:
                holder.attributes.add(ir.AttrTensors(a.name, [detached(t, name) for t in a.value]))

    for function in model.functions.values():
        detach_attributes(function, function.name)
    for outer in model.graph, *[function.graph for function in model.functions.values()]:
        for graph in outer, *outer.subgraphs():
            for name, value in graph.initializers.items():
                value.const_value = detached(tensor_of(value), name)
            for node in graph:
                if node.attributes:
                    detach_attributes(node, "".join(names_of(node.outputs[:1])))
