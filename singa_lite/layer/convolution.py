"""Convolution layers, on (batch, channels, *size)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from singa_lite import autograd, initializer, tensor
from singa_lite.autograd import Tensor
from singa_lite.callers import warn
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.layer.base import Layer, parameter_like
from singa_lite.layer.windows import Sizes, per_axis, window_settings

__all__ = [
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d",
    "SeparableConv2d",
]  # fmt: skip


class TwoForms(Layer):
    """Takes `(nb_kernels, kernel_size)` or, as SINGA also allows, `(in_channels, nb_kernels,
    kernel_size[, stride[, padding]])`. Either way the first input settles `in_channels`.
    """

    _configure: Callable[..., None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.in_channels: int | None = None
        if len(args) > 2 or (len(args) == 2 and "kernel_size" in kwargs):
            self.in_channels, args = args[0], args[1:]
        self._configure(*args, **kwargs)

    def _settle_channels(self, x: Tensor) -> int:
        if self.in_channels not in (None, x.shape[1]):
            warn(
                f"{type(self).__name__} took its first argument, {self.in_channels}, for "
                f"in_channels, but its input has {x.shape[1]}. If that was the number of kernels, "
                "give the stride and the padding by keyword."
            )
        self.in_channels = x.shape[1]
        return x.shape[1]


class Conv(TwoForms):
    """(N, C, *size) to (N, nb_kernels, *positions), by W (nb_kernels, C / group, *kernel) and b.

    Write `Conv2d(nb_kernels, kernel_size, stride=...)` or, with three or more positional arguments,
    `Conv2d(in_channels, nb_kernels, kernel_size, stride, padding)`. The first input settles C.
    `pad_mode` may be "SAME_UPPER" or "SAME_LOWER", and `activation` "RELU".
    """

    rank: ClassVar[int]
    operator: ClassVar[type[autograd.Conv | autograd.ConvTranspose]] = autograd.Conv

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
        if group < 1 or nb_kernels % group:
            raise ArgumentError(f"{nb_kernels} kernels do not divide into {group} groups.")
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
        shape = (*self.channels_of_weights(self._settle_channels(x)), *self.kernel_size)
        fan_in = x.shape[1] // self.group * math.prod(self.kernel_size)
        std = math.sqrt(2 / (fan_in + self.nb_kernels))
        self.W = parameter_like(x, initializer.normal(shape, std))
        self.b = parameter_like(x, tensor.zeros(self.nb_kernels)) if self.bias else None

    def channels_of_weights(self, channels: int) -> tuple[int, int]:
        return self.nb_kernels, channels // self.group

    def forward(self, x: Tensor) -> Tensor:
        y = self.operator(**self.settings())(x, self.W, self.b)
        return autograd.relu(y) if self.activation == "RELU" else y


class Conv1d(Conv):
    rank = 1


class Conv2d(Conv):
    rank = 2


class Conv3d(Conv):
    rank = 3


class ConvTranspose(Conv):
    """The adjoint of Conv, with its arguments. W is (C, nb_kernels / group, *kernel).

    A length n becomes (n - 1) * stride + dilation * (kernel - 1) + 1 - 2 * padding +
    `output_padding`, or with a `pad_mode` n * stride.
    """

    operator = autograd.ConvTranspose

    def __init__(self, *args: Any, output_padding: Sizes = 0, **kwargs: Any) -> None:
        self.output_padding = per_axis("output_padding", output_padding, self.rank)
        super().__init__(*args, **kwargs)

    def settings(self) -> dict[str, Any]:
        settings = {**super().settings(), "output_padding": self.output_padding}
        if settings.pop("auto_pad", "VALID") != "VALID":
            if any(self.output_padding):
                raise ArgumentError("pad_mode settles the size, so leave out output_padding.")
            reach = zip(self.kernel_size, settings["dilations"], settings["strides"])
            surplus = [(k - 1) * dilation + 1 - stride for k, dilation, stride in reach]
            less, more = ([max(n + odd, 0) // 2 for n in surplus] for odd in (0, 1))
            settings["pads"] = (*less, *more) if self.pad_mode == "SAME_UPPER" else (*more, *less)
            settings["output_padding"] = tuple(max(-n, 0) for n in surplus)
        return settings

    def channels_of_weights(self, channels: int) -> tuple[int, int]:
        return channels, self.nb_kernels // self.group


class ConvTranspose1d(ConvTranspose):
    rank = 1


class ConvTranspose2d(ConvTranspose):
    rank = 2


class ConvTranspose3d(ConvTranspose):
    rank = 3


class SeparableConv2d(TwoForms):
    """`depthwise_conv` on each channel alone, then a 1x1 `point_conv`. Conv2d's two forms work."""

    def _configure(
        self,
        nb_kernels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        bias: bool = False,
        dilation: Sizes = 1,
    ) -> None:
        self.depthwise_conv = Conv2d(None, 1, kernel_size, stride, padding, dilation, bias=bias)
        self.point_conv = Conv2d(nb_kernels, 1, bias=bias)

    def initialize(self, x: Tensor) -> None:
        if x.ndim != 4:
            raise ShapeError(f"SeparableConv2d needs (N, C, H, W), but got {x.shape}.")
        self.depthwise_conv.nb_kernels = self.depthwise_conv.group = self._settle_channels(x)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.point_conv(self.depthwise_conv(x))
        return y
