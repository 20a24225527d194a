"""Pooling over one or more spatial axes: a reduction over the taps of each window."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from singa_lite import backend, dtypes
from singa_lite.backend import Array, Shape, Window
from singa_lite.core.composite import Composite
from singa_lite.core.operator import Builtin, Grads
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.logic import where
from singa_lite.ops.padding import Pad
from singa_lite.ops.windows import Sliding

__all__ = ["AveragePool", "Fold", "GlobalAveragePool", "MaxPool", "Unfold", "globalaveragepool"]


@dataclass(frozen=True)
class Unfold(Builtin):
    """(N, C, *size) to the (N, C, *positions, *kernel) that `window` sees, padded with `fill`."""

    window: Window
    fill: float = 0.0

    def forward(self, x: Array) -> Array:
        padded = backend.pad(x, self.window.array_pads, self.fill)
        return backend.unfold(padded, window=self.window.unpadded())

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (Fold(self.window, x.shape[2:])(dy),)


@dataclass(frozen=True)
class Fold(Builtin):
    """The adjoint of Unfold: add each patch back into an input of spatial `size`."""

    window: Window
    size: Shape
    size_fields = ("size",)

    def forward(self, patches: Array) -> Array:
        size = self.window.padded_size(self.size)
        padded = backend.fold(patches, window=self.window.unpadded(), size=size)
        return backend.crop(padded, self.window.array_pads)

    def backward(self, dy: Tensor, y: Tensor, patches: Tensor) -> Grads:
        return (Unfold(self.window)(dy),)


@dataclass(frozen=True)
class Pool(Sliding):
    """With `ceil_mode`, a last window may overhang, as long as it starts before the end padding."""

    kernel_shape: Shape
    ceil_mode: bool = False

    def pooling_window(self, shape: Shape) -> Window:
        """The window, with any overhang added to its padding."""
        window = self.window(self.kernel_shape, shape)
        if not self.ceil_mode:
            return window
        before, after = window.pads[: window.rank], []
        for n, padded, first, span, stride in zip(
            shape[2:], window.padded_size(shape[2:]), before, window.spans, window.strides
        ):
            last_start = -((span - padded) // stride) * stride
            fits = 0 <= last_start < n + first
            after.append((last_start + span if fits else padded) - n - first)
        return replace(window, pads=(*before, *after))


@dataclass(frozen=True)
class MaxPool(Pool, Builtin):
    """The largest element of each window. Of several, the first gets the gradient."""

    keeps = ("y", "x")

    def unfold(self, x: Array | Tensor) -> Unfold:
        return Unfold(self.pooling_window(x.shape), dtypes.extremes(x.dtype)[0])

    def forward(self, x: Array) -> Array:
        unfold = self.unfold(x)
        y = backend.max(unfold.forward(x), axes=unfold.window.tap_axes)
        return backend.reshape(y, shape=y.shape[: x.ndim])

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        unfold = self.unfold(x)
        axes, count = unfold.window.tap_axes, math.prod(self.kernel_shape)
        taps = Tensor(np.arange(count, dtype=dtypes.int32).reshape(self.kernel_shape))
        smaller = unfold(x.detach()) < y.unsqueeze(axes)
        first = where(smaller, count, taps).min(axes, keepdims=True)
        return (Fold(unfold.window, x.shape[2:])(where(taps == first, dy.unsqueeze(axes), 0)),)


@dataclass(frozen=True)
class AveragePool(Pool, Composite, cached=True):
    """The mean of each window. Padding counts only with `count_include_pad`; overhang never."""

    count_include_pad: bool = False

    def forward(self, x: Tensor) -> Tensor:
        window = self.pooling_window(x.shape)
        totals = Unfold(window)(x).sum(window.tap_axes)
        if all(backend.same(width, 0) for width in window.pads):
            return totals / math.prod(self.kernel_shape)
        counted = as_tensor(1, like=totals.dtype).broadcast_to(1, 1, *x.shape[2:])
        if self.count_include_pad:
            declared = self.window(self.kernel_shape, x.shape)
            counted = Pad(declared.array_pads, value=1)(counted)
            window = replace(window, pads=tuple(a - b for a, b in zip(window.pads, declared.pads)))
        return totals / Unfold(window)(counted).sum(window.tap_axes)


class GlobalAveragePool(Composite, cached=True):
    """(N, C, *size) to (N, C, 1, ...)."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise ShapeError(f"needs (batch, channels, *size), but got {x.shape}.")
        return x.mean(range(2, x.ndim), keepdims=True)


def globalaveragepool(x: Any, data_format: str = "channels_first") -> Tensor:
    """The mean over the spatial axes, which stay as size 1. "channels_last" is the other format."""
    if data_format == "channels_first":
        return GlobalAveragePool()(x)
    if data_format != "channels_last":
        raise ArgumentError(f"Give 'channels_first' or 'channels_last', not {data_format!r}.")
    tensor = as_tensor(x)
    return tensor.mean(range(1, tensor.ndim - 1), keepdims=True)
