"""The elements of small integer values that are computed from sizes alone.

ONNX files work out shapes with tensors: Shape, then Gather, Mul and Concat, then Reshape. Running
the same primitives on NumPy arrays of Sizes gives that Reshape its shape as Sizes again, so no
value has to be read:

    [batch, 12] * 2   is   [2 * batch, 24]
    [batch, 12][1]    is   12, a plain constant
"""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from singa_lite import backend, dtypes
from singa_lite.backend import Elementwise, NumpyArray, Primitive, Size, Spec, spec_of
from singa_lite.backend.sizes import current
from singa_lite.ir.value import CONSTANT, Value, ancestors

Known = dict[Value, NumpyArray]
"""Each array has the value's own dtype, or dtype object if there are Sizes in it."""

_MOST_ELEMENTS = 64
_EXACT_IN_FLOAT32 = 2**24
_DTYPES = (dtypes.int64, dtypes.int32, dtypes.bool_)


def _one(element: object) -> NumpyArray:
    return np.fromiter([element], object).reshape(())  # `np.array` would pin a Size.


_WORK_ON_OBJECTS = (
    backend.absolute, backend.add, backend.broadcast_to, backend.concatenate, backend.embed,
    backend.equal, backend.floor_divide, backend.less, backend.less_equal, backend.multiply,
    backend.negative, backend.prod, backend.remainder, backend.reshape, backend.slice,
    backend.subtract, backend.sum, backend.transpose, backend.where,
)  # fmt: skip
_RULES: dict[Primitive, Callable[..., Any]] = {
    **{primitive: primitive.numpy for primitive in _WORK_ON_OBJECTS},
    backend.cast: lambda x, dtype: x != 0 if dtype == dtypes.bool_ else x,
    backend.maximum: np.frompyfunc(backend.larger, 2, 1),
    backend.minimum: np.frompyfunc(backend.smaller, 2, 1),
    backend.take: lambda x, indices, axis: np.take(x, indices.astype(np.int64), axis),
}


def unconditional_elements(
    primitive: Primitive,
    inputs: Sequence[Value],
    settings: dict[str, Any],
    spec: Spec,
    known: Known,
) -> NumpyArray | None:
    """Those of a call's result, if they follow from its inputs' whatever the sizes are."""
    if primitive is not backend.size_value and not (known and any(x in known for x in inputs)):
        return None
    guards = current().guards
    count = len(guards)
    elements = _elements(primitive, inputs, settings, spec, known)
    if len(guards) > count:
        del guards[count:]
        return None
    return elements


def elements_of(value: Value, known: Known) -> NumpyArray | None:
    """Those of a value. A comparison on the way is settled for the current sizes, with a guard."""
    if value.dtype in (dtypes.float32, dtypes.float64):
        return _whole_floats(value, known)
    found = ChainMap({}, known)
    for y in ancestors([value], stop=lambda x: x in known or not _is_small_integer(spec_of(x))):
        if (elements := _elements(y.primitive, y.inputs, y.settings, spec_of(y), found)) is None:
            return None
        found[y] = elements
    return found.get(value)


def _whole_floats(value: Value, known: Known) -> NumpyArray | None:
    """Sizes that were only cast to floats, as for a Range of floats."""
    if value.primitive not in (backend.cast, backend.reshape):
        return None
    elements = elements_of(value.inputs[0], known)
    if elements is None or elements.dtype != object:
        return None
    return elements if all(abs(n) <= _EXACT_IN_FLOAT32 for n in elements.flat) else None


def _is_small_integer(spec: Spec) -> bool:
    is_fixed = spec.dtype in _DTYPES and not backend.varies(spec.shape)
    return is_fixed and math.prod(spec.shape) <= _MOST_ELEMENTS


def _elements(
    primitive: Primitive,
    inputs: Sequence[Value],
    settings: dict[str, Any],
    spec: Spec,
    known: Mapping[Value, NumpyArray],
) -> NumpyArray | None:
    if not _is_small_integer(spec):
        return None
    if primitive is backend.size_value:
        return _typed(_one(settings["size"]), spec.dtype)
    if primitive is CONSTANT:
        return np.asarray(settings["array"])
    if backend.varies(settings) or not all(x in known or x.primitive is CONSTANT for x in inputs):
        return None
    operands = [known[x] if x in known else x.settings["array"] for x in inputs]
    if primitive is backend.check:
        return operands[0] if operands[1].all() else None
    has_sizes = any(x.dtype == object for x in operands)
    rule = primitive.numpy if isinstance(primitive, Elementwise) and not has_sizes else None
    if (rule := rule or _RULES.get(primitive)) is None:
        return None
    try:
        result = rule(*operands, **settings)
    except (ZeroDivisionError, IndexError):  # The plan deals with them as eager mode does.
        return None
    return _typed(result if isinstance(result, np.ndarray) else _one(result), spec.dtype)


def _typed(elements: NumpyArray, dtype: dtypes.DType) -> NumpyArray | None:
    """None if a number overflows `dtype`, as Python's integers would not."""
    low, high = dtypes.extremes(dtype)
    numbers = [n for n in elements.flat if not isinstance(n, Size)]
    if not all(low <= n <= high for n in numbers):
        return None
    return elements.astype(dtype) if len(numbers) == elements.size else elements
