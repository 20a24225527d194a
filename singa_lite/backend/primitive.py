"""What a primitive is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from singa_lite.backend.array import PRIMITIVES, AbstractArray, Array
from singa_lite.backend.sizes import current, pinned, varies
from singa_lite.dtypes import DType
from singa_lite.errors import DTypeError, ShapeError

__all__ = ["Primitive", "Shape", "Spec", "normalize_axes", "normalize_axis", "spec_of"]

Shape: TypeAlias = tuple[int, ...]
"""While a function is being traced, any of these ints may be a `Size`, which acts as one."""


class Spec(NamedTuple):
    """All that is known of an array before it is computed."""

    shape: Shape
    dtype: DType


def spec_of(x: Array) -> Spec:
    return Spec(x.shape, x.dtype)


_check: ContextVar[Callable[[Shape, DType], None] | None] = ContextVar("check", default=None)


@contextmanager
def checking_results(check: Callable[[Shape, DType], None]) -> Iterator[None]:
    """Show `check` each result before it is computed or traced, so that it can refuse a size."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


class Primitive:
    """`rule` checks the arguments and gives the result's spec; `numpy` gives its value."""

    can_fail = False
    """Whether values, not just shapes, can make it raise. It then runs even if nothing reads it."""

    def __init__(self, name: str, rule: Callable[..., Spec], numpy: Callable[..., Any]) -> None:
        self.name, self.rule, self.numpy = name, rule, numpy
        PRIMITIVES[name] = self

    def __call__(self, *arrays: Any, **settings: Any) -> Array:
        spec = self.rule(*arrays, **settings)
        if (check := _check.get()) and self.name != "unfold":  # Windows overlap, and take no room.
            check(*spec)
        for array in arrays:
            if isinstance(array, AbstractArray):
                return array.answer(self, arrays, settings, spec)
        if settings and varies(settings):
            if record := current().record:
                return cast(Array, record(self, arrays, settings, spec))
            settings = pinned(settings)
        return np.asarray(self.numpy(*arrays, **settings), spec.dtype)

    def __repr__(self) -> str:
        return self.name


def primitive(numpy: Callable[..., Any]) -> Callable[[Callable[..., Spec]], Primitive]:
    """Make a primitive of the decorated shape rule and its NumPy implementation."""
    return lambda rule: Primitive(rule.__name__, rule, numpy)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"needs an axis from {-rank} to {rank - 1}, but got {axis}.")
    return int(axis) % rank


def normalize_axes(axes: int | Shape | None, rank: int) -> Shape:
    """Sorted axes counted from the front. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    listed = axes if isinstance(axes, tuple) else (axes,)
    result = sorted({normalize_axis(axis, rank) for axis in listed})
    if len(result) < len(listed):
        raise ShapeError(f"needs each axis once, but got {axes}.")
    return tuple(result)


def common_dtype(*arrays: Array) -> DType:
    dtype = arrays[0].dtype
    for array in arrays:
        if array.dtype != dtype:
            raise DTypeError(f"needs inputs of one dtype, but got {dtype} and {array.dtype}.")
    return dtype
