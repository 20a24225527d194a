"""Convolution and pooling as functions of (batch, channels, *size)."""

from numpy.typing import ArrayLike

from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import ShapeError
from singa_lite.ops.convolution import Conv, ConvTranspose
from singa_lite.ops.pooling import AveragePool, MaxPool
from singa_lite.ops.window_arguments import Sizes, per_axis, window_settings

__all__ = [
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "conv", "conv1d", "conv2d", "conv3d",
    "conv_transpose", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "max_pool1d",
    "max_pool2d", "max_pool3d",
]  # fmt: skip


def _spatial_rank(W: Tensor) -> int:
    if W.ndim < 3:
        raise ShapeError(f"A convolution needs weights (kernels, channels, *size), not {W.shape}.")
    return W.ndim - 2


def conv(
    x: ArrayLike,
    W: ArrayLike,
    b: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    group: int = 1,
    pad_mode: str = "NOTSET",
) -> Tensor:
    """x (N, C, *size), W (M, C / group, *kernel) and b (M,) give (N, M, *positions)."""
    W = as_tensor(W)
    window = window_settings(_spatial_rank(W), stride, padding, dilation, pad_mode)
    return Conv(**window, group=group)(x, W, b)


def conv_transpose(
    x: ArrayLike,
    W: ArrayLike,
    b: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    group: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The adjoint of `conv`: x (N, M, ...) and W (M, C / group, *kernel) give (N, C, ...)."""
    W = as_tensor(W)
    rank = _spatial_rank(W)
    window = window_settings(rank, stride, padding, dilation, "NOTSET")
    extra = per_axis("output_padding", output_padding, rank)
    return ConvTranspose(**window, group=group, output_padding=extra)(x, W, b)


conv1d = conv2d = conv3d = conv
conv_transpose1d = conv_transpose2d = conv_transpose3d = conv_transpose


def pooling(
    rank: int,
    is_max: bool,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    dilation: Sizes = 1,
    count_include_pad: bool = False,
    pad_mode: str = "NOTSET",
) -> MaxPool | AveragePool:
    """The operator for the arguments of a pooling function or layer."""
    kernel = per_axis("kernel_size", kernel_size, rank)
    window = window_settings(
        rank, kernel if stride is None else stride, padding, dilation, pad_mode
    )
    if is_max:
        return MaxPool(kernel, ceil_mode, **window)
    return AveragePool(kernel, ceil_mode, count_include_pad, **window)


def max_pool1d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of x (N, C, L). `stride` defaults to the kernel's size."""
    return pooling(1, True, kernel_size, stride, padding, ceil_mode, dilation)(x)


def max_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of x (N, C, H, W). `stride` defaults to the kernel's size."""
    return pooling(2, True, kernel_size, stride, padding, ceil_mode, dilation)(x)


def max_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of x (N, C, D, H, W). `stride` defaults to the kernel's size."""
    return pooling(3, True, kernel_size, stride, padding, ceil_mode, dilation)(x)


def avg_pool1d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of x (N, C, L). By default, padding counts as zeros."""
    return pooling(1, False, kernel_size, stride, padding, ceil_mode, 1, count_include_pad)(x)


def avg_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of x (N, C, H, W). By default, padding counts as zeros."""
    return pooling(2, False, kernel_size, stride, padding, ceil_mode, 1, count_include_pad)(x)


def avg_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of x (N, C, D, H, W). By default, padding counts as zeros."""
    return pooling(3, False, kernel_size, stride, padding, ceil_mode, 1, count_include_pad)(x)
