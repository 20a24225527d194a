"""Activations and dropout."""

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.layer.base import Layer

__all__ = ["Dropout", "ReLU", "Sigmoid", "SoftMax", "Softmax", "Tanh"]


class ReLU(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.relu(x)


class Sigmoid(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.sigmoid(x)


class Tanh(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.tanh(x)


class Softmax(Layer):
    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.softmax(x, self.axis)


SoftMax = Softmax  # SINGA's spelling.


class Dropout(Layer):
    """In training, zero each element with probability `ratio` and scale up the rest."""

    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = ratio

    def forward(self, x: Tensor) -> Tensor:
        return autograd.dropout(x, self.ratio)
