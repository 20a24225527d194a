"""Softmax and its logarithm."""

import math
from dataclasses import dataclass

from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.backend import Array
from singa_lite.core.operator import Floating, Grads
from singa_lite.core.tensor import Tensor
from singa_lite.dtypes import is_half
from singa_lite.ops.reductions import narrowed_array, widened_array

__all__ = ["LogSoftmax", "Softmax", "log_softmax", "softmax"]

_LARGEST_HALF = 65504


def _shifted(x: Array, axis: int) -> tuple[Array, backend.Shape]:
    # float32 exp overflows past 88.7, and the shift cancels in the ratio.
    axes = backend.normalize_axes(axis, x.ndim)
    # Each term of the total can be 1.
    if is_half(x.dtype) and math.prod(x.shape[a] for a in axes) > _LARGEST_HALF:
        x = widened_array(x)
    return x - backend.max(x, axes=axes), axes


@dataclass(frozen=True)
class Softmax(Floating):
    """y = exp(x) / sum(exp(x)) along `axis`."""

    axis: int = -1
    keeps = ("y",)

    def forward(self, x: Array) -> Array:
        shifted, axes = _shifted(x, self.axis)
        e = backend.exp(shifted)
        return narrowed_array(e / backend.sum(e, axes=axes), x.dtype)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (y * (dy - (dy * y).sum(self.axis, keepdims=True)),)


@dataclass(frozen=True)
class LogSoftmax(Floating):
    """y = x - log(sum(exp(x))) along `axis`."""

    axis: int = -1
    keeps = ("y",)

    def forward(self, x: Array) -> Array:
        shifted, axes = _shifted(x, self.axis)
        # Keeping the largest term, 1, out of the sum keeps log-probabilities near 0 accurate.
        largest = backend.equal(shifted, 0)
        ties = backend.sum(backend.cast(largest, dtype=shifted.dtype), axes=axes)
        rest = backend.sum(backend.where(largest, 0, backend.exp(shifted)), axes=axes)
        return narrowed_array(shifted - backend.log1p(backend.subtract(ties, 1) + rest), x.dtype)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy - y.exp() * dy.sum(self.axis, keepdims=True),)


def softmax(x: ArrayLike, axis: int = 1) -> Tensor:
    """Softmax along `axis`, which as in SINGA is the one after the batch unless given."""
    return Softmax(axis)(x)


def log_softmax(x: ArrayLike, axis: int = 1) -> Tensor:
    """log(softmax(x, axis)), without its underflow."""
    return LogSoftmax(axis)(x)
