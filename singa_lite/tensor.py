"""Making tensors, and the dtypes."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from singa_lite import dtypes
from singa_lite.autograd import Arange, Parameter, RandomUniform, Tensor, as_tensor
from singa_lite.backend import NumpyArray
from singa_lite.core.tensor import sizes_of
from singa_lite.device import Device
from singa_lite.dtypes import (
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
from singa_lite.ops.draws import rand_like, randint, randint_like, randn_like, randperm
from singa_lite.ops.random import standard_normal

__all__ = [
    "Parameter", "Tensor", "arange", "bool_", "eye", "float16", "float32", "float64", "from_dlpack",
    "from_numpy", "full", "int8", "int16", "int32", "int64", "ones", "ones_like", "rand",
    "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm", "to_numpy", "uint8",
    "zeros", "zeros_like",
]  # fmt: skip

ShapeLike = int | Sequence[int]


class _SupportsDLPack(Protocol):
    def __dlpack__(self, /, *, stream: None = None) -> Any: ...


def __getattr__(name: str) -> dtypes.DType:
    if name == "bfloat16":  # It is loaded when first asked for.
        return dtypes.bfloat16
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def full(
    shape: ShapeLike,
    value: ArrayLike,
    dtype: DTypeLike = float32,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape` with `value` everywhere."""
    if isinstance(dtype, Device):  # SINGA's zeros(shape, device).
        dtype, device = float32, dtype
    tensor = as_tensor(value, like=Tensor(0, dtype).dtype).astype(dtype).broadcast_to(shape)
    tensor.to_device(device or tensor.device).requires_grad = requires_grad or tensor.requires_grad
    return tensor


def zeros(
    shape: ShapeLike,
    dtype: DTypeLike = float32,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype, device, requires_grad)


def ones(
    shape: ShapeLike,
    dtype: DTypeLike = float32,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype, device, requires_grad)


def zeros_like(x: Tensor) -> Tensor:
    """Zeros with the shape and dtype of x."""
    return zeros(x.shape, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    """Ones with the shape and dtype of x."""
    return ones(x.shape, x.dtype)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """From `start` in steps to below `stop`: int64 for integers, and otherwise float32."""
    bounds: Any = (0, start, step) if stop is None else (start, stop, step)
    if any(isinstance(bound, float | np.floating) for bound in bounds):
        return Tensor(np.arange(*bounds), float32 if dtype is None else dtype)
    return Arange(*sizes_of(bounds))().astype(int64 if dtype is None else dtype)


def eye(rows: int, columns: int | None = None, dtype: DTypeLike = float32, k: int = 0) -> Tensor:
    """A matrix (rows, columns) with ones on the k-th diagonal above the main one."""
    diagonal = arange(k, rows + k).unsqueeze(1) == arange(rows if columns is None else columns)
    return diagonal.astype(dtype)


def rand(*shape: ShapeLike) -> Tensor:
    """float32 draws from [0, 1), fresh on every call of a compiled step too."""
    return RandomUniform(sizes_of(shape))()


def randn(*shape: ShapeLike) -> Tensor:
    """float32 draws from the standard normal, fresh on every call of a compiled step too."""
    return standard_normal(sizes_of(shape))


def from_dlpack(source: _SupportsDLPack) -> Tensor:
    """A copy of another library's CPU tensor."""
    return Tensor(np.from_dlpack(source))


def from_numpy(array: NumpyArray, dev: Device | None = None) -> Tensor:
    """A copy of `array`, in its dtype."""
    return Tensor(array, device=dev)


def to_numpy(tensor: Tensor | NumpyArray) -> NumpyArray:
    """A copy of the values."""
    return as_tensor(tensor).numpy()
