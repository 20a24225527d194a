"""Losses as layers, called with `(prediction, target)`."""

from typing import Any

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.layer.base import Layer

__all__ = ["MeanSquareError", "SoftMaxCrossEntropy"]


class Loss(Layer):
    """Takes the keyword options of its function in `autograd`."""

    def __init__(self, **options: Any) -> None:
        self.options = options


class SoftMaxCrossEntropy(Loss):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.softmax_cross_entropy(x, t, **self.options)


class MeanSquareError(Loss):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.mse_loss(x, t, **self.options)
