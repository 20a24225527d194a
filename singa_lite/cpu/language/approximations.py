"""Vector forms of the float32 transcendental functions, each within a few last places."""

import math
import operator
from collections.abc import Callable
from functools import cache

import numpy as np

from singa_lite.cpu.language.expressions import Expr, across_lanes, fma
from singa_lite.dtypes import float32, float64, int32, int64


def c_function(name: str, *operands: Expr) -> Expr:
    """A function of the C library, lane by lane."""
    k, symbol = operands[0].k, name + "f" * (operands[0].dtype == float32)
    vectors = k.matched(*operands)
    lanes = [[x.lane(i) for x in vectors] for i in range(vectors[0].lanes)]
    return k.vector([Expr(k, k.call(symbol, xs[0].type, *xs), xs[0].dtype) for xs in lanes])


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


def polynomial(
    x: Expr, function: Callable[[float], float], low: float, high: float, degree: int
) -> Expr:
    """The polynomial that meets `function` at the Chebyshev points from `low` to `high`."""
    *rest, top = _fit(function, low, high, degree)
    y = x.k.value(top, x.dtype)
    for coefficient in reversed(rest):
        y = fma(y, x, coefficient)
    return y


_LN2_HIGH = 355 / 512  # Few bits, so that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def exp(x: Expr) -> Expr:
    """2^n * exp(r), where x = n ln 2 + r."""
    k = x.k
    x = k.where(x < -104, -104, k.where(x > 89, 89, x))  # Beyond these: 0 and infinity.
    n = k.intrinsic("rint", x * (1 / math.log(2)))
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    y = fma(polynomial(r, lambda r: math.expm1(r) / r, -0.35, 0.35, 5), r, 1)
    whole = n.astype(int32)
    for part in whole >> 1, whole - (whole >> 1):  # 2^n itself may not be a normal number.
        y = y * ((part + 127) << 23).bits_as(float32)
    return y


def expm1(x: Expr) -> Expr:
    near = x * polynomial(x, lambda r: math.expm1(r) / r, -0.7, 0.7, 7)
    return x.k.where(abs(x) < 0.7, near, exp(x) - 1)


def _mantissa_and_exponent(x: Expr) -> tuple[Expr, Expr]:
    """m and n, where x = m * 2^n and m is near 1."""
    k, subnormal = x.k, x < 2.0**-126
    bits = k.where(subnormal, x * 2.0**24, x).bits_as(int32)
    exponent = (bits - int(np.float32(0.5**0.5).view(int32))) >> 23
    m = (bits - (exponent << 23)).bits_as(float32)
    return m, k.where(subnormal, exponent - 24, exponent).astype(float32)


def _log_near_one(m: Expr, degree: int) -> tuple[Expr, Expr]:
    """Two factors of 2 atanh((m - 1) / (m + 1))."""
    s = (m - 1) / (m + 1)
    return s, polynomial(s * s, lambda u: 2 * math.atanh(u**0.5) / u**0.5, 0, 0.03, degree)


def _unless_special(x: Expr, logarithm: Expr) -> Expr:
    special = x.k.where(x.equals(0), -math.inf, x.k.where(x < 0, math.nan, x))
    return x.k.where((x > 0) & (x < math.inf), logarithm, special.astype(logarithm.dtype))


def log(x: Expr) -> Expr:
    m, n = _mantissa_and_exponent(x)
    return _unless_special(x, fma(n, _LN2_HIGH, fma(*_log_near_one(m, 3), n * _LN2_LOW)))


def log1p(x: Expr) -> Expr:
    """log(1 + x), corrected for what that sum rounds away."""
    rounded = 1 + x
    lost = x.k.where((rounded > 0) & (x < math.inf), (x - (rounded - 1)) / rounded, 0)
    return x.k.where(rounded.equals(1), x, log(rounded) + lost)


def power(x: Expr, y: Expr) -> Expr:
    """2^(y log2 |x|), in double precision: an error in the logarithm grows with the result."""
    k, (x, y) = x.k, x.k.matched(x, y)
    m, n = (part.astype(float64) for part in _mantissa_and_exponent(abs(x)))
    s, series = _log_near_one(m, 5)
    t = y.astype(float64) * _unless_special(abs(x), fma(s * series, 1 / math.log(2), n))
    t = k.where(t < -200, -200, k.where(t > 200, 200, t))  # Beyond these: 0 and infinity.
    whole = k.intrinsic("rint", t)
    scale = ((whole.astype(int64) + 1023) << 52).bits_as(float64)
    size = (polynomial(t - whole, math.exp2, -0.5, 0.5, 8) * scale).astype(float32)
    is_whole, is_even = (k.intrinsic("rint", z).equals(z) for z in (y, y * 0.5))
    signed = k.where(is_whole & ~is_even, k.intrinsic("copysign", size, x), size)
    signed = k.where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)
    is_one = x.equals(1) | y.equals(0) | (x.equals(-1) & abs(y).equals(math.inf))
    return k.where(is_one, 1, signed)


_PI_HIGH = round(math.pi * 2**26) / 2**26
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # The sine is what a double leaves out of pi.
_LARGEST_ANGLE = 2.0**24


def _wave(name: str, x: Expr, phase: float) -> Expr:
    """sin(x + phase * pi) = (-1)^n sin(r), where x = (n - phase) * pi + r."""
    k, wide = x.k, x.astype(float64)
    n = k.intrinsic("rint", fma(wide, 1 / math.pi, phase))
    r = fma(n - phase, -_PI_LOW, fma(n - phase, -_PI_HIGH, wide)).astype(float32)
    y = r * polynomial(r * r, lambda u: math.sin(u**0.5) / u**0.5, 0, 2.5, 5)
    y = k.where((n.astype(int32) & 1).equals(0), y, -y)
    result, is_huge = k.variable(k.where(y > 1, 1, k.where(y < -1, -1, y))), abs(x) > _LARGEST_ANGLE
    with k.when(across_lanes(operator.or_, is_huge)):
        result.value = k.where(is_huge, c_function(name, x), result.value)
    return result.value


def sin(x: Expr) -> Expr:
    return x.k.where(x.equals(0), x, _wave("sin", x, 0))


def cos(x: Expr) -> Expr:
    return _wave("cos", x, 0.5)


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def arctan(x: Expr) -> Expr:
    k, is_steep = x.k, abs(x) > 1
    t = k.where(is_steep, 1 / abs(x), abs(x))
    angle = t * polynomial(t * t, lambda u: math.atan(u**0.5) / u**0.5, 0, 1, 9)
    return k.intrinsic("copysign", k.where(is_steep, math.pi / 2 - angle, angle), x)


def arcsin(x: Expr) -> Expr:
    return arctan(x / x.k.intrinsic("sqrt", (1 - x) * (1 + x)))


def arccos(x: Expr) -> Expr:
    return 2 * arctan(x.k.intrinsic("sqrt", (1 - x) / (1 + x)))


def tanh(x: Expr) -> Expr:
    near = x * polynomial(x * x, lambda u: math.tanh(u**0.5) / u**0.5, 0, 0.4, 5)
    far = x.k.intrinsic("copysign", 1 - 2 / (exp(2 * abs(x)) + 1), x)
    return x.k.where(abs(x) < 0.625, near, far)


def erf(x: Expr) -> Expr:
    near = x * polynomial(x * x, lambda u: math.erf(u**0.5) / u**0.5, 0, 1, 6)
    t = x.k.where(abs(x) > 4, 4, abs(x)) - 1  # Past 4 it rounds to 1.
    tail = polynomial(t, lambda t: math.erfc(t + 1) ** (1 / 8), 0, 3, 8)
    for _ in range(3):  # The eighth root is gentle enough for a polynomial.
        tail = tail * tail
    return x.k.where(abs(x) < 1, near, x.k.intrinsic("copysign", 1 - tail, x))
