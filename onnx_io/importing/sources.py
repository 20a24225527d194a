"""From whatever holds an ONNX model to an ImportedModel."""

import os
from collections.abc import Sequence
from typing import IO

import onnx
from google.protobuf.message import DecodeError

from onnx_io.errors import ModelError
from onnx_io.importing.model import ImportedModel

Source = str | os.PathLike[str] | bytes | IO[bytes] | onnx.ModelProto


def load(source: Source, outputs: Sequence[str] | None = None) -> ImportedModel:
    """A trainable Model, in eval mode. `outputs` cuts the graph at the values so named."""
    return ImportedModel(read(source), outputs).eval()


def read(source: Source) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    try:
        if isinstance(source, bytes):
            return onnx.load_model_from_string(source)
        return onnx.load_model(source, format="protobuf")
    except DecodeError as error:
        raise ModelError(f"{source!r:.100} is not an ONNX model: {error}") from None
