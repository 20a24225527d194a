"""Primitives that turn sizes into values. They take no arrays."""

import numpy as np

from singa_lite.backend.array import Array
from singa_lite.backend.primitive import Spec, primitive
from singa_lite.backend.sizes import Size
from singa_lite.dtypes import DType, extremes, int64, is_integer

__all__ = ["iota", "scalar", "size_value"]


@primitive(lambda length, dtype: np.arange(length))
def iota(*, length: int, dtype: DType) -> Spec:
    """0, 1, ..., length - 1."""
    return Spec((length,), dtype)


@primitive(lambda size, dtype: np.asarray(size).astype(dtype))
def size_value(*, size: int, dtype: DType) -> Spec:
    """`size` as a 0-d array."""
    return Spec((), dtype)


def scalar(number: float | Size, dtype: DType) -> Array:
    """A number as a 0-d array. A Size stays symbolic."""
    if isinstance(number, Size):
        if is_integer(dtype) and dtype != int64:
            low, high = extremes(dtype)
            if not low <= number <= high:
                raise OverflowError(f"Python integer {number} out of bounds for {dtype}")
        return size_value(size=number, dtype=dtype)
    return np.asarray(number, dtype)
