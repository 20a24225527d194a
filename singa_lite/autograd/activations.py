"""Activation functions."""

from dataclasses import dataclass
from typing import Any

from singa_lite import backend
from singa_lite.autograd.logic import where
from singa_lite.autograd.operator import Floating, Grads, Promoting
from singa_lite.autograd.tensor import Tensor
from singa_lite.backend import Array

__all__ = [
    "LogSoftmax", "ReLU", "Sigmoid", "SoftMax", "Softmax", "log_softmax", "relu", "sigmoid",
    "softmax",
]  # fmt: skip


class ReLU(Promoting):
    """y = max(x, 0)."""

    keeps = ("y",)

    def forward(self, x: Array) -> Array:
        return backend.maximum(x, 0)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (where(y > 0, dy, 0),)


class Sigmoid(Floating):
    """y = 1 / (1 + exp(-x))."""

    keeps = ("y",)

    def forward(self, x: Array) -> Array:
        return backend.divide(1, backend.add(1, backend.exp(backend.negative(x))))

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * y * (1 - y),)


def _shifted(x: Array, axis: int) -> tuple[Array, backend.Shape]:
    # float32 exp overflows past 88.7, and the shift cancels in the ratio.
    axes = backend.normalize_axes(axis, x.ndim)
    return x - backend.max(x, axes=axes), axes


@dataclass(frozen=True)
class Softmax(Floating):
    """y = exp(x) / sum(exp(x)) along `axis`."""

    axis: int = -1
    keeps = ("y",)

    def forward(self, x: Array) -> Array:
        shifted, axes = _shifted(x, self.axis)
        e = backend.exp(shifted)
        return e / backend.sum(e, axes=axes)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (y * (dy - (dy * y).sum(self.axis, keepdims=True)),)


@dataclass(frozen=True)
class LogSoftmax(Floating):
    """y = x - log(sum(exp(x))) along `axis`."""

    axis: int = -1
    keeps = ("y",)

    def forward(self, x: Array) -> Array:
        shifted, axes = _shifted(x, self.axis)
        return shifted - backend.log(backend.sum(backend.exp(shifted), axes=axes))

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy - y.exp() * dy.sum(self.axis, keepdims=True),)


relu, sigmoid = ReLU(), Sigmoid()
SoftMax = Softmax  # SINGA's spelling.


def softmax(x: Any, axis: int = 1) -> Tensor:
    """Softmax along `axis`, which as in SINGA is the one after the batch unless given."""
    return Softmax(axis)(x)


def log_softmax(x: Any, axis: int = 1) -> Tensor:
    return LogSoftmax(axis)(x)
