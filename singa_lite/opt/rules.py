"""The update rules."""

from singa_lite import dtypes, tensor
from singa_lite.autograd import Tensor
from singa_lite.errors import ArgumentError
from singa_lite.opt.base import Optimizer, Params, Rate, Slots

__all__ = ["SGD", "Adam", "AdamW"]


class SGD(Optimizer):
    """Gradient descent. The momentum starts at zero, and decay is added to the gradient."""

    def __init__(
        self,
        lr: Rate = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        params: Params | None = None,
    ) -> None:
        super().__init__(lr, params)
        if nesterov and (momentum <= 0 or dampening):
            raise ArgumentError("Nesterov's method needs a momentum and no dampening.")
        self.momentum, self.dampening = momentum, dampening
        self.weight_decay, self.nesterov = weight_decay, nesterov

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * value
        if self.momentum:
            velocity = slots.get("moments", value)
            push = (1 - self.dampening) * gradient if self.dampening else gradient
            velocity.assign(self.momentum * velocity + push)
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return value - lr * gradient


class Adam(Optimizer):
    """Adam, with decay added to the gradient."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        params: Params | None = None,
    ) -> None:
        super().__init__(lr, params)
        if not (0 <= beta_1 < 1 and 0 <= beta_2 < 1):
            raise ArgumentError(f"The betas must lie in [0, 1), but got {beta_1} and {beta_2}.")
        self.beta_1, self.beta_2 = beta_1, beta_2
        self.epsilon, self.weight_decay = epsilon, weight_decay

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * value
        return value - self.change(gradient, lr, slots)

    def change(self, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        m, v = slots.get("m", gradient), slots.get("v", gradient)
        m.assign(self.beta_1 * m + (1 - self.beta_1) * gradient)
        v.assign(self.beta_2 * v + (1 - self.beta_2) * gradient * gradient)
        # Counted per parameter, since one that was frozen for a while has seen fewer gradients.
        steps = slots.get("steps", tensor.zeros((), dtypes.float64))
        steps += 1
        rate = lr / (1 - self.beta_1**steps).astype(lr.dtype)
        correction = (1 / (1 - self.beta_2**steps)).astype(lr.dtype)
        return rate * m / ((v * correction).sqrt() + self.epsilon)


class AdamW(Adam):
    """Adam, with decay applied to the parameter itself."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        params: Params | None = None,
    ) -> None:
        super().__init__(lr, beta_1, beta_2, epsilon, weight_decay, params)

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        return value * (1 - lr * self.weight_decay) - self.change(gradient, lr, slots)
