"""How much a file may ask for. Each limit is far above any real model, and can be assigned."""

import math
from collections.abc import Iterable

from onnx_io.errors import ModelError
from singa_lite.backend import Dim
from singa_lite.dtypes import DType

MAX_NESTING = 64
"""Subgraphs and function calls inside one another."""
MAX_EXPANDED_NODES = 2_000_000
"""Nodes in the model once every function call is replaced by its body."""
MAX_TENSOR_BYTES = 2**34
"""The size of any one tensor, and all that onnxruntime may take for the nodes handed to it."""
MAX_EXTERNAL_READS = 16
"""How many times over the tensors may read an external data file, since they can overlap."""


def check_size(shape: Iterable[Dim], dtype: DType) -> None:
    sizes = tuple(shape)
    if any(n < 0 for n in sizes):
        raise ModelError(f"A tensor cannot have the shape {sizes}.")
    if math.prod(sizes) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise too_large(f"A {dtype} tensor of shape {sizes}")


def too_large(subject: str) -> ModelError:
    return ModelError(
        f"{subject} would pass the limit of {MAX_TENSOR_BYTES:,} bytes. If you trust the file, "
        "raise onnx_io.limits.MAX_TENSOR_BYTES."
    )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(
            f"Subgraphs and functions nest more than {MAX_NESTING} deep, or a function calls "
            "itself. If you trust the file, raise onnx_io.limits.MAX_NESTING."
        )


def check_node_count(count: int) -> None:
    if count > MAX_EXPANDED_NODES:
        raise ModelError(
            f"With its functions expanded, the model has over {MAX_EXPANDED_NODES:,} nodes. "
            "If you trust the file, raise onnx_io.limits.MAX_EXPANDED_NODES."
        )


def check_rereading(bytes_read: int, file_size: int) -> None:
    if bytes_read > max(MAX_EXTERNAL_READS * file_size, 2**26):
        raise ModelError(
            f"Its tensors overlap, and read their external data over {MAX_EXTERNAL_READS} times. "
            "If you trust the file, raise onnx_io.limits.MAX_EXTERNAL_READS."
        )
