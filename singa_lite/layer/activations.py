"""Activations and dropout. Each takes any shape and keeps it."""

from collections.abc import Callable
from typing import ClassVar

from singa_lite import autograd, tensor
from singa_lite.autograd import Parameter, Tensor
from singa_lite.layer.base import Layer

__all__ = [
    "CELU", "ELU", "GELU", "SELU", "Dropout", "Dropout2d", "HardSigmoid", "HardSwish", "LeakyReLU",
    "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "SoftMax", "Softmax",
    "Softplus", "Softsign", "Tanh",
]  # fmt: skip


class Activation(Layer):
    """Takes the settings of its function in `autograd`."""

    function: ClassVar[Callable[..., Tensor]]

    def __init__(self, *settings: float | str, **named: float | str) -> None:
        self.settings, self.named = settings, named

    def forward(self, x: Tensor) -> Tensor:
        return type(self).function(x, *self.settings, **self.named)


class ReLU(Activation):
    """max(x, 0)."""

    function = autograd.relu


class ReLU6(Activation):
    """min(max(x, 0), 6)."""

    function = autograd.relu6


class LeakyReLU(Activation):
    """x where it is positive, and `a` * x elsewhere. `a` defaults to 0.01."""

    function = autograd.leakyrelu


class ELU(Activation):
    """x where it is positive, and `alpha` * (exp(x) - 1) elsewhere."""

    function = autograd.elu


class CELU(Activation):
    """x where it is positive, and `alpha` * (exp(x / `alpha`) - 1) elsewhere."""

    function = autograd.celu


class SELU(Activation):
    """The scaled ELU that keeps activations normalised."""

    function = autograd.selu


class GELU(Activation):
    """x * P(a standard normal < x). `GELU("tanh")` is the approximation."""

    function = autograd.gelu


class SiLU(Activation):
    """x * sigmoid(x)."""

    function = autograd.silu


class Mish(Activation):
    """x * tanh(softplus(x))."""

    function = autograd.mish


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    function = autograd.sigmoid


class HardSigmoid(Activation):
    """`alpha` * x + `gamma` within [0, 1]. PyTorch's is `HardSigmoid(1 / 6)`."""

    function = autograd.hardsigmoid


class HardSwish(Activation):
    """x * relu6(x + 3) / 6."""

    function = autograd.hardswish


class Tanh(Activation):
    """The hyperbolic tangent."""

    function = autograd.tanh


class Softplus(Activation):
    """log(1 + exp(x))."""

    function = autograd.softplus


class Softsign(Activation):
    """x / (1 + |x|)."""

    function = autograd.softsign


class Softmax(Activation):
    """exp(x) / sum(exp(x)) along `axis`, which defaults to 1."""

    function = autograd.softmax


class LogSoftmax(Activation):
    """The logarithm of Softmax."""

    function = autograd.log_softmax


SoftMax = Softmax  # SINGA's spelling.


class PReLU(Layer):
    """x where it is positive, else `slope` * x. There is one slope, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.slope = Parameter(tensor.full(num_parameters, init))

    def forward(self, x: Tensor) -> Tensor:
        return autograd.prelu(x, self.slope.reshape(-1, *[1] * (x.ndim - 2)))


class Dropout(Layer):
    """In training, zero each element with probability `ratio` and scale up the rest."""

    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = ratio

    def forward(self, x: Tensor) -> Tensor:
        return autograd.dropout(x, self.ratio)


class Dropout2d(Dropout):
    """Dropout of whole channels of (N, C, *size)."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * super().forward(tensor.ones((*x.shape[:2], *[1] * (x.ndim - 2)), x.dtype))
