"""Half precision is a way to store: compute in float32 and round, as NumPy does."""

from singa_lite import backend
from singa_lite.backend import Array
from singa_lite.dtypes import float32, is_half
from singa_lite.ir.passes.rewrite import Rewrite
from singa_lite.ir.value import Value

_PRODUCTS = backend.matmul, backend.conv, backend.conv_transpose, backend.conv_weight_gradient


def computes_in_half(value: Value) -> bool:
    primitive = value.primitive
    computes = isinstance(primitive, backend.Elementwise | backend.Reduction)
    adds = primitive is backend.fold or (primitive is backend.scatter and value.settings["add"])
    computes = computes or adds or primitive in _PRODUCTS
    return computes and any(is_half(x.dtype) for x in (value, *value.inputs))


def rule(value: Value, rewrite: Rewrite) -> Array | None:
    if not computes_in_half(value):
        return None
    inputs = [
        backend.cast(x, dtype=float32) if is_half(x.dtype) else x for x in rewrite.inputs(value)
    ]
    if value.primitive is backend.cast and is_half(value.dtype):
        wide = backend.cast(inputs[0], dtype=float32)
    else:
        wide = value.primitive(*inputs, **value.settings)
    return backend.cast(wide, dtype=value.dtype)
