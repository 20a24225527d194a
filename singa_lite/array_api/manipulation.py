"""Changing shapes, and moving or choosing elements."""

from collections.abc import Sequence

from singa_lite import autograd as ag
from singa_lite.autograd import broadcast_arrays
from singa_lite.backend import broadcast_shapes
from singa_lite.core.tensor import Axes, Tensor
from singa_lite.errors import BoundsError, ShapeError
from singa_lite.ops.rearranging import concatenate

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip",
    "moveaxis", "permute_dims", "repeat", "reshape", "roll", "squeeze", "stack", "take",
    "take_along_axis", "tile", "unstack",
]  # fmt: skip

Ints = int | Sequence[int]


def broadcast_to(x: Tensor, /, shape: Sequence[int]) -> Tensor:
    return x.broadcast_to(shape)


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    return concatenate(arrays, axis)


def expand_dims(x: Tensor, /, axis: Ints = 0) -> Tensor:
    try:
        return x.unsqueeze(axis)
    except ShapeError as error:  # The standard asks for an IndexError.
        raise BoundsError(*error.args) from None


def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    return ag.flip(x, axis)


def moveaxis(x: Tensor, source: Ints, destination: Ints, /) -> Tensor:
    return ag.moveaxis(x, source, destination)


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    return x.transpose(axes)


def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    return ag.repeat(x, repeats, axis)


def reshape(x: Tensor, /, shape: Sequence[int], *, copy: bool | None = None) -> Tensor:
    return (x.copy() if copy else x).reshape(shape)


def roll(x: Tensor, /, shift: Ints, *, axis: Axes = None) -> Tensor:
    return ag.roll(x, shift, axis)


def squeeze(x: Tensor, /, axis: Ints) -> Tensor:
    return x if axis == () else x.squeeze(axis)


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    return ag.stack(arrays, axis)


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    return x.take(indices, axis)


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    return ag.take_along_axis(x, indices, axis)


def tile(x: Tensor, repetitions: Sequence[int], /) -> Tensor:
    return ag.tile(x, repetitions)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return ag.unstack(x, axis)
