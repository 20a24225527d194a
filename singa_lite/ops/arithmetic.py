"""Arithmetic on two tensors, with NumPy's broadcasting."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from singa_lite import backend, dtypes
from singa_lite.backend import Array
from singa_lite.core.operator import Builtin, Floating, Grads, Promoting
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.ops.logic import where

__all__ = [
    "Add", "Cast", "Div", "FloorDiv", "Maximum", "Minimum", "Mod", "Mul", "Pow", "Sub", "add",
    "cast", "div", "floor_div", "maximum", "minimum", "mod", "mul", "pow", "sub",
]  # fmt: skip


class Arithmetic(Promoting):
    def result_dtype(self, dtype: dtypes.DType) -> dtypes.DType:
        return dtypes.int64 if dtype == dtypes.bool_ else dtype


class Add(Arithmetic):
    """a + b."""

    forward = backend.add

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        return dy, dy


class Sub(Arithmetic):
    """a - b."""

    forward = backend.subtract

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        return dy, -dy if b.requires_grad else None


class Mul(Arithmetic):
    """a * b."""

    keeps = ("a", "b")
    forward = backend.multiply

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        return dy * b if a.requires_grad else None, dy * a if b.requires_grad else None


class Div(Floating):
    """a / b, as floats."""

    keeps = ("y", "b")
    forward = backend.divide

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        da = dy / b
        return da, -da * y if b.requires_grad else None


class FloorDiv(Arithmetic):
    """a / b, rounded down."""

    forward = backend.floor_divide

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        return (zeros := where(False, dy, 0)), zeros


class Mod(Arithmetic):
    """The remainder with the divisor's sign, as in Python."""

    keeps = ("a", "b")
    forward = backend.remainder

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        return dy, -dy * (a // b) if b.requires_grad else None


class Pow(Arithmetic):
    """a to the power b."""

    keeps = ("y", "a", "b")
    forward = backend.power

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        # At a = 0 the formulas give 0 * inf where the derivative is 0.
        return (
            dy * b * a ** where(b == 0, 1, b - 1) if a.requires_grad else None,
            dy * y * where(a == 0, 1, a).log() if b.requires_grad else None,
        )


class Maximum(Promoting):
    """The larger of a and b. A tie shares the gradient evenly."""

    keeps = ("a", "b")
    forward = backend.maximum

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        share = where(a == b, dy / 2, dy)
        return where(a < b, 0, share), where(b < a, 0, share)


class Minimum(Maximum):
    """The smaller of a and b. A tie shares the gradient evenly."""

    forward = backend.minimum

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        return super().backward(dy, y, b, a)


@dataclass(frozen=True)
class Cast(Builtin):
    """x in the dtype `to`."""

    to: dtypes.DType

    def forward(self, x: Array) -> Array:
        return backend.cast(x, dtype=self.to)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy,)


add, sub, mul, div, floor_div, mod, pow = Add(), Sub(), Mul(), Div(), FloorDiv(), Mod(), Pow()
maximum, minimum = Maximum(), Minimum()


def cast(x: ArrayLike, to: DTypeLike) -> Tensor:
    """x in the dtype `to`."""
    return as_tensor(x).astype(np.dtype(to))
