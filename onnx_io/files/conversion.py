"""Between protobuf messages and `onnx_ir` models."""

import copy
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnx_io.errors import ModelError
from onnx_io.files.external_data import ExternalData
from onnx_io.files.respelling import respell, respell_type, restore, sparse_inside
from onnx_io.files.validation import check_names, sort
from onnx_io.graphs import make_names_unique, names_of
from onnx_io.limits import check_size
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
from singa_lite import Tensor
from singa_lite.backend import NumpyArray

LeftOut = Mapping[str, NumpyArray | None]
"""The arrays that an outline lacks, by name, with None for each one that was released."""


def from_proto(proto: onnx.ModelProto, path: Path | None = None) -> ir.Model:
    """A checked and sorted model. `proto` is used up, and its external data lies beside `path`."""
    return _checked(proto, ExternalData(path), {})


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    restore(proto)
    return proto


def outline(model: ir.Model) -> onnx.ModelProto:
    """The model without the values of its large tensors, for onnx's inference and converters."""
    bare = model.clone()
    for value in stored_values(bare.graph).values():
        if is_large(tensor_of(value).shape.numpy()):
            release(value)
    return to_proto(bare)


def left_out_of_outline(model: ir.Model) -> LeftOut:
    return {
        name: None if is_released(value) else array_of(value)
        for name, value in stored_values(model.graph).items()
        if is_released(value) or is_large(tensor_of(value).shape.numpy())
    }


def from_outline(proto: onnx.ModelProto, left_out: LeftOut) -> ir.Model:
    """The inverse of `outline`. `proto` is used up."""
    return _checked(proto, ExternalData(None), left_out)


def set_type(value: ir.Value, kind: onnx.TypeProto) -> None:
    """Give `value` this type and shape. `kind` is used up."""
    respell_type(kind)
    value.type = ir.serde.deserialize_type_proto_for_type(kind)
    value.shape = ir.serde.deserialize_type_proto_for_shape(kind)


def type_of(data: object, any_shape: bool = False) -> onnx.TypeProto:
    """For a Tensor, an array or a list of them. Anything else counts as omitted."""
    if isinstance(data, list):
        return helper.make_sequence_type_proto(type_of(data[0] if data else None, any_shape))
    if not isinstance(data, Tensor | np.ndarray):
        return onnx.TypeProto()
    element = helper.np_dtype_to_tensor_dtype(data.dtype)
    return helper.make_tensor_type_proto(element, None if any_shape else data.shape)


def _checked(proto: onnx.ModelProto, external: ExternalData, left_out: LeftOut) -> ir.Model:
    respell(proto)
    check_names(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise ModelError(f"The file is damaged: {_first_cause(error)}") from None
    make_names_unique(model.graph)
    for name, value in stored_values(model.graph).items():
        if (array := left_out.get(name)) is not None:
            set_array(value, array)
        elif name in left_out:
            release(value)
    _decode_tensors(model, external)
    for graph in _outermost_graphs(model):
        sort(graph)
    return model


def _outermost_graphs(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *[function.graph for function in model.functions.values()]]


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _decode_tensors(model: ir.Model, external: ExternalData) -> None:
    """Replace every view into the protobuf message, whose memory is freed only all at once."""

    def detached(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
        if isinstance(tensor, ir.Tensor | Released):
            return tensor
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            proto = tensor.raw
        else:
            proto = ir.serde.serialize_tensor(tensor)
        result = as_tensor(_values(proto, name, external), proto.name, proto.doc_string)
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
    for outer in _outermost_graphs(model):
        for graph in outer, *outer.subgraphs():
            for name, value in graph.initializers.items():
                value.const_value = detached(tensor_of(value), name)
            for node in graph:
                if node.attributes:
                    detach_attributes(node, "".join(names_of(node.outputs[:1])))


def _values(tensor: onnx.TensorProto, name: str, external: ExternalData) -> NumpyArray:
    if (sparse := sparse_inside(tensor)) is not None:
        return _densified(sparse, name, external)
    if tensor.external_data:
        tensor = copy.deepcopy(tensor)  # The copy's memory can be freed alone.
        external.bring_in(tensor)
    return decoded(tensor, name)


def _densified(sparse: onnx.SparseTensorProto, name: str, external: ExternalData) -> NumpyArray:
    values, indices = (_values(part, name, external) for part in (sparse.values, sparse.indices))
    check_size(sparse.dims, values.dtype)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.flat[flat] = values
    except (IndexError, MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"The sparse tensor {name!r} cannot be read: {error}") from None
    return dense
