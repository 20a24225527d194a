"""Functions of each element."""

from collections.abc import Callable

from singa_lite import autograd as ag
from singa_lite.core.tensor import Tensor
from singa_lite.ops.unary import keeping_integers

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "conj", "copysign", "cos", "cosh", "divide", "equal", "exp", "expm1", "floor",
    "floor_divide", "greater", "greater_equal", "hypot", "imag", "isfinite", "isinf", "isnan",
    "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round", "sign",
    "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc",
]  # fmt: skip

Operand = Tensor | complex


def _unary(function: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    def named(x: Tensor, /) -> Tensor:
        return function(x)

    named.__doc__ = function.__doc__
    return named


def _binary(function: Callable[..., Tensor]) -> Callable[[Operand, Operand], Tensor]:
    def named(x1: Operand, x2: Operand, /) -> Tensor:
        return function(x1, x2)

    named.__doc__ = function.__doc__
    return named


def clip(
    x: Tensor, /, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    return ag.clip(x.copy(), min, max).astype(x.dtype)


abs = _unary(ag.abs)
acos = _unary(ag.acos)
acosh = _unary(ag.acosh)
asin = _unary(ag.asin)
asinh = _unary(ag.asinh)
atan = _unary(ag.atan)
atanh = _unary(ag.atanh)
bitwise_invert = _unary(ag.invert)
conj = _unary(ag.conj)
cos = _unary(ag.cos)
cosh = _unary(ag.cosh)
exp = _unary(ag.exp)
expm1 = _unary(ag.expm1)
imag = _unary(ag.imag)
isfinite = _unary(ag.isfinite)
isinf = _unary(ag.isinf)
isnan = _unary(ag.isnan)
log = _unary(ag.log)
log1p = _unary(ag.log1p)
log2 = _unary(ag.log2)
log10 = _unary(ag.log10)
logical_not = _unary(ag.logical_not)
negative = _unary(ag.negative)
positive = _unary(ag.identity)
real = _unary(ag.real)
reciprocal = _unary(ag.reciprocal)
sign = _unary(ag.sign)
signbit = _unary(ag.signbit)
sin = _unary(ag.sin)
sinh = _unary(ag.sinh)
sqrt = _unary(ag.sqrt)
square = _unary(ag.square)
tan = _unary(ag.tan)
tanh = _unary(ag.tanh)

ceil = _unary(keeping_integers(ag.ceil))
floor = _unary(keeping_integers(ag.floor))
round = _unary(keeping_integers(ag.rounde))
trunc = _unary(keeping_integers(ag.trunc))

add = _binary(ag.add)
atan2 = _binary(ag.atan2)
bitwise_and = _binary(ag.bitwise_and)
bitwise_left_shift = _binary(ag.left_shift)
bitwise_or = _binary(ag.bitwise_or)
bitwise_right_shift = _binary(ag.right_shift)
bitwise_xor = _binary(ag.bitwise_xor)
copysign = _binary(ag.copysign)
divide = _binary(ag.div)
equal = _binary(ag.equal)
floor_divide = _binary(ag.floor_div)
greater = _binary(ag.greater)
greater_equal = _binary(ag.greater_equal)
hypot = _binary(ag.hypot)
less = _binary(ag.less)
less_equal = _binary(ag.less_equal)
logaddexp = _binary(ag.logaddexp)
logical_and = _binary(ag.logical_and)
logical_or = _binary(ag.logical_or)
logical_xor = _binary(ag.logical_xor)
maximum = _binary(ag.maximum)
minimum = _binary(ag.minimum)
multiply = _binary(ag.mul)
nextafter = _binary(ag.nextafter)
not_equal = _binary(ag.not_equal)
pow = _binary(ag.pow)
remainder = _binary(ag.mod)
subtract = _binary(ag.sub)
