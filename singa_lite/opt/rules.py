"""The update rules. Each numeric setting may also be a `DecayScheduler`."""

import math
from numbers import Real
from typing import cast

from numpy.typing import DTypeLike

from singa_lite import dtypes
from singa_lite.autograd import Tensor
from singa_lite.errors import ArgumentError
from singa_lite.opt.base import Optimizer
from singa_lite.opt.groups import Params, Rate
from singa_lite.opt.schedules import DecayScheduler
from singa_lite.opt.state import Slots

__all__ = ["SGD", "AdaGrad", "Adam", "AdamW", "RMSProp"]

Setting = float | DecayScheduler


def _checked(name: str, setting: Setting, below: float = math.inf) -> float:
    """Typed as `updated` may treat it: by then a schedule has become a 0-d Tensor."""
    is_in_range = isinstance(setting, Real) and 0 <= float(setting) < below
    if not is_in_range and not isinstance(setting, DecayScheduler):
        raise ArgumentError(f"{name} must lie in [0, {below}) or be a schedule, not {setting!r}.")
    return cast(float, setting)


def _in_use(setting: float | Tensor) -> bool:
    return isinstance(setting, Tensor) or setting != 0


def _decayed(gradient: Tensor, value: Tensor, weight_decay: float | Tensor) -> Tensor:
    return gradient + weight_decay * value if _in_use(weight_decay) else gradient


class SGD(Optimizer, pure=True):
    """Gradient descent. The momentum starts at zero, and decay is added to the gradient."""

    def __init__(
        self,
        lr: Rate = 0.1,
        momentum: Setting = 0.0,
        dampening: Setting = 0.0,
        weight_decay: Setting = 0.0,
        nesterov: bool = False,
        dtype: DTypeLike = dtypes.float32,
        *,
        params: Params | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(lr, dtype, params=params, clip_norm=clip_norm, accumulate=accumulate)
        if nesterov and (not momentum or dampening):
            raise ArgumentError("Nesterov's method needs a momentum and no dampening.")
        self.momentum = _checked("momentum", momentum)
        self.dampening = _checked("dampening", dampening)
        self.weight_decay = _checked("weight_decay", weight_decay)
        self.nesterov = nesterov

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        gradient = _decayed(gradient, value, self.weight_decay)
        if _in_use(self.momentum):
            velocity = slots.get("moments", value)
            push = (1 - self.dampening) * gradient if _in_use(self.dampening) else gradient
            velocity.assign(self.momentum * velocity + push)
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return value - lr * gradient


class RMSProp(Optimizer, pure=True):
    """Divides the gradient by sqrt(running mean of its square + epsilon)."""

    def __init__(
        self,
        lr: Rate = 0.1,
        rho: Setting = 0.9,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        *,
        params: Params | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(lr, params=params, clip_norm=clip_norm, accumulate=accumulate)
        self.rho = _checked("rho", rho, below=1)
        self.epsilon = _checked("epsilon", epsilon)
        self.weight_decay = _checked("weight_decay", weight_decay)

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        gradient = _decayed(gradient, value, self.weight_decay)
        squares = slots.get("running_average", value)
        squares.assign(self.rho * squares + (1 - self.rho) * gradient * gradient)
        return value - lr * gradient / (squares + self.epsilon).sqrt()


class AdaGrad(Optimizer, pure=True):
    """Divides the gradient by sqrt(sum of its squares so far + epsilon)."""

    def __init__(
        self,
        lr: Rate = 0.1,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        *,
        params: Params | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(lr, params=params, clip_norm=clip_norm, accumulate=accumulate)
        self.epsilon = _checked("epsilon", epsilon)
        self.weight_decay = _checked("weight_decay", weight_decay)

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        gradient = _decayed(gradient, value, self.weight_decay)
        squares = slots.get("history", value)
        squares += gradient * gradient
        return value - lr * gradient / (squares + self.epsilon).sqrt()


class Adam(Optimizer, pure=True):
    """Adam, with decay added to the gradient."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        *,
        params: Params | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(lr, params=params, clip_norm=clip_norm, accumulate=accumulate)
        self.beta_1 = _checked("beta_1", beta_1, below=1)
        self.beta_2 = _checked("beta_2", beta_2, below=1)
        self.epsilon = _checked("epsilon", epsilon)
        self.weight_decay = _checked("weight_decay", weight_decay)

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        return value - self.change(_decayed(gradient, value, self.weight_decay), lr, slots)

    def change(self, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        m, v = slots.get("m", gradient), slots.get("v", gradient)
        m.assign(self.beta_1 * m + (1 - self.beta_1) * gradient)
        v.assign(self.beta_2 * v + (1 - self.beta_2) * gradient * gradient)
        # Counted per parameter, since one that was frozen for a while has seen fewer gradients.
        steps = slots.counter("steps")
        steps += 1
        rate = lr / (1 - self.beta_1**steps).astype(lr.dtype)
        correction = (1 / (1 - self.beta_2**steps)).astype(lr.dtype)
        return rate * m / ((v * correction).sqrt() + self.epsilon)


class AdamW(Adam, pure=True):
    """Adam, with decay applied to the parameter itself."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0.01,
        *,
        params: Params | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        super().__init__(
            lr,
            beta_1,
            beta_2,
            epsilon,
            weight_decay,
            params=params,
            clip_norm=clip_norm,
            accumulate=accumulate,
        )

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        return value * (1 - lr * self.weight_decay) - self.change(gradient, lr, slots)
