"""The elementwise primitives in the kernel language, by name, with NumPy's treatment of NaN."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from singa_lite.dtypes import DType, extremes, float16, float32, int32, is_half
from singa_lite.native import target as targets
from singa_lite.native.values import Operand, Value, supports


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c. Elsewhere the two are never merged: a recomputed value must keep its bits."""
    return a.k.intrinsic("fmuladd", a, b, c)


def maximum(a: Value, b: Value) -> Value:
    return a.k.where((a > b) | a.differs(a), a, b)


def minimum(a: Value, b: Value) -> Value:
    return a.k.where((a < b) | a.differs(a), a, b)


def absolute(x: Value) -> Value:
    return x.k.intrinsic("fabs", x) if x.dtype.kind == "f" else x.k.where(x < 0, -x, x)


def sign(x: Value) -> Value:
    return x.k.where(x.differs(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


def _shift(shift: Callable[[Value, Value], Value], x: Value, count: Value) -> Value:
    """LLVM leaves a shift by the whole width undefined; NumPy shifts everything out."""
    last = 8 * x.dtype.itemsize - 1
    emptied = shift(shift(x, x.k.value(last, x.dtype)), x.k.value(1, x.dtype))
    return x.k.where((count >= 0) & (count <= last), shift(x, count & last), emptied)


def c_function(name: str, *operands: Value) -> Value:
    """A function of the C library, lane by lane."""
    k, symbol = operands[0].k, name + "f" * (operands[0].dtype == float32)
    vectors = k.matched(*operands)
    lanes = [[x.lane(i) for x in vectors] for i in range(vectors[0].lanes)]
    return k.vector([Value(k, k.call(symbol, xs[0].type, *xs), xs[0].dtype) for xs in lanes])


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


def polynomial(x: Value, function: Any, low: float, high: float, degree: int) -> Value:
    """The polynomial that meets `function` at the Chebyshev points from `low` to `high`."""
    *rest, top = _fit(function, low, high, degree)
    y = x.k.value(top, x.dtype)
    for coefficient in reversed(rest):
        y = fma(y, x, coefficient)
    return y


_LN2_HIGH = 355 / 512  # Few bits, so that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def exp(x: Value) -> Value:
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


def log(x: Value) -> Value:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = m * 2^n and m is near 1."""
    k, subnormal = x.k, x < 2.0**-126
    bits = k.where(subnormal, x * 2.0**24, x).bits_as(int32)
    exponent = (bits - int(np.float32(0.5**0.5).view(int32))) >> 23
    m = (bits - (exponent << 23)).bits_as(float32)
    n = k.where(subnormal, exponent - 24, exponent).astype(float32)
    s = (m - 1) / (m + 1)
    series = polynomial(s * s, lambda u: 2 * math.atanh(u**0.5) / u**0.5, 0, 0.03, 3)
    y = fma(n, _LN2_HIGH, fma(s, series, n * _LN2_LOW))
    special = k.where(x.equals(0), -math.inf, k.where(x < 0, math.nan, x))
    return k.where((x > 0) & (x < math.inf), y, special)


def tanh(x: Value) -> Value:
    near = x * polynomial(x * x, lambda u: math.tanh(u**0.5) / u**0.5, 0, 0.4, 5)
    far = x.k.intrinsic("copysign", 1 - 2 / (exp(2 * absolute(x)) + 1), x)
    return x.k.where(absolute(x) < 0.625, near, far)


def erf(x: Value) -> Value:
    near = x * polynomial(x * x, lambda u: math.erf(u**0.5) / u**0.5, 0, 1, 6)
    t = x.k.where(absolute(x) > 4, 4, absolute(x)) - 1  # Past 4 it rounds to 1.
    tail = polynomial(t, lambda t: math.erfc(t + 1) ** (1 / 8), 0, 3, 8)
    for _ in range(3):  # The eighth root is gentle enough for a polynomial.
        tail = tail * tail
    return x.k.where(absolute(x) < 1, near, x.k.intrinsic("copysign", 1 - tail, x))


def _vectorized(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype == float32 else c_function(function.__name__, x)


def _intrinsic(name: str, x: Value) -> Value:
    return x.k.intrinsic(name, x)


_FROM_C = ["expm1", "log1p", "sin", "cos", "tan", "sinh", "cosh"]
_INVERSES = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]

ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "equal": Value.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": partial(_shift, operator.lshift),
    "right_shift": partial(_shift, operator.rshift),
    "where": lambda condition, a, b: condition.k.where(condition, a, b),
    "power": partial(c_function, "pow"),
    **{function.__name__: function for function in (maximum, minimum, absolute, sign)},
    **{function.__name__: _vectorized(function) for function in (exp, log, tanh, erf)},
    **{name: partial(_intrinsic, name) for name in ("sqrt", "floor", "ceil", "rint")},
    **{name: partial(c_function, name) for name in _FROM_C},
    **{f"arc{name}": partial(c_function, f"a{name}") for name in _INVERSES},
}

COSTS = {
    **dict.fromkeys(["exp", "log", "tanh", "erf", "sqrt"], 4),
    **dict.fromkeys(["power", *_FROM_C, *[f"arc{name}" for name in _INVERSES]], 32),
}
"""Roughly how many of the other functions each of these is worth."""

REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], Callable[[DType], Any]]] = {
    "sum": (operator.add, lambda dtype: 0),
    "prod": (operator.mul, lambda dtype: 1),
    "max": (maximum, lambda dtype: extremes(dtype)[0]),
    "min": (minimum, lambda dtype: extremes(dtype)[1]),
}
"""How each combines two values, and the value that leaves the other unchanged."""


def implements(name: str, *dtypes: DType) -> bool:
    if name == "cast" and float32 in dtypes and any(map(is_half, dtypes)):
        return float16 not in dtypes or "-f16c" not in targets.current().features
    known = name in ELEMENTWISE or name in REDUCTIONS or name == "cast"
    return known and all(map(supports, dtypes)) and (name != "power" or dtypes[0].kind == "f")


def across_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffled(range(half)), x.shuffled(range(half, x.lanes)))
    return x


def transposed(rows: list[Value]) -> list[Value]:
    """The columns of a square block. Each round interleaves the top half with the bottom half."""
    n, half = len(rows), len(rows) // 2
    zipped = [i // 2 + n * (i % 2) for i in range(2 * n)]
    for _ in range(n.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:])
        rows = [a.shuffled(part, b) for a, b in pairs for part in (zipped[:n], zipped[n:])]
    return rows
