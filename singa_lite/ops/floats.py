"""Functions that must mind how floats are stored: signed zeros, infinities, NaN and overflow."""

import math

from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.core.composite import Composite
from singa_lite.core.operator import Floating, Grads
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.dtypes import is_complex
from singa_lite.ops import unary
from singa_lite.ops.arithmetic import maximum
from singa_lite.ops.logic import not_equal, where

__all__ = [
    "Atan2", "CopySign", "Hypot", "LogAddExp", "NextAfter", "SignBit", "atan2", "copysign", "hypot",
    "isfinite", "isinf", "isnan", "logaddexp", "nextafter", "signbit",
]  # fmt: skip


class SignBit(Floating):
    """Whether the sign is negative, as that of -0.0 is."""

    forward = backend.signbit


class NextAfter(Floating):
    """The float next to a, in the direction of b."""

    forward = backend.nextafter

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        return dy, None


class OnFloats(Composite):
    """A composite whose inputs are brought to one float dtype first."""

    prepare = Floating().prepare


class CopySign(OnFloats, cached=True):
    """The magnitude of a, with the sign of b."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return where(signbit(a) ^ signbit(b), -a, a)


class Atan2(OnFloats, cached=True):
    """The angle of the point (x, y), from -pi to pi."""

    def forward(self, y: Tensor, x: Tensor) -> Tensor:
        # Unlike abs, copysign has a slope at 0, so points on the axes get their gradient.
        rise, run = copysign(y, 1), copysign(x, 1)
        is_steep = rise > run
        short, long = where(is_steep, run, rise), where(is_steep, rise, run)
        both_infinite = isinf(short) & isinf(long)
        ratio = where(both_infinite, 1, short) / where(both_infinite | (long == 0), 1, long)
        angle = unary.atan(ratio)
        angle = where(is_steep, math.pi / 2 - angle, angle)
        return copysign(where(signbit(x), math.pi - angle, angle), y)


class Hypot(OnFloats, cached=True):
    """sqrt(a * a + b * b), without overflow. At the origin the gradient is 0."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        largest = maximum(abs(a.detach()), abs(b.detach()))
        scale = where(largest == 0, 1, largest)
        length = scale * root(unary.square(a / scale) + unary.square(b / scale))
        return where(isinf(a) | isinf(b), math.inf, length)


class LogAddExp(OnFloats, cached=True):
    """log(exp(a) + exp(b)), without overflow."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        high, low = where(a > b, a, b), where(a > b, b, a)
        gap = where((a == b) & isinf(a), 0, low - high)
        return high + unary.log1p(gap.exp())


signbit, nextafter, copysign = SignBit(), NextAfter(), CopySign()
atan2, hypot, logaddexp = Atan2(), Hypot(), LogAddExp()


def root(x: Tensor, degree: float = 2) -> Tensor:
    """x ** (1 / degree), with a gradient of 0 at 0, where the slope is infinite."""
    is_zero = x == 0
    nonzero = where(is_zero, 1, x)
    return where(is_zero, 0, nonzero.sqrt() if degree == 2 else nonzero ** (1 / degree))


def isnan(x: ArrayLike) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor(x)
    return not_equal(x, x)


def isinf(x: ArrayLike) -> Tensor:
    """Whether each element is infinite, with either sign."""
    x = as_tensor(x)
    if is_complex(x.dtype):
        return isinf(x.real) | isinf(x.imag)
    return (x == math.inf) | (x == -math.inf)


def isfinite(x: ArrayLike) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return ~(isinf(x) | isnan(x))
