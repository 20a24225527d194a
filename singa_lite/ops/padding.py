"""Padding and cropping."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from singa_lite import backend
from singa_lite.backend import Array, Shape
from singa_lite.core.operator import Builtin, Grads
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.dtypes import int64
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.indexing import Scatter
from singa_lite.ops.sizes import Arange

__all__ = ["Pad", "pad"]

PadMode = Literal["constant", "reflect", "edge", "wrap"]


@dataclass(frozen=True)
class Pad(Builtin):
    """Widen each axis by `pads`: all leading widths, then all trailing ones.

    A negative width crops, before anything is added. The modes are NumPy's.
    """

    pads: Shape
    mode: PadMode = "constant"
    value: float = 0.0
    size_fields = ("pads",)

    @property
    def added(self) -> Shape:
        return tuple(max(width, 0) for width in self.pads)

    @property
    def removed(self) -> Shape:
        return tuple(max(-width, 0) for width in self.pads)

    def widened_axes(self) -> Iterator[tuple[int, tuple[int, int]]]:
        widths = zip(self.added, self.added[len(self.pads) // 2 :])
        return ((axis, pair) for axis, pair in enumerate(widths) if any(pair))

    def forward(self, x: Array) -> Array:
        if self.mode not in ("constant", "reflect", "edge", "wrap"):
            raise ArgumentError("needs a mode of 'constant', 'reflect', 'edge' or 'wrap'.")
        if len(self.pads) != 2 * x.ndim:
            raise ShapeError(f"needs {2 * x.ndim} widths for {x.shape}, but got {len(self.pads)}.")
        if any(a + b > n for n, a, b in zip(x.shape, self.removed, self.removed[x.ndim :])):
            raise ShapeError(f"cannot crop more than there is of {x.shape}.")
        x = backend.crop(x, self.removed)
        if self.mode == "constant":
            return backend.pad(x, self.added, self.value)
        for axis, widths in self.widened_axes():
            if not x.shape[axis]:
                raise ShapeError(f"needs elements to repeat, but axis {axis} is empty: {x.shape}.")
            x = backend.take(x, self._sources(x.shape[axis], *widths), axis=axis)
        return x

    def _sources(self, length: int, before: int, after: int) -> Array:
        """For each position of a widened axis, the one that it repeats."""
        positions = backend.subtract(
            backend.iota(length=before + length + after, dtype=int64), before
        )
        if self.mode == "edge":
            return backend.minimum(backend.maximum(positions, 0), length - 1)
        if self.mode == "wrap":
            return backend.remainder(positions, length)
        period = max(2 * length - 2, 1)
        phase = backend.remainder(positions, period)
        return backend.minimum(phase, backend.subtract(period, phase))

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        if self.mode == "constant":
            return (Pad(tuple(-width for width in self.pads))(dy),)
        for axis, widths in self.widened_axes():
            length = dy.shape[axis] - sum(widths)
            sources = Pad(widths, self.mode)(Arange(0, length)())
            shape = (*dy.shape[:axis], length, *dy.shape[axis + 1 :])
            zeros = as_tensor(0, like=dy.dtype).broadcast_to(shape)
            dy = Scatter(axis, add=True)(zeros, sources, dy)
        return (Pad(self.removed)(dy) if any(self.removed) else dy,)


def pad(x: Any, mode: PadMode, pads: Sequence[int], constant: float = 0.0) -> Tensor:
    """Widen each axis by `pads`: all leading widths, then all trailing ones."""
    return Pad(sizes_of([pads]), mode, constant)(x)
