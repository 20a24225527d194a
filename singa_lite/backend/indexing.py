"""Primitives whose positions come from data."""

from typing import Any

import numpy as np

from singa_lite.backend.primitive import Spec, common_dtype, primitive
from singa_lite.backend.symbol import Array, NumpyArray
from singa_lite.dtypes import int64, is_integer
from singa_lite.errors import BoundsError, DTypeError, ShapeError

__all__ = ["check_bounds", "scatter", "scatter_reduce", "take"]


def _check_bounds(indices: NumpyArray, *, low: int, high: int, subject: str) -> NumpyArray:
    if not indices.size:
        return indices.astype(int64)
    lowest = np.minimum.reduce(indices, None)
    if lowest < low or np.maximum.reduce(indices, None) >= high:
        outside = indices[(indices < low) | (indices >= high)]
        raise BoundsError(f"{subject} from {low} to {high - 1}, but got {outside[0]}.")
    indices = indices.astype(int64)
    return np.where(indices < 0, indices + high, indices) if lowest < 0 else indices


@primitive(_check_bounds)
def check_bounds(indices: Array, *, low: int, high: int, subject: str) -> Spec:
    """The indices as int64, negative ones counted back from `high`; or a BoundsError.

    `subject` starts the message, as in "Gather needs indices": a compiled step raises it long
    after the operator has returned.
    """
    if not is_integer(indices.dtype):
        raise DTypeError(f"needs integer indices, but got {indices.dtype}.")
    return Spec(indices.shape, int64)


check_bounds.can_fail = True


@primitive(lambda x, indices, axis: np.take(x, indices, axis))
def take(x: Array, indices: Array, *, axis: int) -> Spec:
    """x[..., indices, ...] along `axis`, for indices that passed `check_bounds`."""
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _scatter(x: NumpyArray, indices: NumpyArray, updates: NumpyArray, axis: int, add: bool) -> Any:
    where: Any = (*[slice(None)] * axis, indices)
    y = x.copy()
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
    y = x.copy()
    {"mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction].at(y, indices, updates)
    return y


@primitive(_scatter_reduce)
def scatter_reduce(x: Array, indices: Array, updates: Array, *, reduction: str) -> Spec:
    """`scatter` along axis 0, combining by "mul", "max" or "min"."""
    return scatter.rule(x, indices, updates, axis=0, add=False)
