"""Primitives that work on each element alone, with NumPy's broadcasting."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from singa_lite.backend.array import AbstractArray, Array, NumpyArray
from singa_lite.backend.counting import scalar
from singa_lite.backend.primitive import Primitive, Shape, Spec, common_dtype
from singa_lite.backend.sizes import Size, same
from singa_lite.dtypes import DType, bool_, is_float, is_integer
from singa_lite.errors import DTypeError, ShapeError

__all__ = [
    "Elementwise", "absolute", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh",
    "bitwise_and", "bitwise_or", "bitwise_xor", "broadcast_shapes", "cast", "ceil", "cos", "cosh",
    "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "invert", "left_shift",
    "less", "less_equal", "log", "log1p", "maximum", "minimum", "multiply", "negative", "power",
    "remainder", "right_shift", "rint", "sign", "sin", "sinh", "sqrt", "subtract", "tan", "tanh",
    "where",
]  # fmt: skip

_ACCEPTS: dict[str, Callable[[DType], bool]] = {
    "anything": lambda dtype: True,
    "floats": is_float,
    "integers": is_integer,
    "numbers": lambda dtype: is_float(dtype) or is_integer(dtype),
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


def _function(numpy: Callable[..., Any], accepts: str, result: DType | None = None) -> Elementwise:
    def rule(*arrays: Array) -> Spec:
        dtype = common_dtype(*arrays)
        if not _ACCEPTS[accepts](dtype):
            raise DTypeError(f"needs {accepts}, but got {dtype}.")
        shape = broadcast_shapes(*[x.shape for x in arrays])
        return Spec(shape, dtype if result is None else result)

    return Elementwise(numpy.__name__.lstrip("_"), rule, numpy)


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
divide = _function(np.divide, "floats")
floor_divide = _function(np.floor_divide, "numbers")
remainder = _function(np.remainder, "numbers")
power = _function(np.power, "numbers")
maximum = _function(np.maximum, "anything")
minimum = _function(np.minimum, "anything")
negative = _function(np.negative, "numbers")
absolute = _function(np.absolute, "numbers")
sign = _function(np.sign, "numbers")

equal = _function(np.equal, "anything", bool_)
less = _function(np.less, "anything", bool_)
less_equal = _function(np.less_equal, "anything", bool_)

bitwise_and = _function(np.bitwise_and, "integers or bools")
bitwise_or = _function(np.bitwise_or, "integers or bools")
bitwise_xor = _function(np.bitwise_xor, "integers or bools")
invert = _function(np.invert, "integers or bools")
left_shift = _function(np.left_shift, "integers")
right_shift = _function(np.right_shift, "integers")

floor = _function(np.floor, "floats")
ceil = _function(np.ceil, "floats")
rint = _function(np.rint, "floats")
sqrt = _function(np.sqrt, "floats")
exp = _function(np.exp, "floats")
expm1 = _function(np.expm1, "floats")
log = _function(np.log, "floats")
log1p = _function(np.log1p, "floats")
erf = _function(_erf, "floats")
sin = _function(np.sin, "floats")
cos = _function(np.cos, "floats")
tan = _function(np.tan, "floats")
asin = _function(np.arcsin, "floats")
acos = _function(np.arccos, "floats")
atan = _function(np.arctan, "floats")
sinh = _function(np.sinh, "floats")
cosh = _function(np.cosh, "floats")
tanh = _function(np.tanh, "floats")
asinh = _function(np.arcsinh, "floats")
acosh = _function(np.arccosh, "floats")
atanh = _function(np.arctanh, "floats")
