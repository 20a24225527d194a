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
    """Applies a function of `autograd` that has no settings."""

    function: ClassVar[Callable[[Tensor], Tensor]]

    def forward(self, x: Tensor) -> Tensor:
        return type(self).function(x)


class ReLU(Activation):
    """max(x, 0)."""

    function = autograd.relu


class ReLU6(Activation):
    """min(max(x, 0), 6)."""

    function = autograd.relu6


class LeakyReLU(Layer):
    """x where it is positive, and `a` * x elsewhere."""

    def __init__(self, a: float = 0.01) -> None:
        self.a = a

    def forward(self, x: Tensor) -> Tensor:
        return autograd.leakyrelu(x, self.a)


class ELU(Layer):
    """x where it is positive, and `alpha` * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return autograd.elu(x, self.alpha)


class CELU(Layer):
    """x where it is positive, and `alpha` * (exp(x / `alpha`) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return autograd.celu(x, self.alpha)


class SELU(Layer):
    """The scaled ELU that keeps activations normalised."""

    def __init__(
        self, alpha: float = autograd.Selu.alpha, gamma: float = autograd.Selu.gamma
    ) -> None:
        self.alpha, self.gamma = alpha, gamma

    def forward(self, x: Tensor) -> Tensor:
        return autograd.selu(x, self.alpha, self.gamma)


class GELU(Layer):
    """x * P(a standard normal < x). `GELU("tanh")` is the approximation."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return autograd.gelu(x, self.approximate)


class SiLU(Activation):
    """x * sigmoid(x)."""

    function = autograd.silu


class Mish(Activation):
    """x * tanh(softplus(x))."""

    function = autograd.mish


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    function = autograd.sigmoid


class HardSigmoid(Layer):
    """`alpha` * x + `gamma` within [0, 1]. PyTorch's is `HardSigmoid(1 / 6)`."""

    def __init__(self, alpha: float = 0.2, gamma: float = 0.5) -> None:
        self.alpha, self.gamma = alpha, gamma

    def forward(self, x: Tensor) -> Tensor:
        return autograd.hardsigmoid(x, self.alpha, self.gamma)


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


class Softmax(Layer):
    """exp(x) / sum(exp(x)) along `axis`."""

    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.softmax(x, self.axis)


class LogSoftmax(Layer):
    """The logarithm of Softmax."""

    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.log_softmax(x, self.axis)


SoftMax = Softmax  # SINGA's spelling.


class PReLU(Layer):
    """x where it is positive, else `slope` * x. There is one slope, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters, self.init = num_parameters, init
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
