"""The elementwise primitives in the kernel language, by name, with NumPy's treatment of NaN."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from singa_lite.cpu.language import approximations
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.approximations import c_function
from singa_lite.cpu.language.expressions import Expr, supports
from singa_lite.dtypes import DType, extremes, float16, float32, int32, int64, is_bfloat16, is_half


def maximum(a: Expr, b: Expr) -> Expr:
    return a.k.where((a > b) | a.differs(a), a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    return a.k.where((a < b) | a.differs(a), a, b)


def sign(x: Expr) -> Expr:
    return x.k.where(x.differs(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


def signbit(x: Expr) -> Expr:
    return x.bits_as(int32 if x.dtype == float32 else int64) < 0


def _shift(shift: Callable[[Expr, Expr], Expr], x: Expr, count: Expr) -> Expr:
    """LLVM leaves a shift by the whole width undefined; NumPy shifts everything out."""
    last = 8 * x.dtype.itemsize - 1
    emptied = shift(shift(x, x.k.value(last, x.dtype)), x.k.value(1, x.dtype))
    return x.k.where((count >= 0) & (count <= last), shift(x, count & last), emptied)


def _transcendental(name: str, *xs: Expr) -> Expr:
    if xs[0].dtype == float32 and name not in _LANE_BY_LANE:
        return getattr(approximations, name)(*xs)  # type: ignore[no-any-return]
    return c_function("pow" if name == "power" else name.replace("arc", "a"), *xs)


def _intrinsic(name: str, x: Expr) -> Expr:
    return x.k.intrinsic(name, x)


_LANE_BY_LANE = ["sinh", "cosh", "arcsinh", "arccosh", "arctanh", "log2", "log10"]
_TRANSCENDENTAL = {
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "erf", "arctan"], 4),
    **dict.fromkeys(["power", "sin", "cos", "tan", "arcsin", "arccos"], 12),
    **dict.fromkeys(_LANE_BY_LANE, 32),
}

ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "equal": Expr.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": partial(_shift, operator.lshift),
    "right_shift": partial(_shift, operator.rshift),
    "where": lambda condition, a, b: condition.k.where(condition, a, b),
    "absolute": abs,
    **{function.__name__: function for function in (maximum, minimum, sign, signbit)},
    **{name: partial(_transcendental, name) for name in _TRANSCENDENTAL},
    **{name: partial(_intrinsic, name) for name in ("sqrt", "floor", "ceil", "rint")},
}

COSTS = {**_TRANSCENDENTAL, "sqrt": 4}
"""Roughly how many of the other functions each of these is worth."""


class Reducer(NamedTuple):
    combine: Callable[[Expr, Expr], Expr]
    identity: Callable[[DType], float]
    """Gives the value that leaves any other unchanged."""


REDUCTIONS = {
    "sum": Reducer(operator.add, lambda dtype: 0),
    "prod": Reducer(operator.mul, lambda dtype: 1),
    "max": Reducer(maximum, lambda dtype: extremes(dtype)[0]),
    "min": Reducer(minimum, lambda dtype: extremes(dtype)[1]),
}


SELECTING = "maximum", "minimum", "where"
"""These give one of their operands, so on bfloat16 they need no rounding."""


def evaluated(name: str, dtype: DType, *xs: Expr) -> Expr:
    """An elementwise primitive whose result is of `dtype`."""
    if name == "cast":
        return xs[0].astype(dtype)
    if not is_bfloat16(dtype):
        return ELEMENTWISE[name](*xs)
    wide = [x.astype(float32) if x.dtype == dtype else x for x in xs]
    return ELEMENTWISE[name](*wide).upper_half(dtype)


def implements(name: str, *dtypes: DType) -> bool:
    if name in SELECTING and is_bfloat16(dtypes[-1]):
        return True
    if name == "cast" and float32 in dtypes and any(map(is_half, dtypes)):
        return float16 not in dtypes or "-f16c" not in targets.current().features
    known = name in ELEMENTWISE or name in REDUCTIONS or name == "cast"
    return known and all(map(supports, dtypes)) and (name != "power" or dtypes[0].kind == "f")


def sum_of_each(vectors: list[Expr]) -> Expr:
    """Lane i is the sum of the lanes of vector i. Each round adds neighbouring lanes."""
    lanes = len(vectors)
    even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [a.shuffled(even, b) + a.shuffled(odd, b) for a, b in pairs]
    return vectors[0]


def transposed(rows: list[Expr]) -> list[Expr]:
    """The columns of a square block.

    Shuffles within four lanes are the cheapest, so each 4x4 part is turned where it lies. Then the
    parts change places.
    """
    n, rows = len(rows), list(rows)
    part = min(n, 4)

    def exchange(distance: int, low: list[int], offset: int) -> None:
        for i in range(n):
            if not i & distance:
                a, b = rows[i], rows[i + distance]
                rows[i] = a.shuffled(low, b)
                rows[i + distance] = a.shuffled([lane + offset for lane in low], b)

    zipped = [start + i // 2 + n * (i % 2) for start in range(0, n, part) for i in range(part)]
    even_parts = [start + i for start in range(0, 2 * n, 2 * part) for i in range(part)]
    for bit in reversed(range(part.bit_length() - 1)):
        exchange(1 << bit, zipped, part // 2)
    for bit in range(2, n.bit_length() - 1):
        exchange(1 << bit, even_parts, part)
    return rows
