"""The functions of SINGA's `tensor` module. Unlike SINGA's, they carry gradients."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from singa_lite import autograd, tensor
from singa_lite.autograd import (
    Tensor,
    abs,
    ceil,
    einsum,
    exp,
    log,
    repeat,
    reshape,
    sigmoid,
    sign,
    sqrt,
    tanh,
    tensordot,
)
from singa_lite.core.tensor import Axes
from singa_lite.device import Device
from singa_lite.habits.singa.methods import OfTensor

__all__ = [
    "PlaceHolder", "abs", "add", "add_column", "add_row", "average", "axpy", "bernoulli", "ceil",
    "concatenate", "contiguous", "copy_data_to_from", "div", "einsum", "eltwise_mult", "eq", "exp",
    "gaussian", "ge", "gt", "le", "log", "lt", "mult", "pow", "product", "random", "repeat",
    "reshape", "sigmoid", "sign", "sizeof", "softmax", "sqrt", "square", "sub", "sum",
    "sum_columns", "sum_rows", "tanh", "tensordot", "to_host", "transpose", "uniform",
]  # fmt: skip

lt, le, gt, ge, eq = operator.lt, operator.le, operator.gt, operator.ge, operator.eq
concatenate, product = autograd.cat, math.prod
contiguous = to_host = Tensor.copy


def PlaceHolder(
    shape: Sequence[int], device: Device | None = None, dtype: DTypeLike = tensor.float32
) -> Tensor:
    return tensor.zeros(shape, dtype, device)


def random(shape: Sequence[int], device: Device | None = None) -> Tensor:
    return tensor.rand(shape)


def sizeof(dtype: DTypeLike) -> int:
    return np.dtype(dtype).itemsize


def _delivered(result: Tensor, destination: Tensor | None) -> Tensor:
    return result if destination is None else destination.set_value(result)


def _with_destination(function: Callable[[Tensor, ArrayLike], Tensor]) -> Callable[..., Tensor]:
    def binary(lhs: Tensor, rhs: ArrayLike, ret: Tensor | None = None) -> Tensor:
        return _delivered(function(lhs, rhs), ret)

    return binary


add, sub = _with_destination(operator.add), _with_destination(operator.sub)
eltwise_mult, div = _with_destination(operator.mul), _with_destination(operator.truediv)


def pow(t: Tensor, x: ArrayLike, out: Tensor | None = None) -> Tensor:
    return _delivered(t**x, out)


def square(t: Tensor) -> Tensor:
    return autograd.square(t)


def softmax(t: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _delivered(t.softmax(), out)


def transpose(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return autograd.transpose(t, axes)


def sum(t: Tensor, axis: Axes = None, *, out: Tensor | None = None) -> Tensor:
    return _delivered(t.sum(axis), out)


def average(t: Tensor, axis: int | None = None) -> Tensor | float:
    return float(t.mean()) if axis is None or t.ndim == 1 else t.mean(axis)


def sum_rows(M: Tensor) -> Tensor:
    return M.sum(0)


def sum_columns(M: Tensor) -> Tensor:
    return M.sum(1)


def mult(
    A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """alpha * A @ B + beta * C, which is written to C."""
    scaled = A @ B if alpha == 1 else alpha * (A @ B)
    return _delivered(scaled + beta * C if beta and C is not None else scaled, C)


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    return y.set_value(alpha * x + y)


def add_row(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    return M.set_value(alpha * v.reshape(1, -1) + beta * M)


def add_column(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    return M.set_value(alpha * v.reshape(-1, 1) + beta * M)


def bernoulli(p: float, t: Tensor) -> Tensor:
    return OfTensor.bernoulli(t, p)


def gaussian(mean: float, std: float, t: Tensor) -> Tensor:
    return t.gaussian(mean, std)


def uniform(low: float, high: float, t: Tensor) -> Tensor:
    return t.uniform(low, high)


def copy_data_to_from(
    dst: Tensor, src: Tensor, size: int, dst_offset: int = 0, src_offset: int = 0
) -> None:
    """Copy `size` elements, counting along the flattened tensors."""
    with autograd.no_grad():
        dst.ravel()[dst_offset : dst_offset + size] = src.ravel()[src_offset : src_offset + size]
