"""Operators that read or write chosen positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from singa_lite import backend
from singa_lite.backend import Array, Shape
from singa_lite.core.operator import Builtin, Grads
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.dtypes import int64
from singa_lite.errors import ArgumentError
from singa_lite.ops.checks import CheckBounds
from singa_lite.ops.logic import equal
from singa_lite.ops.sizes import Arange

__all__ = ["Gather", "NonZero", "Scatter", "Slice", "Unslice", "gather", "slice"]


@dataclass(frozen=True)
class Slice(Builtin):
    """x[start:end:step] along each of `axes`, clamped as Python clamps."""

    starts: Shape
    ends: Shape
    axes: Shape
    steps: Shape
    size_fields = ("starts", "ends")

    def region(self, shape: Shape) -> backend.Region:
        if len({*map(len, (self.starts, self.ends, self.axes, self.steps))}) > 1 or 0 in self.steps:
            raise ArgumentError("needs a start, an end and a step other than 0 for each axis.")
        backend.normalize_axes(self.axes, len(shape))
        region = list(backend.whole(shape))
        for axis, start, end, step in zip(self.axes, self.starts, self.ends, self.steps):
            region[axis] = backend.Span.sliced(shape[axis], start, end, int(step))
        return tuple(region)

    def forward(self, x: Array) -> Array:
        return backend.slice(x, region=self.region(x.shape))

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (Unslice(self, x.shape)(dy),)


@dataclass(frozen=True)
class Unslice(Builtin):
    """Zeros of `shape`, with the input where `part` would read: the adjoint of Slice."""

    part: Slice
    shape: Shape

    def forward(self, x: Array) -> Array:
        return backend.embed(x, shape=self.shape, region=self.part.region(self.shape), fill=0)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (self.part(dy),)


def _positions(op: Builtin, x: Array, indices: Array, axis: int) -> tuple[Array, int]:
    axis = backend.normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    return CheckBounds(-length, length, f"{op!r} needs indices").forward(indices), axis


@dataclass(frozen=True)
class Gather(Builtin):
    """x[..., indices, ...] along `axis`. Indices may repeat, and negative ones count back."""

    axis: int = 0
    keeps = ("indices",)

    def forward(self, x: Array, indices: Array) -> Array:
        indices, axis = _positions(self, x, indices, self.axis)
        return backend.take(x, indices, axis=axis)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Grads:
        zeros = as_tensor(0, like=x.dtype).broadcast_to(x.shape)
        return Scatter(self.axis, add=True)(zeros, indices, dy), None


@dataclass(frozen=True)
class Scatter(Builtin):
    """x with `updates` put where Gather would read, or added there. The last of equals wins."""

    axis: int = 0
    add: bool = False
    keeps = ("indices",)

    def forward(self, x: Array, indices: Array, updates: Array) -> Array:
        indices, axis = _positions(self, x, indices, self.axis)
        return backend.scatter(x, indices, updates, axis=axis, add=self.add)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor) -> Grads:
        read = Gather(self.axis)
        if self.add:
            return dy, None, read(dy, indices) if updates.requires_grad else None
        zeros = as_tensor(0, like=dy.dtype).broadcast_to(updates.shape)
        return self(dy, indices, zeros), None, read(dy, indices) * self._landed(x, indices)

    def _landed(self, x: Tensor, indices: Tensor) -> Tensor:
        """Which updates no later one overwrote, shaped to broadcast against them."""
        order = Arange(0, indices.size)().reshape(indices.shape)
        winners = Scatter()(as_tensor(0).broadcast_to(x.shape[self.axis]), indices, order)
        trailing = x.ndim - 1 - self.axis % x.ndim
        return equal(Gather()(winners, indices), order).reshape(*indices.shape, *[1] * trailing)


class NonZero(Builtin):
    """The (rank, count) positions of the non-zero elements. Graph mode cannot know the count."""

    def forward(self, x: Array) -> Array:
        return np.argwhere(np.asarray(x)).T.astype(int64)


def gather(x: Any, axis: int, indices: Any) -> Tensor:
    """x[..., indices, ...] along `axis`."""
    return Gather(axis)(x, indices)


def slice(
    x: Any,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    """x[start:end:step] along each of `axes`, which default to the first ones."""
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    return Slice(*[sizes_of([values]) for values in (starts, ends, axes, steps)])(x)
