"""Reductions and running totals."""

from collections.abc import Callable

from singa_lite import autograd as ag
from singa_lite.core.tensor import Axes, Tensor
from singa_lite.dtypes import DType, int64, uint64
from singa_lite.errors import ArgumentError
from singa_lite.ops.axes import padded

__all__ = [
    "all", "any", "cumulative_prod", "cumulative_sum", "diff", "max", "mean", "min", "prod", "std",
    "sum", "var",
]  # fmt: skip


def _in_dtype(total: Callable[[Tensor], Tensor], x: Tensor, dtype: DType | None) -> Tensor:
    """Unless told, the standard totals integers in 64 bits, keeping unsigned ones unsigned."""
    if dtype is None:
        dtype = {"b": int64, "i": int64, "u": uint64}.get(x.dtype.kind, x.dtype)
    x = x.astype(dtype)
    # onnxruntime cannot total uint64. int64 wraps round to the same bits.
    return total(x.astype(int64) if dtype == uint64 else x).astype(dtype)


def sum(
    x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    return _in_dtype(lambda x: x.sum(axis, keepdims), x, dtype)


def prod(
    x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    return _in_dtype(lambda x: x.prod(axis, keepdims), x, dtype)


def _with_initial(x: Tensor, axis: int | None, initial: int | None) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ArgumentError(f"A running total of {x.shape} needs an axis.")
    x = x.flatten() if axis is None else x
    return x if initial is None else padded(x, axis or 0, 1, 0, initial)


def cumulative_sum(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    x = _with_initial(x, axis, 0 if include_initial else None)
    return _in_dtype(lambda x: ag.cumsum(x, axis), x, dtype)


def cumulative_prod(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    x = _with_initial(x, axis, 1 if include_initial else None)
    return _in_dtype(lambda x: ag.cumprod(x, axis), x, dtype)


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ag.reduce_max(x, axis, keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ag.reduce_min(x, axis, keepdims)


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ag.reduce_mean(x, axis, keepdims)


def var(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    return ag.var(x, axis, keepdims, correction)


def std(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    return ag.std(x, axis, keepdims, correction)


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.all(axis, keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.any(axis, keepdims)


def diff(
    x: Tensor,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    return ag.diff(x, n, axis, prepend, append)
