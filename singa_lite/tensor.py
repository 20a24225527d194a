"""Making tensors, and the dtypes."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from singa_lite.autograd import Arange, Parameter, Tensor, as_tensor
from singa_lite.backend import NumpyArray
from singa_lite.device import Device
from singa_lite.dtypes import (
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)

__all__ = [
    "Parameter", "Tensor", "arange", "bfloat16", "bool_", "float16", "float32", "float64",
    "from_numpy", "full", "int8", "int16", "int32", "int64", "ones", "ones_like", "to_numpy",
    "uint8", "zeros", "zeros_like",
]  # fmt: skip

ShapeLike = int | Sequence[int]


def full(
    shape: ShapeLike,
    value: Any,
    dtype: DTypeLike = float32,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    tensor = as_tensor(value, like=Tensor(0, dtype).dtype).astype(dtype).broadcast_to(shape)
    tensor.to_device(device or tensor.device).requires_grad = requires_grad or tensor.requires_grad
    return tensor


def zeros(shape: ShapeLike, dtype: DTypeLike = float32, **options: Any) -> Tensor:
    return full(shape, 0, dtype, **options)


def ones(shape: ShapeLike, dtype: DTypeLike = float32, **options: Any) -> Tensor:
    return full(shape, 1, dtype, **options)


def zeros_like(x: Tensor) -> Tensor:
    return zeros(x.shape, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    return ones(x.shape, x.dtype)


def arange(start: int, stop: int | None = None, step: int = 1, dtype: DTypeLike = int64) -> Tensor:
    """The integers of `range(start, stop, step)`."""
    bounds = (0, start) if stop is None else (start, stop)
    return Arange(*bounds, step)().astype(dtype)


def from_numpy(array: NumpyArray, dev: Device | None = None) -> Tensor:
    return Tensor(array, device=dev)


def to_numpy(tensor: Tensor) -> NumpyArray:
    return tensor.numpy()
