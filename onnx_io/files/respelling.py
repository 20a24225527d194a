"""Editing a protobuf model so that `onnx_ir` can hold all of it, and undoing that on the way out.

In the file                         In onnx_ir
a map type (scikit-learn's output)  an opaque type whose name holds the original's bytes
a sparse tensor                     a tensor that holds its bytes, until it is made dense
a tensor in external data           a tensor that only says where, until we have read it
a reference to a graph attribute    a reference of no type, since onnx_ir would try to enter it
a model's training_info             an entry of its metadata that holds the bytes
"""

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir
from google.protobuf.message import Message
from onnx import helper

from onnx_io.errors import ModelError
from onnx_io.limits import check_nesting

_STAND_IN = "singa_lite.stand_in"
_DTYPES = {dtype.value for dtype in ir.DataType}


def respell(message: Message, depth: int = -1) -> None:
    """Edit all that is inside `message`, innermost first.

    On the way it refuses deep nesting, and text that is not UTF-8, which protobuf gives as bytes.
    """
    if isinstance(message, onnx.ModelProto):
        _respell_training_info(message)
    if isinstance(message, onnx.GraphProto):
        check_nesting(depth := depth + 1)
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its values.
        fields = message.DESCRIPTOR.fields_by_name
        names = "name", "doc_string", "external_data", "metadata_props"
        present = [(fields[name], getattr(message, name)) for name in names]
    else:
        present = message.ListFields()
    for field, value in present:
        if field.type == field.TYPE_MESSAGE:
            for item in value if field.is_repeated else [value]:
                respell(item, depth)
        elif field.name == "doc_string" and isinstance(value, bytes):
            message.doc_string = value.decode(errors="replace")
        elif field.type == field.TYPE_STRING:
            for item in value if field.is_repeated else [value]:
                if isinstance(item, bytes):
                    raise ModelError(
                        f"The file is damaged: the {field.name} {item!r:.60} is no text."
                    )
    if isinstance(message, onnx.TensorProto):
        _respell_tensor(message)
    elif isinstance(message, onnx.ValueInfoProto):
        respell_type(message.type)
    elif isinstance(message, onnx.AttributeProto):
        _respell_attribute(message)
    elif isinstance(message, onnx.GraphProto):
        message.initializer.extend(map(_holding, message.sparse_initializer))
        del message.sparse_initializer[:]


def _respell_training_info(model: onnx.ModelProto) -> None:
    _take_stand_in(model)  # Only ours may be there.
    if model.training_info:
        held = onnx.ModelProto(training_info=model.training_info).SerializeToString()
        model.metadata_props.add(key=_STAND_IN, value=held.hex())
        del model.training_info[:]


def _take_stand_in(model: onnx.ModelProto) -> str:
    """Remove our entry from the metadata, and give its value."""
    value = ""
    for entry in [entry for entry in model.metadata_props if entry.key == _STAND_IN]:
        value = entry.value
        model.metadata_props.remove(entry)
    return value


def _respell_tensor(tensor: onnx.TensorProto) -> None:
    """Without the mark EXTERNAL, no library goes looking for the data in the working folder."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    del tensor.external_data[:]
    if tensor.data_location == tensor.EXTERNAL:
        for key, value in ({"location": ""} | entries).items():
            if key != _STAND_IN:
                tensor.external_data.add(key=key, value=value)
    tensor.ClearField("data_location")


def respell_type(kind: onnx.TypeProto) -> None:
    inner = kind
    while (case := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, case).elem_type
    if case == "tensor_type" and inner.tensor_type.elem_type in _DTYPES:
        # Assigning marks the field as present. Without it, onnx_ir would drop the shape too.
        inner.tensor_type.elem_type = inner.tensor_type.elem_type
    elif kind.WhichOneof("value"):
        original = kind.SerializeToString().hex()
        kind.opaque_type.domain, kind.opaque_type.name = _STAND_IN, original


def _respell_attribute(attribute: onnx.AttributeProto) -> None:
    if attribute.ref_attr_name:
        if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
            attribute.doc_string = f"{_STAND_IN}{attribute.type}"
            attribute.ClearField("type")
    elif attribute.type == attribute.SPARSE_TENSOR:
        name = attribute.name.removeprefix("sparse_")
        attribute.CopyFrom(helper.make_attribute(name, _holding(attribute.sparse_tensor)))
    elif not attribute.type:
        raise ModelError(f"The file is damaged: the attribute {attribute.name!r} has no type.")


def _holding(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values = sparse.values
    if values.data_type == values.STRING:
        raise ModelError(f"The sparse tensor {values.name!r} cannot be read: it holds text.")
    tensor = onnx.TensorProto(name=values.name, dims=sparse.dims, data_type=values.data_type)
    tensor.raw_data = sparse.SerializeToString()
    tensor.external_data.add(key=_STAND_IN)
    return tensor


def sparse_inside(tensor: onnx.TensorProto) -> onnx.SparseTensorProto | None:
    """The sparse tensor that `tensor` stands for, if it does."""
    is_stand_in = any(entry.key == _STAND_IN for entry in tensor.external_data)
    return onnx.SparseTensorProto.FromString(tensor.raw_data) if is_stand_in else None


def restore(model: onnx.ModelProto) -> None:
    """Undo `respell` in a model that onnx_ir has serialized."""
    model.MergeFromString(bytes.fromhex(_take_stand_in(model)))
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for graph in model.graph, *[g for body in bodies for g in _subgraphs(body.node)]:
        # onnx_ir repeats each initializer's dtype and shape here.
        stored = {tensor.name for tensor in graph.initializer}
        kept = [v for v in graph.value_info if v.name not in stored or v.metadata_props]
        del graph.value_info[:]
        graph.value_info.extend(kept)
        _restore_types([*graph.input, *graph.output, *graph.value_info])
    for function in model.functions:
        _restore_types(function.value_info)
        inner = [node for graph in _subgraphs(function.node) for node in graph.node]
        for attribute in [a for node in (*function.node, *inner) for a in node.attribute]:
            for kind in attribute.GRAPH, attribute.GRAPHS:
                if attribute.doc_string == f"{_STAND_IN}{kind}":
                    attribute.type, attribute.doc_string = kind, ""


def _restore_types(values: Iterable[onnx.ValueInfoProto]) -> None:
    for value in values:
        if value.type.opaque_type.domain == _STAND_IN:
            value.type.ParseFromString(bytes.fromhex(value.type.opaque_type.name))


def _subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for graph in graphs_held_by(node):
            yield graph
            yield from _subgraphs(graph.node)


def graphs_held_by(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.type == a.GRAPH else a.graphs)]
