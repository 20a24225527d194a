"""Pooling layers, on (batch, channels, *size)."""

from typing import ClassVar

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.layer.base import Layer
from singa_lite.layer.windows import Sizes, per_axis, window_settings

__all__ = [
    "AvgPool1d", "AvgPool2d", "AvgPool3d", "GlobalAvgPool", "MaxPool1d", "MaxPool2d", "MaxPool3d",
]  # fmt: skip


class Pool(Layer):
    """`stride` defaults to the kernel's size. Padding is never chosen and never counted."""

    rank: ClassVar[int]
    operator: ClassVar[type[autograd.MaxPool | autograd.AveragePool]]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        pad_mode: str = "NOTSET",
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size = per_axis("kernel_size", kernel_size, self.rank)
        self.stride = self.kernel_size if stride is None else stride
        self.padding, self.pad_mode, self.ceil_mode = padding, pad_mode, ceil_mode

    def forward(self, x: Tensor) -> Tensor:
        settings = window_settings(self.rank, self.stride, self.padding, 1, self.pad_mode)
        return self.operator(self.kernel_size, self.ceil_mode, **settings)(x)


class MaxPool1d(Pool):
    rank, operator = 1, autograd.MaxPool


class MaxPool2d(Pool):
    rank, operator = 2, autograd.MaxPool


class MaxPool3d(Pool):
    rank, operator = 3, autograd.MaxPool


class AvgPool1d(Pool):
    rank, operator = 1, autograd.AveragePool


class AvgPool2d(Pool):
    rank, operator = 2, autograd.AveragePool


class AvgPool3d(Pool):
    rank, operator = 3, autograd.AveragePool


class GlobalAvgPool(Layer):
    """(N, C, *size) to (N, C, 1, ...)."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.globalaveragepool(x)
