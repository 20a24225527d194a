"""Sliding windows over the spatial axes of (batch, channels, *spatial) arrays."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from singa_lite.backend.array import Array, NumpyArray
from singa_lite.backend.primitive import Shape, Spec, primitive
from singa_lite.dtypes import float32, is_half
from singa_lite.errors import ShapeError

__all__ = ["Window", "fold", "unfold"]


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis; `pads` has all leading widths, then all trailing ones."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape

    def __post_init__(self) -> None:
        rank = self.rank
        if (len(self.strides), len(self.dilations), len(self.pads)) != (rank, rank, 2 * rank):
            raise ShapeError(f"needs {rank} strides and dilations and {2 * rank} pads: {self}.")
        steps = self.kernel + self.strides + self.dilations
        if any(n < 1 for n in steps) or any(n < 0 for n in self.pads):
            raise ShapeError(f"needs positive sizes and no negative pads, but got {self}.")
        if any(n >= 2**31 for n in steps + self.pads):
            raise ShapeError(f"needs sizes below 2**31, but got {self}.")

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations))

    @property
    def array_pads(self) -> Shape:
        """`pads`, with the batch and channel axes included."""
        return (0, 0, *self.pads[: self.rank], 0, 0, *self.pads[self.rank :])

    @property
    def tap_axes(self) -> Shape:
        """The axes that `unfold` adds."""
        return tuple(range(2 + self.rank, 2 + 2 * self.rank))

    def unpadded(self) -> Self:
        return replace(self, pads=(0,) * len(self.pads))

    def padded_size(self, size: Shape) -> Shape:
        return tuple(n + a + b for n, a, b in zip(size, self.pads, self.pads[self.rank :]))

    def output_size(self, size: Shape) -> Shape:
        """How many positions the window takes over an input of spatial `size`."""
        if len(size) != self.rank:
            raise ShapeError(f"needs {self.rank} axes after batch and channels, but got {size}.")
        padded = self.padded_size(size)
        if any(n < span for n, span in zip(padded, self.spans)):
            raise ShapeError(
                f"needs an input at least as large as its window {self.spans}, "
                f"but got {padded}, padding included."
            )
        return tuple((n - span) // s + 1 for n, span, s in zip(padded, self.spans, self.strides))

    def unfolded_strides(self, strides: Shape) -> Shape:
        """The strides that make `unfold` a view of an array with these `strides`."""
        steps = zip(strides[2:] * 2, self.strides + self.dilations)
        return (*strides[:2], *[stride * step for stride, step in steps])


def _unfold(x: NumpyArray, *, window: Window) -> Any:
    shape = unfold.rule(x, window=window).shape
    return as_strided(x.view(f"V{x.itemsize}"), shape, window.unfolded_strides(x.strides)).view(
        x.dtype
    )


@primitive(_unfold)
def unfold(x: Array, *, window: Window) -> Spec:
    """(N, C, *size) to (N, C, *positions, *kernel). x arrives padded: the pads are not used."""
    positions = window.unpadded().output_size(x.shape[2:])
    return Spec((*x.shape[:2], *positions, *window.kernel), x.dtype)


def _fold(patches: NumpyArray, *, window: Window, size: Shape) -> NumpyArray:
    total_dtype = float32 if is_half(patches.dtype) else patches.dtype
    y = np.zeros((*patches.shape[:2], *size), total_dtype)
    target = _unfold(y, window=window)
    for tap in np.ndindex(window.kernel):
        target[..., *tap] += patches[..., *tap]
    return y


@primitive(_fold)
def fold(patches: Array, *, window: Window, size: Shape) -> Spec:
    """The adjoint of `unfold`: add each patch back into an array of spatial `size`."""
    wanted = (*window.unpadded().output_size(size), *window.kernel)
    if patches.shape[2:] != wanted:
        raise ShapeError(f"needs patches of shape (N, C, *{wanted}), but got {patches.shape}.")
    return Spec((*patches.shape[:2], *size), patches.dtype)
