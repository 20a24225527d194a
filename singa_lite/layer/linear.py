"""Fully connected layers."""

from singa_lite import autograd, initializer, tensor
from singa_lite.autograd import Tensor
from singa_lite.errors import ShapeError
from singa_lite.layer.base import Layer, parameter_like

__all__ = ["Linear"]


class Linear(Layer):
    """y = x @ W + b, taking (..., in_features) to (..., out_features).

    Write `Linear(out_features)` or, as SINGA also allows, `Linear(in_features, out_features)`.
    Either way the first input settles `in_features`.
    """

    def __init__(self, out_features: int, *more: int, bias: bool = True) -> None:
        self.in_features: int | None = None
        if more and not isinstance(more[0], bool):
            self.in_features, out_features, more = out_features, more[0], more[1:]
        self.out_features, self.bias = out_features, bool(more[0]) if more else bias

    def initialize(self, x: Tensor) -> None:
        if not x.ndim:
            raise ShapeError("Linear needs (..., in_features), but got a 0-d tensor.")
        self.in_features = x.shape[-1]
        self.W = parameter_like(x, initializer.glorot_normal((x.shape[-1], self.out_features)))
        self.b = parameter_like(x, tensor.zeros(self.out_features)) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return autograd.gemm(x, self.W, self.b)
        return x @ self.W if self.b is None else x @ self.W + self.b
