"""Sizes that remember where they came from, so that an exported file can recompute them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from singa_lite.backend import Array
from singa_lite.core.operator import Builtin
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.dtypes import int64

__all__ = ["Arange", "ShapeOf", "Size"]

_NEUTRAL = {operator.add: 0, operator.mul: 1}


def _arithmetic(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(*operands: Any) -> Any:
        if not isinstance(operands[1], int):
            return NotImplemented
        if type(operands[1]) is int and operands[1] == _NEUTRAL.get(function):
            return operands[0]  # As `math.prod` and `sum` begin.
        a, b = reversed(operands) if swapped else operands
        return Size(function(int(a), int(b)), lambda: function(as_tensor(a), as_tensor(b)))

    return method


def _fractional(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    """A float cannot remember its source, so the result is a 0-d tensor."""

    def method(size: Size, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        tensor = as_tensor(size)
        return function(other, tensor) if swapped else function(tensor, other)

    return method


class Size(int):
    """The length of an axis that may vary. It exists only while exporting."""

    source: Callable[[], Tensor]
    given_by_len = False

    def __new__(cls, value: int, source: Callable[[], Tensor]) -> Size:
        size = super().__new__(cls, value)
        size.source = source
        return size

    @property
    def tensor(self) -> Tensor:
        """This size as a 0-d int64 tensor, computed by operators."""
        return self.source()

    def __neg__(self) -> Any:
        return 0 - self

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, swapped=True)
    __truediv__ = _fractional(operator.truediv)
    __rtruediv__ = _fractional(operator.truediv, swapped=True)

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        whole = isinstance(exponent, int) and exponent >= 0
        return (_arithmetic if whole else _fractional)(operator.pow)(self, exponent)


class ShapeOf(Builtin):
    """x's shape, as a 1-D int64 tensor."""

    def forward(self, x: Array) -> Array:
        return np.array(x.shape, int64)


@dataclass(frozen=True)
class Arange(Builtin):
    """The int64 values of `range(start, limit, delta)`."""

    start: int
    limit: int
    delta: int = 1

    def forward(self) -> Array:
        return np.arange(int(self.start), int(self.limit), int(self.delta), dtype=int64)
