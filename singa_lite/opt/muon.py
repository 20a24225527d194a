"""Muon (Jordan et al., 2024): momentum, with each matrix's step made nearly orthogonal."""

import math
from typing import Literal

from singa_lite.autograd import Tensor, maximum
from singa_lite.errors import ArgumentError
from singa_lite.opt.groups import Params, Rate
from singa_lite.opt.rules import AdamW, Setting, _checked
from singa_lite.opt.state import Slots

__all__ = ["Muon"]

_QUINTIC = 3.4445, -4.7750, 2.0315
"""The authors' polynomial. Five rounds of it bring singular values to between about 0.7 and 1.2."""
_LEAST_NORM = 1e-7


def orthogonalized(matrix: Tensor, steps: int) -> Tensor:
    """Nearly U @ V.T for a matrix U @ S @ V.T, by Newton and Schulz's iteration."""
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix of the shorter side is cheaper.
        return orthogonalized(matrix.T, steps).T
    linear, cubic, quintic = _QUINTIC
    x = matrix / maximum((matrix * matrix).sum().sqrt(), _LEAST_NORM)
    for _ in range(steps):
        gram = x @ x.T
        x = linear * x + (cubic * gram + quintic * (gram @ gram)) @ x
    return x


class Muon(AdamW, pure=True):
    """Muon for matrices and convolution kernels, and AdamW for all else, such as biases.

    Embeddings and the last layer do better with AdamW too: give them a group with
    `"orthogonalize": False`. `adjust_lr` scales each matrix's rate: "original" by
    sqrt(max(1, outputs / inputs)), and "match_rms_adamw" so that AdamW's rates suit it.
    A kernel has its outputs along axis 0, and a matrix along `output_axis`, as Linear has.
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        weight_decay: Setting = 0.1,
        momentum: Setting = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr: Literal["original", "match_rms_adamw"] = "original",
        output_axis: int = 1,
        orthogonalize: bool = True,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        *,
        params: Params | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        adamw = lr, beta_1, beta_2, epsilon, weight_decay
        super().__init__(*adamw, params=params, clip_norm=clip_norm, accumulate=accumulate)
        if adjust_lr not in ("original", "match_rms_adamw"):
            raise ArgumentError(f"adjust_lr is 'original' or 'match_rms_adamw', not {adjust_lr!r}.")
        self.momentum = _checked("momentum", momentum, below=1)
        self.nesterov, self.ns_steps, self.adjust_lr = nesterov, ns_steps, adjust_lr
        self.output_axis, self.orthogonalize = output_axis, orthogonalize

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        if value.ndim < 2 or not value.size or not self.orthogonalize:
            return super().updated(value, gradient, lr, slots)
        velocity = slots.get("moments", value)
        velocity.assign(self.momentum * velocity + (1 - self.momentum) * gradient)
        ahead = self.momentum * velocity + (1 - self.momentum) * gradient
        matrix = (ahead if self.nesterov else velocity).reshape(value.shape[0], -1)
        step = orthogonalized(matrix, self.ns_steps).reshape(value.shape)
        return value * (1 - lr * self.weight_decay) - lr * self._rate_factor(value) * step

    def _rate_factor(self, value: Tensor) -> float:
        outputs = value.shape[self.output_axis if value.ndim == 2 else 0]
        inputs = value.size // outputs
        if self.adjust_lr == "original":
            return math.sqrt(max(1, outputs / inputs))
        return 0.2 * math.sqrt(max(outputs, inputs))
