"""Sequences, which are lists of Tensors, and optionals, which are a value or None."""

import numpy as np

from onnx_io.errors import ModelError
from onnx_io.table import Node, integers, number, reads
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.errors import BoundsError

Tensors = list[Tensor]
Value = Tensor | Tensors | None


def _position(position: Tensor | None, default: int, length: int, last: int) -> int:
    index: int = number(position, default)
    if not -length <= index <= last:
        raise BoundsError(f"Position {index} is outside a sequence of {length} tensors.")
    return index + length if index < 0 else index


@reads("SequenceConstruct", "SequenceEmpty")
def read_construct(node: Node, *xs: Tensor) -> tuple[Tensors]:
    return (list(xs),)


@reads("SequenceLength")
def read_length(node: Node, xs: Tensors) -> Tensor:
    return Tensor(np.int64(len(xs)))


@reads("SequenceAt")
def read_at(node: Node, xs: Tensors, position: Tensor) -> Tensor:
    return xs[_position(position, -1, len(xs), len(xs) - 1)]


@reads("SequenceInsert")
def read_insert(
    node: Node, xs: Tensors, x: Tensor, position: Tensor | None = None
) -> tuple[Tensors]:
    index = _position(position, len(xs), len(xs), len(xs))
    return ([*xs[:index], x, *xs[index:]],)


@reads("SequenceErase")
def read_erase(node: Node, xs: Tensors, position: Tensor | None = None) -> tuple[Tensors]:
    index = _position(position, -1, len(xs), len(xs) - 1)
    return (xs[:index] + xs[index + 1 :],)


@reads("SequenceMap")
def read_map(node: Node, xs: Tensors, *others: Tensors | Tensor) -> list[Tensors]:
    columns = [other if isinstance(other, list) else [other] * len(xs) for other in others]
    rows = [node["body"](*row) for row in zip(xs, *columns, strict=True)]
    return [[row[i] for row in rows] for i in range(node.output_count)]


@reads("ConcatFromSequence")
def read_concat(node: Node, xs: Tensors) -> Tensor:
    return (ag.stack if node["new_axis"] else ag.cat)(xs, node["axis"])


@reads("SplitToSequence")
def read_split(node: Node, x: Tensor, split: Tensor | None = None) -> tuple[Tensors]:
    axis, length = node["axis"], x.shape[node["axis"]]
    if split is not None and split.ndim:
        sizes = integers(split)
    elif (size := number(split, 1)) > 0:
        sizes = [min(size, length - start) for start in range(0, length, size)]
    else:
        raise ModelError(f"It needs pieces of a positive size, not {size}.")
    pieces = x.split(sizes, axis) if sizes else ()
    keeps_axis = node["keepdims"] or split is not None
    return ([piece if keeps_axis else piece.squeeze(axis) for piece in pieces],)


@reads("Optional")
def read_optional(node: Node, value: Value = None) -> tuple[Value]:
    return (value,)


@reads("OptionalHasElement")
def read_has_element(node: Node, value: Value = None) -> Tensor:
    return Tensor(value is not None)


@reads("OptionalGetElement")
def read_get_element(node: Node, value: Value) -> tuple[Value]:
    if value is None:
        raise ModelError("Its optional input is empty.")
    return (value,)
