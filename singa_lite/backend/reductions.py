"""Primitives that combine elements along axes."""

import numpy as np
from numpy.typing import ArrayLike

from singa_lite.backend.array import Array, NumpyArray
from singa_lite.backend.primitive import Primitive, Shape, Spec, primitive
from singa_lite.dtypes import extremes, float32, float64, int64, is_half
from singa_lite.errors import ShapeError

__all__ = ["Reduction", "argmax", "cumsum", "max", "min", "prod", "sum", "top_indices"]


class Reduction(Primitive):
    """Takes `axes`, sorted and counted from the front, and leaves them with size 1."""


def _reduced(x: Array, *, axes: Shape) -> Spec:
    return Spec(tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)), x.dtype)


def _sum(x: NumpyArray, *, axes: Shape) -> ArrayLike:
    # Across rows NumPy adds one term at a time, so a long sum needs a wider total.
    long = x.size > 4096 and x.dtype == float32
    wide = float64 if long or is_half(x.dtype) else x.dtype
    return np.add.reduce(x, axes, wide, keepdims=True)


def _prod(x: NumpyArray, *, axes: Shape) -> ArrayLike:
    return np.multiply.reduce(x, axes, float32 if is_half(x.dtype) else x.dtype, keepdims=True)


def _max(x: NumpyArray, *, axes: Shape) -> ArrayLike:
    return np.maximum.reduce(x, axes, keepdims=True, initial=extremes(x.dtype)[0])


def _min(x: NumpyArray, *, axes: Shape) -> ArrayLike:
    return np.minimum.reduce(x, axes, keepdims=True, initial=extremes(x.dtype)[1])


sum = Reduction("sum", _reduced, _sum)
max = Reduction("max", _reduced, _max)
min = Reduction("min", _reduced, _min)
prod = Reduction("prod", _reduced, _prod)


@primitive(lambda x, axis: np.argmax(x, axis, keepdims=True))
def argmax(x: Array, *, axis: int) -> Spec:
    if x.shape[axis] < 1:
        raise ShapeError(f"needs at least one element along axis {axis}, but got {x.shape}.")
    return Spec(_reduced(x, axes=(axis,)).shape, int64)


def _top_indices(x: NumpyArray, *, axis: int, count: int, largest: bool) -> ArrayLike:
    if largest:  # Negating would fail on unsigned integers.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    return np.asarray(order.take(np.arange(count), axis))


@primitive(_top_indices)
def top_indices(x: Array, *, axis: int, count: int, largest: bool) -> Spec:
    """Where the `count` largest or smallest lie, in order. Of equals, the first comes first."""
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"needs k from 0 to {x.shape[axis]} for {x.shape}.")
    return Spec((*x.shape[:axis], count, *x.shape[axis + 1 :]), int64)


@primitive(np.cumsum)
def cumsum(x: Array, *, axis: int) -> Spec:
    return Spec(x.shape, x.dtype)
