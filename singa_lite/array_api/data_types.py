"""The dtypes, what can be asked about them, and what the namespace says of itself."""

import builtins
from functools import reduce
from typing import NamedTuple

import numpy as np

from singa_lite import device as devices
from singa_lite.core.tensor import SCALARS, Tensor
from singa_lite.device import Device
from singa_lite.dtypes import (
    DType,
    bool_,
    complex64,
    complex128,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    is_float,
    promote,
    promote_scalar,
    uint8,
    uint16,
    uint32,
    uint64,
)  # fmt: skip

__all__ = [
    "__array_namespace_info__", "astype", "bool", "can_cast", "complex64", "complex128", "finfo",
    "float32", "float64", "iinfo", "int8", "int16", "int32", "int64", "isdtype", "result_type",
    "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

bool = bool_

Kind = DType | str | tuple[DType | str, ...]

_STANDARD = (
    bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64, complex64,
    complex128,
)  # fmt: skip


def _dtype_of(x: Tensor | DType) -> DType:
    return x.dtype if isinstance(x, Tensor) else np.dtype(x)


def astype(
    x: Tensor, dtype: DType, /, *, copy: builtins.bool = True, device: Device | None = None
) -> Tensor:
    devices.require(device)
    return x.copy() if copy and x.dtype == dtype else x.astype(dtype)


def result_type(*arrays_and_dtypes: Tensor | DType | complex) -> DType:
    scalars = [x for x in arrays_and_dtypes if isinstance(x, SCALARS)]
    others = [_dtype_of(x) for x in arrays_and_dtypes if not isinstance(x, SCALARS)]
    return reduce(promote_scalar, scalars, promote(*others))


def can_cast(from_: Tensor | DType, to: DType, /) -> builtins.bool:
    return np.can_cast(_dtype_of(from_), to)


def isdtype(dtype: DType, kind: Kind) -> builtins.bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str):  # NumPy does not know that bfloat16 is a float.
        return np.isdtype(float32 if is_float(np.dtype(dtype)) else dtype, kind)
    return np.dtype(dtype) == kind


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def finfo(type: Tensor | DType, /) -> FloatInfo:
    import ml_dtypes  # It knows bfloat16 too, and is slow to import.

    info = ml_dtypes.finfo(_dtype_of(type))  # type: ignore[no-untyped-call]
    eps, highest, lowest, smallest = map(float, (info.eps, info.max, info.min, info.tiny))
    return FloatInfo(info.bits, eps, highest, lowest, smallest, info.dtype)


def iinfo(type: Tensor | DType, /) -> "np.iinfo[np.integer]":
    return np.iinfo(_dtype_of(type))


class __array_namespace_info__:
    def capabilities(self) -> dict[str, int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return devices.CPU

    def devices(self) -> tuple[Device, ...]:
        return (devices.CPU,)

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        devices.require(device)
        floats = {"real floating": float32, "complex floating": complex64}
        return floats | {"integral": int64, "indexing": int64}

    def dtypes(self, *, device: Device | None = None, kind: Kind | None = None) -> dict[str, DType]:
        devices.require(device)
        return {dtype.name: dtype for dtype in _STANDARD if kind is None or isdtype(dtype, kind)}
