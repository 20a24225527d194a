"""Convolution layers, on (batch, channels, *size)."""

import math
from typing import Any, ClassVar

from singa_lite import autograd, initializer, tensor
from singa_lite.autograd import Tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.layer.base import Layer, parameter_like
from singa_lite.layer.windows import Sizes, per_axis, window_settings

__all__ = ["Conv1d", "Conv2d", "Conv3d"]


class Conv(Layer):
    """W is (nb_kernels, channels / group, *kernel_size) and b is (nb_kernels,).

    Write `Conv2d(nb_kernels, kernel_size)` or, as SINGA also allows,
    `Conv2d(in_channels, nb_kernels, kernel_size[, stride[, padding]])`. Either way the first input
    settles `in_channels`. `pad_mode` may be "SAME_UPPER" or "SAME_LOWER", `activation` "RELU".
    """

    rank: ClassVar[int]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.in_channels: int | None = None
        if len(args) > 2 or (len(args) == 2 and "kernel_size" in kwargs):
            self.in_channels, args = args[0], args[1:]
        self._configure(*args, **kwargs)

    def _configure(
        self,
        nb_kernels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        group: int = 1,
        bias: bool = True,
        pad_mode: str = "NOTSET",
        activation: str = "NOTSET",
    ) -> None:
        if activation not in ("NOTSET", "RELU"):
            raise ArgumentError(f"activation must be 'NOTSET' or 'RELU', but got {activation!r}.")
        self.nb_kernels = nb_kernels
        self.kernel_size = per_axis("kernel_size", kernel_size, self.rank)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.group, self.bias, self.pad_mode, self.activation = group, bias, pad_mode, activation
        self.settings()

    def settings(self) -> dict[str, Any]:
        window = window_settings(self.rank, self.stride, self.padding, self.dilation, self.pad_mode)
        return {**window, "group": self.group}

    def initialize(self, x: Tensor) -> None:
        if x.ndim != self.rank + 2 or x.shape[1] % self.group:
            raise ShapeError(
                f"{type(self).__name__} needs (batch, channels) and {self.rank} more axes, with "
                f"channels a multiple of group={self.group}, but got {x.shape}."
            )
        self.in_channels = x.shape[1]
        shape = (self.nb_kernels, x.shape[1] // self.group, *self.kernel_size)
        std = math.sqrt(2 / (math.prod(shape[1:]) + self.nb_kernels))
        self.W = parameter_like(x, initializer.normal(shape, std))
        self.b = parameter_like(x, tensor.zeros(self.nb_kernels)) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = autograd.Conv(**self.settings())(x, self.W, self.b)
        return autograd.relu(y) if self.activation == "RELU" else y


class Conv1d(Conv):
    rank = 1


class Conv2d(Conv):
    rank = 2


class Conv3d(Conv):
    rank = 3
