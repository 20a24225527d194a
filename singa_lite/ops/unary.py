"""Functions of one tensor, applied to each element."""

import math
from collections.abc import Callable

from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.core.operator import Floating, Grads, Promoting
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.ops.logic import where

__all__ = [
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp",
    "Expm1", "Floor", "Log", "Log1p", "Log2", "Log10", "Negative", "Round", "Sign", "Sin", "Sinh",
    "Sqrt", "Tan", "Tanh", "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos",
    "cosh", "erf", "exp", "expm1", "floor", "log", "log1p", "log2", "log10", "negative",
    "reciprocal", "rounde", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc",
]  # fmt: skip


def _or_one_if_unused(divisor: Tensor, dy: Tensor) -> Tensor:
    """The divisor of a gradient, with 1 where it is 0, negative or NaN and `dy` is 0.

    In `where(x > 0, log(x), 0)`, the discarded elements get a gradient of 0. Dividing that by 0 or
    NaN would turn it into NaN.
    """
    return where((dy == 0) & ~(divisor > 0), 1, divisor)


class Negative(Promoting):
    """-x."""

    forward = backend.negative

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (-dy,)


class Abs(Promoting):
    """|x|."""

    keeps = ("x",)
    forward = backend.absolute

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * sign(x),)


class Sqrt(Floating):
    """The square root."""

    keeps = ("y",)
    forward = backend.sqrt

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / (2 * _or_one_if_unused(y, dy)),)


class Exp(Floating):
    """e to the power x."""

    keeps = ("y",)
    forward = backend.exp

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * y,)


class Log(Floating):
    """The natural logarithm."""

    keeps = ("x",)
    forward = backend.log

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / _or_one_if_unused(x, dy),)


class Expm1(Floating):
    """exp(x) - 1, accurate near 0."""

    keeps = ("x",)
    forward = backend.expm1

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * exp(x),)


class Log1p(Floating):
    """log(1 + x), accurate near 0."""

    keeps = ("x",)
    forward = backend.log1p

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / _or_one_if_unused(1 + x, dy),)


class Log2(Floating):
    """The logarithm to base 2."""

    keeps = ("x",)
    forward = backend.log2

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / (_or_one_if_unused(x, dy) * math.log(2)),)


class Log10(Floating):
    """The logarithm to base 10."""

    keeps = ("x",)
    forward = backend.log10

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / (_or_one_if_unused(x, dy) * math.log(10)),)


class Erf(Floating):
    """The error function."""

    keeps = ("x",)
    forward = backend.erf

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * (2 / math.sqrt(math.pi)) * exp(-x * x),)


class Sin(Floating):
    """The sine."""

    keeps = ("x",)
    forward = backend.sin

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * cos(x),)


class Cos(Floating):
    """The cosine."""

    keeps = ("x",)
    forward = backend.cos

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (-dy * sin(x),)


class Tan(Floating):
    """The tangent."""

    keeps = ("y",)
    forward = backend.tan

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * (1 + y * y),)


class Asin(Floating):
    """The inverse sine."""

    keeps = ("x",)
    forward = backend.asin

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / sqrt(1 - x * x),)


class Acos(Floating):
    """The inverse cosine."""

    keeps = ("x",)
    forward = backend.acos

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (-dy / sqrt(1 - x * x),)


class Atan(Floating):
    """The inverse tangent."""

    keeps = ("x",)
    forward = backend.atan

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / (1 + x * x),)


class Sinh(Floating):
    """The hyperbolic sine."""

    keeps = ("x",)
    forward = backend.sinh

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * cosh(x),)


class Cosh(Floating):
    """The hyperbolic cosine."""

    keeps = ("x",)
    forward = backend.cosh

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * sinh(x),)


class Tanh(Floating):
    """The hyperbolic tangent."""

    keeps = ("y",)
    forward = backend.tanh

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * (1 - y * y),)


class Asinh(Floating):
    """The inverse hyperbolic sine."""

    keeps = ("x",)
    forward = backend.asinh

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / sqrt(x * x + 1),)


class Acosh(Floating):
    """The inverse hyperbolic cosine."""

    keeps = ("x",)
    forward = backend.acosh

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / sqrt(x * x - 1),)


class Atanh(Floating):
    """The inverse hyperbolic tangent."""

    keeps = ("x",)
    forward = backend.atanh

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy / (1 - x * x),)


class Stepwise(Promoting):
    """Constant between its jumps, so the gradient is zero."""

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (where(False, dy, 0),)


class Sign(Stepwise):
    """-1, 0 or 1."""

    forward = backend.sign


class Floor(Stepwise, Floating):
    """x rounded down."""

    forward = backend.floor


class Ceil(Stepwise, Floating):
    """x rounded up."""

    forward = backend.ceil


class Round(Stepwise, Floating):
    """The nearest whole number. Halves go to the even neighbour."""

    forward = backend.rint


negative, abs, sqrt, exp, log, erf = Negative(), Abs(), Sqrt(), Exp(), Log(), Erf()
sin, cos, tan, asin, acos, atan = Sin(), Cos(), Tan(), Asin(), Acos(), Atan()
sinh, cosh, tanh, asinh, acosh, atanh = Sinh(), Cosh(), Tanh(), Asinh(), Acosh(), Atanh()
sign, floor, ceil, rounde = Sign(), Floor(), Ceil(), Round()
expm1, log1p, log2, log10 = Expm1(), Log1p(), Log2(), Log10()


def trunc(x: ArrayLike) -> Tensor:
    """x rounded towards zero."""
    return where(as_tensor(x) < 0, ceil(x), floor(x))


def keeping_integers(rounding: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A function that rounds as NumPy's do, without first turning integers into floats."""

    def rounded(x: Tensor) -> Tensor:
        return x.copy() if x.dtype.kind in "iub" else rounding(x)

    rounded.__doc__ = rounding.__doc__
    return rounded


def square(x: ArrayLike) -> Tensor:
    """x * x."""
    x = as_tensor(x)
    return x * x


def reciprocal(x: ArrayLike) -> Tensor:
    """1 / x."""
    return 1 / as_tensor(x)
