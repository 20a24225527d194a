"""Making tensors. Python floats become float32, and Python complex numbers complex64."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from singa_lite import autograd as ag
from singa_lite import device as devices
from singa_lite import tensor
from singa_lite.backend import Size
from singa_lite.core.tensor import Tensor
from singa_lite.device import Device
from singa_lite.dtypes import DType, complex64, float32
from singa_lite.errors import ArgumentError

__all__ = [
    "arange", "asarray", "empty", "empty_like", "eye", "from_dlpack", "full", "full_like",
    "linspace", "meshgrid", "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip

ShapeLike = int | Sequence[int]


def asarray(
    obj: ArrayLike | Size,
    /,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    copy: bool | None = None,
) -> Tensor:
    devices.require(device)
    if isinstance(obj, Tensor) and (dtype is None or obj.dtype == dtype):
        return obj.copy() if copy else obj
    if copy is False:
        raise ArgumentError("Only a Tensor of the same dtype needs no copy. Leave out copy=False.")
    if isinstance(obj, Tensor) and dtype is not None:
        return obj.astype(dtype)
    if isinstance(obj, Size):  # It stays free in a compiled step, and in an exported file.
        return asarray(ag.as_tensor(obj), dtype=dtype)
    if not isinstance(obj, list | tuple):
        return Tensor(obj, dtype)
    if _holds_tensors(obj):  # Stacking keeps their gradients.
        return ag.stack([asarray(row, dtype=dtype) for row in obj])
    return Tensor(list(obj), dtype)


def _holds_tensors(rows: Sequence[object]) -> bool:
    return any(
        _holds_tensors(row) if isinstance(row, list | tuple) else isinstance(row, Tensor | Size)
        for row in rows
    )


def from_dlpack(x: Tensor, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    devices.require(device)
    if copy is False:
        raise BufferError("A tensor never shares its memory. Leave out copy=False.")
    return tensor.from_dlpack(x)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Tensor:
    return asarray(tensor.arange(start, stop, step, dtype), device=device)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Tensor:
    with np.errstate(all="ignore"):
        values = np.linspace(start + 0.0, stop + 0.0, num, endpoint)
    default = complex64 if np.iscomplexobj(values) else float32
    return Tensor(values, default if dtype is None else dtype, device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Tensor:
    ones = tensor.eye(n_rows, n_cols, float32 if dtype is None else dtype, k=k)
    return asarray(ones, device=device)


def full(
    shape: ShapeLike,
    fill_value: complex,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Tensor:
    return asarray(fill_value, dtype=dtype, device=device).broadcast_to(shape)


def zeros(shape: ShapeLike, *, dtype: DType | None = None, device: Device | None = None) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: ShapeLike, *, dtype: DType | None = None, device: Device | None = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device)


def full_like(
    x: Tensor, /, fill_value: complex, *, dtype: DType | None = None, device: Device | None = None
) -> Tensor:
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device)


def zeros_like(x: Tensor, /, *, dtype: DType | None = None, device: Device | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: DType | None = None, device: Device | None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


empty, empty_like, meshgrid = zeros, zeros_like, ag.meshgrid


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    return ag.tril(x, k)


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    return ag.triu(x, k)
