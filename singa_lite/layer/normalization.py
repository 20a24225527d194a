"""Normalisation layers."""

from singa_lite import autograd, tensor
from singa_lite.autograd import Tensor
from singa_lite.errors import ShapeError
from singa_lite.layer.base import Layer, parameter_like

__all__ = ["BatchNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]


class BatchNorm(Layer):
    """Normalise each channel of (N, C, ...): by the batch in training, else by running statistics.

    `momentum` weights the history, so PyTorch's 0.1 is 0.9 here. The first input settles C.
    """

    def __init__(
        self, channels: float | None = None, momentum: float = 0.9, epsilon: float = 1e-5
    ) -> None:
        # SINGA's BatchNorm2d(0.99) gives the momentum alone.
        self.momentum = channels if isinstance(channels, float) else momentum
        self.epsilon = epsilon

    def initialize(self, x: Tensor) -> None:
        if x.ndim < 2:
            raise ShapeError(f"BatchNorm needs (batch, channels, ...), but got {x.shape}.")
        self.scale = parameter_like(x, tensor.ones(x.shape[1]))
        self.bias = parameter_like(x, tensor.zeros(x.shape[1]))
        self.running_mean = tensor.zeros_like(self.bias)
        self.running_var = tensor.ones_like(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        op = autograd.BatchNorm(self.epsilon, self.momentum, self.training, unbiased=True)
        return op.tracking(x, self.scale, self.bias, self.running_mean, self.running_var)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
