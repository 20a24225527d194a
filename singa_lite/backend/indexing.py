"""Primitives whose positions come from data."""

from typing import Any

import numpy as np

from singa_lite.backend.array import Array, NumpyArray
from singa_lite.backend.primitive import Spec, common_dtype, primitive
from singa_lite.dtypes import float32, is_half
from singa_lite.errors import ShapeError

__all__ = ["scatter", "scatter_reduce", "take"]


@primitive(lambda x, indices, axis: np.take(x, indices, axis))
def take(x: Array, indices: Array, *, axis: int) -> Spec:
    """x[..., indices, ...] along `axis`, for indices that passed `check_bounds`."""
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _scatter(x: NumpyArray, indices: NumpyArray, updates: NumpyArray, axis: int, add: bool) -> Any:
    where: Any = (*[slice(None)] * axis, indices)
    y = x.astype(float32) if add and is_half(x.dtype) else x.copy()  # float16 stalls at 2048.
    if add:
        np.add.at(y, where, updates)
    else:
        y[where] = updates
    return y


@primitive(_scatter)
def scatter(x: Array, indices: Array, updates: Array, *, axis: int, add: bool) -> Spec:
    """x with `updates` added to, or put in place of, what `take` would read."""
    wanted = take.rule(x, indices, axis=axis).shape
    if updates.shape != wanted:
        raise ShapeError(f"needs updates of shape {wanted}, but got {updates.shape}.")
    return Spec(x.shape, common_dtype(x, updates))


def _scatter_reduce(x: NumpyArray, indices: NumpyArray, updates: NumpyArray, reduction: str) -> Any:
    y = x.astype(float32) if is_half(x.dtype) else x.copy()
    {"mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction].at(y, indices, updates)
    return y


@primitive(_scatter_reduce)
def scatter_reduce(x: Array, indices: Array, updates: Array, *, reduction: str) -> Spec:
    """`scatter` along axis 0, combining by "mul", "max" or "min"."""
    return scatter.rule(x, indices, updates, axis=0, add=False)
