"""Pooling layers, on (batch, channels, *size)."""

from collections.abc import Sequence
from typing import ClassVar

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.layer import mistakes
from singa_lite.layer.base import Layer
from singa_lite.ops.window_arguments import Sizes, per_axis
from singa_lite.ops.window_functions import pooling

__all__ = [
    "AdaptiveAvgPool", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d",
    "AdaptiveMaxPool", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d",
    "AvgPool2d", "AvgPool3d", "GlobalAvgPool", "GlobalMaxPool", "MaxPool1d", "MaxPool2d",
    "MaxPool3d", "Pooling2d",
]  # fmt: skip


class Pool(Layer):
    """(N, C, *size) to (N, C, *positions). `stride` defaults to the kernel's size.

    Padding is never the maximum, and counts in an average only with `count_include_pad`.
    """

    rank: ClassVar[int]
    is_max: bool

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        pad_mode: str = "NOTSET",
        ceil_mode: bool = False,
        dilation: Sizes = 1,
        count_include_pad: bool = False,
    ) -> None:
        self.kernel_size = per_axis("kernel_size", kernel_size, self.rank)
        self.stride = self.kernel_size if stride is None else stride
        self.padding, self.pad_mode, self.ceil_mode = padding, pad_mode, ceil_mode
        self.dilation, self.count_include_pad = dilation, count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        if self.rank == 1 and x.ndim == 4:  # SINGA pools each row of an image.
            y = self._pooled(x.reshape(x.shape[0], x.shape[1] * x.shape[2], x.shape[3]))
            return y.reshape(*x.shape[:3], y.shape[2])
        return self._pooled(x)

    def _pooled(self, x: Tensor) -> Tensor:
        if (op := self._derived.get("operator")) is None:
            op = self._derived["operator"] = self._operator()
        y: Tensor = op(x)
        return y

    def _operator(self) -> autograd.Operator:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.dilation
        return pooling(self.rank, self.is_max, *window, self.count_include_pad, self.pad_mode)


class MaxPool1d(Pool):
    rank, is_max = 1, True


class MaxPool2d(Pool):
    rank, is_max = 2, True


class MaxPool3d(Pool):
    rank, is_max = 3, True


class AvgPool1d(Pool):
    rank, is_max = 1, False


class AvgPool2d(Pool):
    rank, is_max = 2, False


class AvgPool3d(Pool):
    rank, is_max = 3, False


class Pooling2d(Pool):
    """MaxPool2d or AvgPool2d, as `is_max` says."""

    rank = 2

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        is_max: bool = True,
        pad_mode: str = "NOTSET",
    ) -> None:
        super().__init__(kernel_size, stride, padding, pad_mode)
        self.is_max = is_max


class GlobalAvgPool(Layer):
    """The mean of each channel: (N, C, *size) to (N, C, 1, ...)."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.globalaveragepool(x)


class GlobalMaxPool(Layer):
    """The maximum of each channel: (N, C, *size) to (N, C, 1, ...)."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.adaptive_max_pool(x, 1)


class AdaptiveAvgPool(Layer):
    """(N, C, *size) to (N, C, *output_size), by the means of windows that cover the input."""

    rank: ClassVar[int | None] = None

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        mistakes.check_rank(self, self.rank, x)
        return autograd.adaptive_avg_pool(x, self.output_size)


class AdaptiveMaxPool(AdaptiveAvgPool):
    """(N, C, *size) to (N, C, *output_size), by the maxima of windows that cover the input."""

    def forward(self, x: Tensor) -> Tensor:
        mistakes.check_rank(self, self.rank, x)
        return autograd.adaptive_max_pool(x, self.output_size)


class AdaptiveAvgPool1d(AdaptiveAvgPool):
    rank = 1


class AdaptiveAvgPool2d(AdaptiveAvgPool):
    rank = 2


class AdaptiveAvgPool3d(AdaptiveAvgPool):
    rank = 3


class AdaptiveMaxPool1d(AdaptiveMaxPool):
    rank = 1


class AdaptiveMaxPool2d(AdaptiveMaxPool):
    rank = 2


class AdaptiveMaxPool3d(AdaptiveMaxPool):
    rank = 3
