"""Comparisons, bitwise logic and selection."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.core.operator import Builtin, Grads, Inputs, Promoting, promoted
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.dtypes import bool_, int64
from singa_lite.errors import ArgumentError
from singa_lite.ops.checks import CheckBounds

__all__ = [
    "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Invert", "LeftShift", "Less", "LessOrEqual",
    "RightShift", "Where", "bitwise_and", "bitwise_or", "bitwise_xor", "equal", "greater",
    "greater_equal", "invert", "left_shift", "less", "less_equal", "logical_and", "logical_not",
    "logical_or", "logical_xor", "not_equal", "right_shift", "where",
]  # fmt: skip


class Equal(Promoting):
    """a == b, as bools."""

    forward = backend.equal


class Less(Promoting):
    """a < b, as bools."""

    forward = backend.less


class LessOrEqual(Promoting):
    """a <= b, as bools."""

    forward = backend.less_equal


class BitwiseAnd(Promoting):
    """a & b, on bools or integers."""

    forward = backend.bitwise_and


class BitwiseOr(Promoting):
    """a | b, on bools or integers."""

    forward = backend.bitwise_or


class BitwiseXor(Promoting):
    """a ^ b, on bools or integers."""

    forward = backend.bitwise_xor


class LeftShift(Promoting):
    """a << b, on integers."""

    forward = backend.left_shift


class RightShift(Promoting):
    """a >> b, on integers. It keeps the sign."""

    forward = backend.right_shift


class Invert(Builtin):
    """~x, on bools or integers."""

    forward = backend.invert


class Where(Builtin):
    """a where the condition holds, and b elsewhere."""

    keeps = ("condition",)
    forward = backend.where

    def prepare(self, inputs: Sequence[ArrayLike]) -> Inputs:
        return [as_tensor(inputs[0]), *promoted(inputs[1:])]

    def backward(self, dy: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Grads:
        return (
            None,
            self(condition, dy, 0) if a.requires_grad else None,
            self(condition, 0, dy) if b.requires_grad else None,
        )


equal, less, less_equal = Equal(), Less(), LessOrEqual()
bitwise_and, bitwise_or, bitwise_xor, invert = BitwiseAnd(), BitwiseOr(), BitwiseXor(), Invert()
left_shift, right_shift = LeftShift(), RightShift()


def not_equal(a: ArrayLike, b: ArrayLike) -> Tensor:
    """a != b, as bools."""
    return invert(equal(a, b))


def logical_and(a: ArrayLike, b: ArrayLike) -> Tensor:
    """True where both are non-zero."""
    return _truth(a) & _truth(b)


def logical_or(a: ArrayLike, b: ArrayLike) -> Tensor:
    """True where either is non-zero."""
    return _truth(a) | _truth(b)


def logical_xor(a: ArrayLike, b: ArrayLike) -> Tensor:
    """True where just one is non-zero."""
    return _truth(a) ^ _truth(b)


def logical_not(x: ArrayLike) -> Tensor:
    """True where x is zero."""
    return ~_truth(x)


def _truth(x: ArrayLike) -> Tensor:
    return as_tensor(x).astype(bool_)


def greater(a: ArrayLike, b: ArrayLike) -> Tensor:
    """a > b, as bools."""
    return less(b, a)


def greater_equal(a: ArrayLike, b: ArrayLike) -> Tensor:
    """a >= b, as bools."""
    return less_equal(b, a)


def where(*operands: ArrayLike, condition: ArrayLike | None = None) -> Tensor:
    """NumPy's `where(condition, a, b)`, or SINGA's `where(a, b, condition)`.

    The first operand is the condition if it is bool. Otherwise the last is, and holds 0s and 1s.
    """
    if condition is not None:
        return Where()(as_tensor(condition).astype(bool_), *operands)
    if _is_bool(operands[0]):
        return Where()(*operands)
    a, b, mask = operands
    if not _is_bool(mask):  # Anything but 0s and 1s suggests that the mask was meant to be first.
        subject = "where needs a bool condition first (try `mask != 0`), or else a last one"
        if not (mask := as_tensor(mask).detach()).ndim:
            raise ArgumentError(f"{subject} with an axis.")
        flags = Where()((mask == 0) | (mask == 1), mask, 2).astype(int64)
        mask = CheckBounds(0, 2, subject)(flags) == 1
    return Where()(mask, a, b)


def _is_bool(value: ArrayLike) -> bool:
    return bool((value if isinstance(value, Tensor) else np.asarray(value)).dtype == bool_)
