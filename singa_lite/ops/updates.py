"""Copies of a tensor with chosen elements replaced or added to, and counting by index."""

from numpy.typing import ArrayLike

from singa_lite import backend, dtypes
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import DTypeError, ShapeError
from singa_lite.ops.axes import filled
from singa_lite.ops.checks import CheckBounds
from singa_lite.ops.indexing import Scatter
from singa_lite.ops.logic import where

__all__ = ["bincount", "index_add", "masked_fill"]


def masked_fill(x: ArrayLike, mask: ArrayLike, value: ArrayLike) -> Tensor:
    """A copy of x with `value` where the bool `mask`, which broadcasts to x, is true."""
    x, mask = as_tensor(x), as_tensor(mask)
    if mask.dtype != dtypes.bool_:
        raise DTypeError(f"masked_fill needs a bool mask, not {mask.dtype}. Write `mask != 0`.")
    if isinstance(value, float) and not value.is_integer() and not dtypes.is_float(x.dtype):
        raise DTypeError(f"masked_fill cannot put {value} into {x.dtype}. Convert x with astype.")
    return where(mask, as_tensor(value, like=x.dtype).astype(x.dtype), x)


def index_add(
    x: ArrayLike, axis: int, indices: ArrayLike, source: ArrayLike, alpha: float = 1
) -> Tensor:
    """A copy of x with y[indices[i]] += alpha * source[i] along `axis`. Indices may repeat."""
    x, indices, source = as_tensor(x), as_tensor(indices), as_tensor(source)
    if indices.ndim > 1:
        raise ShapeError(f"index_add needs a vector of indices, but got {indices.shape}.")
    source = source if alpha == 1 else source * alpha
    if dtypes.is_float(source.dtype) and not dtypes.is_float(x.dtype):
        raise DTypeError(f"index_add cannot add {source.dtype} to {x.dtype}. Convert x first.")
    length = x.shape[backend.normalize_axis(axis, x.ndim)]
    indices = CheckBounds(0, length, "index_add needs indices")(indices.flatten())
    return Scatter(axis, add=True)(x, indices, source.astype(x.dtype))


def bincount(
    x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0, *, length: int | None = None
) -> Tensor:
    """How often each of 0, 1, 2... is in the vector x, or the sum of the `weights` at its places.

    The result reaches to the largest value, and has at least `minlength` elements. Finding that
    value reads x. With `length` the size is fixed instead, so that the call compiles and exports.
    """
    x = as_tensor(x)
    if x.ndim != 1:
        raise ShapeError(f"bincount needs a vector, but got {x.shape}. Flatten it first.")
    if not dtypes.is_integer(x.dtype):
        raise DTypeError(f"bincount needs integers, but got {x.dtype}.")
    amounts = as_tensor(1).broadcast_to(x.shape) if weights is None else as_tensor(weights)
    if amounts.shape != x.shape:
        raise ShapeError(f"bincount needs weights of shape {x.shape}, but got {amounts.shape}.")
    if not dtypes.is_float(amounts.dtype):
        amounts = amounts.astype(dtypes.int64)
    if length is None:
        length = max(minlength, int(x.max()) + 1 if x.size else 0, 0)
    bins = CheckBounds(0, length, "bincount needs values")(x)
    return Scatter(add=True)(filled(0, amounts, (length,)), bins, amounts)
