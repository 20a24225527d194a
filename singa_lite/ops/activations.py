"""Activation functions, applied to each element."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.backend import Array
from singa_lite.core.composite import Composite
from singa_lite.core.operator import Floating, Grads, Inputs, Promoting, promoted
from singa_lite.core.tensor import Tensor
from singa_lite.errors import ArgumentError
from singa_lite.ops import unary
from singa_lite.ops.logic import where

__all__ = [
    "Celu", "Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "ReLU",
    "ReLU6", "Selu", "Sigmoid", "Softplus", "Softsign", "Swish", "celu", "clip", "elu", "gelu",
    "hardsigmoid", "hardswish", "leakyrelu", "mish", "prelu", "relu", "relu6", "selu", "sigmoid",
    "silu", "softplus", "softsign",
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


class Softplus(Floating):
    """y = log(1 + exp(x))."""

    keeps = ("x",)

    def forward(self, x: Array) -> Array:
        # Written so that exp never sees a positive number, and cannot overflow.
        return backend.maximum(x, 0) + backend.log1p(backend.exp(-backend.absolute(x)))

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy * sigmoid(x),)


_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True)
class Gelu(Floating):
    """y = x * P(a standard normal < x), or with `approximate="tanh"` the fit that GPT-2 uses."""

    approximate: str = "none"
    keeps = ("x",)

    def gate(self, x: Any, functions: ModuleType = unary) -> Any:
        """y / x, of a Tensor, or of an array if `functions` is the backend."""
        if self.approximate == "tanh":
            return 0.5 + 0.5 * functions.tanh(x * (_GELU_SLOPE + _GELU_SLOPE * _GELU_CUBIC * x * x))
        if self.approximate != "none":
            raise ArgumentError("needs `approximate` to be 'none' or 'tanh'.")
        return 0.5 + 0.5 * functions.erf(x * math.sqrt(0.5))

    def forward(self, x: Array) -> Array:
        y = x * self.gate(x, backend)
        return y if y.dtype == x.dtype else backend.cast(y, dtype=x.dtype)  # NumPy widens bfloat16.

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        gate = self.gate(x)
        if self.approximate == "tanh":
            density = gate * (1 - gate) * (2 * _GELU_SLOPE + 6 * _GELU_SLOPE * _GELU_CUBIC * x * x)
        else:
            density = (x * x * -0.5).exp() * (_GELU_SLOPE / 2)
        return (dy * (gate + x * density),)


class Clip(Composite, cached=True):
    """x limited to [low, high]. Either bound may be None, and `high` wins if they cross."""

    def prepare(self, inputs: Sequence[ArrayLike | None]) -> Inputs:
        return promoted(inputs)

    def forward(self, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
        x = x if low is None else where(x < low, low, x)
        return x if high is None else where(x > high, high, x)


class ReLU6(Composite, cached=True):
    """y = min(max(x, 0), 6)."""

    def forward(self, x: Tensor) -> Tensor:
        return where(x >= 6, 6, relu(x))


class PRelu(Composite, cached=True):
    """y = x where it is positive, and slope * x elsewhere. `slope` broadcasts against x."""

    def forward(self, x: Tensor, slope: Tensor) -> Tensor:
        return where(x > 0, x, x * slope)


@dataclass(frozen=True)
class LeakyRelu(Composite, cached=True):
    """y = x where it is positive, and alpha * x elsewhere."""

    alpha: float = 0.01

    def forward(self, x: Tensor) -> Tensor:
        return where(x > 0, x, x * self.alpha)


@dataclass(frozen=True)
class Elu(Composite, cached=True):
    """y = x where it is positive, and alpha * (exp(x) - 1) elsewhere."""

    alpha: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        # Positive x is kept from exp, whose overflow would make the gradient 0 * inf = NaN.
        return where(x > 0, x, self.alpha * unary.expm1(where(x > 0, 0, x)))


@dataclass(frozen=True)
class Selu(Composite, cached=True):
    """y = gamma * elu(x, alpha)."""

    alpha: float = 1.6732632423543772
    gamma: float = 1.0507009873554805

    def forward(self, x: Tensor) -> Tensor:
        return self.gamma * Elu(self.alpha)(x)


@dataclass(frozen=True)
class Celu(Composite, cached=True):
    """y = x where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere."""

    alpha: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return where(x > 0, x, self.alpha * unary.expm1(where(x > 0, 0, x) / self.alpha))


@dataclass(frozen=True)
class HardSigmoid(Composite, cached=True):
    """y = alpha * x + beta, limited to [0, 1]. PyTorch's has alpha = 1/6."""

    alpha: float = 0.2
    beta: float = 0.5

    def forward(self, x: Tensor) -> Tensor:
        line = x * self.alpha + self.beta
        return where(line >= 1, 1, relu(line))


class HardSwish(Composite, cached=True):
    """y = x * relu6(x + 3) / 6."""

    def forward(self, x: Tensor) -> Tensor:
        return x * HardSigmoid(1 / 6)(x)


@dataclass(frozen=True)
class Swish(Composite, cached=True):
    """y = x * sigmoid(alpha * x). With alpha = 1 it is also called SiLU."""

    alpha: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return x * sigmoid(x if self.alpha == 1 else x * self.alpha)


class Mish(Composite, cached=True):
    """y = x * tanh(softplus(x))."""

    def forward(self, x: Tensor) -> Tensor:
        return x * softplus(x).tanh()


class Softsign(Composite, cached=True):
    """y = x / (1 + |x|)."""

    def forward(self, x: Tensor) -> Tensor:
        return x / (1 + abs(x))


relu: ReLU = ReLU()
sigmoid: Sigmoid = Sigmoid()
softplus: Softplus = Softplus()
softsign: Softsign = Softsign()
relu6, prelu = ReLU6(), PRelu()
hardswish, mish, silu = HardSwish(), Mish(), Swish()


def gelu(x: ArrayLike, approximate: str = "none") -> Tensor:
    """x * P(a standard normal < x), or its "tanh" approximation."""
    return Gelu(approximate)(x)


def clip(x: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
    """x limited to [min, max]. The bounds are numbers, tensors that broadcast, or None."""
    return Clip()(x, min, max)


def leakyrelu(x: ArrayLike, a: float = 0.01) -> Tensor:
    """x where it is positive, and a * x elsewhere."""
    return LeakyRelu(a)(x)


def elu(x: ArrayLike, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return Elu(alpha)(x)


def celu(x: ArrayLike, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere."""
    return Celu(alpha)(x)


def selu(x: ArrayLike, alpha: float = Selu.alpha, gamma: float = Selu.gamma) -> Tensor:
    """gamma * elu(x, alpha)."""
    return Selu(alpha, gamma)(x)


def hardsigmoid(x: ArrayLike, alpha: float = 0.2, gamma: float = 0.5) -> Tensor:
    """alpha * x + gamma, limited to [0, 1]."""
    return HardSigmoid(alpha, gamma)(x)
