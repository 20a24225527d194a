"""Primitives that work on each element alone, with NumPy's broadcasting."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from singa_lite.backend.array import AbstractArray, Array, NumpyArray
from singa_lite.backend.counting import scalar
from singa_lite.backend.primitive import Primitive, Shape, Spec, common_dtype
from singa_lite.backend.sizes import Size, same
from singa_lite.dtypes import DType, bool_, is_float, is_inexact, is_integer, real_part
from singa_lite.errors import DTypeError, ShapeError

__all__ = [
    "Elementwise", "absolute", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh",
    "bitwise_and", "bitwise_or", "bitwise_xor", "broadcast_shapes", "cast", "ceil", "conjugate",
    "cos", "cosh", "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "imag",
    "invert", "left_shift", "less", "less_equal", "log", "log1p", "log2", "log10", "maximum",
    "minimum", "multiply", "negative", "nextafter", "power", "real", "remainder", "right_shift",
    "rint", "sign", "signbit", "sin", "sinh", "sqrt", "subtract", "tan", "tanh", "where",
]  # fmt: skip

_ACCEPTS: dict[str, Callable[[DType], bool]] = {
    "anything": lambda dtype: True,
    "floats": is_float,
    "integers": is_integer,
    "floats or complex numbers": is_inexact,
    "numbers": lambda dtype: is_inexact(dtype) or is_integer(dtype),
    "real numbers": lambda dtype: is_float(dtype) or is_integer(dtype),
    "integers or bools": lambda dtype: dtype.kind in "iub",
}


def broadcast_shapes(*shapes: Shape) -> Shape:
    distinct = set(shapes) - {()}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        joint = 1
        for n in sizes:
            if same(joint, 1) or same(joint, n):
                joint = n
            elif same(n, 1):
                continue
            elif n == joint:
                joint = joint if isinstance(n, Size) else n
            elif joint == 1:
                joint = n
            elif n != 1:
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"needs shapes that broadcast together, but got {listed}.")
        result.append(joint)
    return tuple(reversed(result))


class Elementwise(Primitive):
    """A Python number or a Size among the operands takes the dtype of the last array."""

    def __call__(self, *operands: Any, **settings: Any) -> Array:
        for operand in operands:
            if not isinstance(operand, _ARRAYS):
                dtype = [x.dtype for x in operands if hasattr(x, "dtype")][-1]
                arrays = (x if isinstance(x, _ARRAYS) else scalar(x, dtype) for x in operands)
                return super().__call__(*arrays, **settings)
        return super().__call__(*operands, **settings)


_ARRAYS = (np.ndarray, AbstractArray)


def _function(
    numpy: Callable[..., Any], accepts: str, result: Callable[[DType], DType] = lambda dtype: dtype
) -> Elementwise:
    def rule(*arrays: Array) -> Spec:
        dtype = common_dtype(*arrays)
        if not _ACCEPTS[accepts](dtype):
            raise DTypeError(f"needs {accepts}, but got {dtype}.")
        shape = broadcast_shapes(*[x.shape for x in arrays])
        return Spec(shape, result(dtype))

    return Elementwise(numpy.__name__.lstrip("_"), rule, numpy)


def _analytic(numpy: Callable[..., Any]) -> Elementwise:
    return _function(numpy, "floats or complex numbers")


def _predicate(numpy: Callable[..., Any], accepts: str = "anything") -> Elementwise:
    return _function(numpy, accepts, lambda dtype: bool_)


def _erf(x: NumpyArray) -> Any:
    from scipy import special  # Takes longer to import than all of singa_lite.

    return special.erf(x)


def _where_rule(condition: Array, a: Array, b: Array) -> Spec:
    if condition.dtype != bool_:
        raise DTypeError(f"needs a bool condition, but got {condition.dtype}.")
    return Spec(broadcast_shapes(condition.shape, a.shape, b.shape), common_dtype(a, b))


where = Elementwise("where", _where_rule, np.where)
cast = Elementwise("cast", lambda x, dtype: Spec(x.shape, dtype), lambda x, dtype: x.astype(dtype))

add = _function(np.add, "numbers")
subtract = _function(np.subtract, "numbers")
multiply = _function(np.multiply, "numbers")
divide = _analytic(np.divide)
floor_divide = _function(np.floor_divide, "real numbers")
remainder = _function(np.remainder, "real numbers")
power = _function(np.power, "numbers")
maximum = _function(np.maximum, "anything")
minimum = _function(np.minimum, "anything")
negative = _function(np.negative, "numbers")
absolute = _function(np.absolute, "numbers", real_part)
sign = _function(np.sign, "numbers")
signbit = _predicate(np.signbit, "floats")
nextafter = _function(np.nextafter, "floats")

real = _function(np.real, "numbers", real_part)
imag = _function(np.imag, "numbers", real_part)
conjugate = _function(np.conjugate, "numbers")

equal = _predicate(np.equal)
less = _predicate(np.less)
less_equal = _predicate(np.less_equal)

bitwise_and = _function(np.bitwise_and, "integers or bools")
bitwise_or = _function(np.bitwise_or, "integers or bools")
bitwise_xor = _function(np.bitwise_xor, "integers or bools")
invert = _function(np.invert, "integers or bools")
left_shift = _function(np.left_shift, "integers")
right_shift = _function(np.right_shift, "integers")

floor = _function(np.floor, "floats")
ceil = _function(np.ceil, "floats")
rint = _analytic(np.rint)
sqrt = _analytic(np.sqrt)
exp = _analytic(np.exp)
expm1 = _analytic(np.expm1)
log = _analytic(np.log)
log1p = _analytic(np.log1p)
log2 = _analytic(np.log2)
log10 = _analytic(np.log10)
erf = _function(_erf, "floats")
sin = _analytic(np.sin)
cos = _analytic(np.cos)
tan = _analytic(np.tan)
asin = _analytic(np.arcsin)
acos = _analytic(np.arccos)
atan = _analytic(np.arctan)
sinh = _analytic(np.sinh)
cosh = _analytic(np.cosh)
tanh = _analytic(np.tanh)
asinh = _analytic(np.arcsinh)
acosh = _analytic(np.arccosh)
atanh = _analytic(np.arctanh)
