"""Reading whatever holds an ONNX model, and saying what is wrong with one that cannot be read."""

import copy
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import helper

from onnx_io.errors import ModelError
from onnx_io.files.contents import Contents, is_large
from onnx_io.files.external_data import ExternalData
from onnx_io.files.old_validation import check_and_sort
from onnx_io.files.stored import decoded, densified, is_constant
from onnx_io.limits import check_nesting
from onnx_io.protos.graphs import all_graphs, keep_only, make_names_unique
from singa_lite.backend import NumpyArray

Source = str | os.PathLike[str] | bytes | IO[bytes] | onnx.ModelProto

_PYTORCH = (
    "is a PyTorch checkpoint or another zip or pickle file, not ONNX. Export the model with "
    "torch.onnx.export first."
)
_OTHER_FORMATS = {
    b"version https://git-lfs": (
        "is a Git LFS pointer, not the model that it stands for. Fetch that with `git lfs pull`."
    ),
    b"PK\x03\x04": _PYTORCH,
    **{bytes([0x80, protocol]): _PYTORCH for protocol in range(2, 6)},
    b"<": "is a web page, not ONNX. Download the raw file instead.",
}


def read(source: Source) -> Contents:
    """The model, with its external data, sorted nodes and a name of its own for every value."""
    path = _path_of(source)
    contents = _parse(source, path)
    model, external = contents.proto, ExternalData(path)
    with blamed_on(source):
        has_external = bool(list(_external_tensors(model)))
        _turn_sparse_initializers_into_nodes(model.graph)
        make_names_unique(model.graph)
        check_and_sort(model.graph)
        _take_out_arrays(contents, external)
        for tensor in _external_tensors(model) if has_external else ():
            external.bring_in(tensor)
    return contents.copy()  # Protobuf frees a message's memory only all at once.


def _path_of(source: Source) -> Path | None:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return Path(name) if isinstance(name, str | os.PathLike) else None


@contextmanager
def blamed_on(source: Source) -> Iterator[None]:
    """Start the message of any ModelError with the file's name."""
    try:
        yield
    except ModelError as error:
        if path := _path_of(source):
            error.args = (f"{path}: {error}",)
        raise


def _parse(source: Source, path: Path | None) -> Contents:
    if isinstance(source, onnx.ModelProto):
        return Contents(source).copy()
    if isinstance(source, str | os.PathLike):
        content = Path(source).read_bytes()
    elif isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
    elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        content = source.read()
    else:
        raise TypeError(
            "A model is read from a path, bytes, a file opened with 'rb' or a ModelProto, but got "
            f"{type(source).__name__}."
        )
    subject = path or "The data"
    if not content:
        raise ModelError(f"{subject} is empty. Download or export the model again.")
    for start, complaint in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise ModelError(f"{subject} {complaint}")
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    # The opsets come last, so a file that ends between two fields lacks them.
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError(
            f"{subject} is truncated, damaged or not ONNX: its {len(content):,} bytes hold no "
            "whole model. Download or export it again."
        )
    return Contents(proto)


def _external_tensors(message: Message, depth: int = -1) -> Iterator[onnx.TensorProto]:
    """Those anywhere inside `message`, where onnx would look for their data in the working folder.

    On the way it refuses deep nesting, and text that is not UTF-8, which protobuf gives as bytes.
    """
    if isinstance(message, onnx.GraphProto):
        check_nesting(depth := depth + 1)
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its values.
        fields = message.DESCRIPTOR.fields_by_name
        present = [(fields[name], getattr(message, name)) for name in ("name", "external_data")]
    else:
        present = message.ListFields()
    for field, value in present:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
            for item in value if field.is_repeated else [value]:
                if isinstance(item, bytes):
                    raise ModelError(
                        f"The file is damaged: the {field.name} {item!r:.60} is no text."
                    )
                if field.type == field.TYPE_MESSAGE:
                    yield from _external_tensors(item, depth)
    if isinstance(message, onnx.TensorProto) and message.data_location == message.EXTERNAL:
        yield message


def _turn_sparse_initializers_into_nodes(graph: onnx.GraphProto) -> None:
    """That leaves one spelling to handle."""
    names = set()
    for inner in all_graphs(graph):
        for sparse in inner.sparse_initializer:
            names.add(name := sparse.values.name)
            inner.node.append(helper.make_node("Constant", [], [name], sparse_value=sparse))
        del inner.sparse_initializer[:]
    keep_only(graph.input, lambda value: value.name not in names)


def _take_out_arrays(contents: Contents, external: ExternalData) -> None:
    """Those that are large or sparse."""
    for graph in all_graphs(contents.proto.graph):
        constants = {node.output[0]: node.attribute[0] for node in graph.node if is_constant(node)}
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for name, tensor in (tensors | {name: a.t for name, a in constants.items()}).items():
            if is_large(tensor.dims):
                contents.put(name, tensor, _values(tensor, name, external))
        for name, attribute in constants.items():
            if attribute.type == attribute.SPARSE_TENSOR:
                for part in _external_tensors(attribute):
                    external.bring_in(part)
                dense = densified(attribute.sparse_tensor, name)
                attribute.CopyFrom(helper.make_attribute("value", onnx.TensorProto()))
                contents.put(name, attribute.t, dense)


def _values(tensor: onnx.TensorProto, name: str, external: ExternalData) -> NumpyArray:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        tensor = copy.deepcopy(tensor)  # The copy's memory can be freed alone.
        external.bring_in(tensor)
    return decoded(tensor, name)
