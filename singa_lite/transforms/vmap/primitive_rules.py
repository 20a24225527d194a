"""For each primitive, how to compute it for a whole batch at once.

A rule takes the value as it was traced for one sample, the size of the batch, and the operands, of
which at least one is mapped. It gives the results of all samples along a first axis, or None if
they are best computed one after another. So are those of a primitive with no rule: attention and a
convolution's weight gradient have kernels that one sample keeps busy.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from singa_lite import backend
from singa_lite.backend import Array, Primitive, Shape, Span, reshape, same, transpose
from singa_lite.dtypes import int64, is_float
from singa_lite.ir.value import Value


class Operand(NamedTuple):
    """If it `is_mapped`, the array's first axis runs over the samples. Otherwise all share it."""

    array: Array
    is_mapped: bool

    @property
    def shape(self) -> Shape:
        """That of one sample."""
        return self.array.shape[1:] if self.is_mapped else self.array.shape

    def stacked(self, size: int) -> Array:
        if self.is_mapped:
            return self.array
        return backend.broadcast_to(self.array, shape=(size, *self.shape))

    def aligned(self, rank: int) -> Array:
        """Ready to broadcast with a batch whose samples have `rank` axes."""
        if not self.is_mapped or len(self.shape) == rank:
            return self.array
        ones = (1,) * (rank - len(self.shape))
        return reshape(self.array, shape=(self.array.shape[0], *ones, *self.shape))


Rule = Callable[..., Array | None]


def rule_for(primitive: Primitive) -> Rule | None:
    if isinstance(primitive, backend.Elementwise | backend.OnMatrices):
        return _broadcasting
    if isinstance(primitive, backend.Reduction):
        return _over_axes
    return _RULES.get(primitive)


def moved(x: Array, source: int, target: int) -> Array:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return x if source == target else transpose(x, axes=tuple(order))


def _merged(x: Array) -> Array:
    """With its first two axes as one."""
    return reshape(x, shape=(x.shape[0] * x.shape[1], *x.shape[2:]))


def _broadcasting(y: Value, size: int, *xs: Operand) -> Array:
    return y.primitive(*[x.aligned(y.ndim) for x in xs], **y.settings)


def _over_axes(y: Value, size: int, x: Operand) -> Array:
    return y.primitive(x.array, axes=tuple(axis + 1 for axis in y.settings["axes"]))


def _along_axis(y: Value, size: int, *xs: Operand) -> Array:
    axis = backend.normalize_axis(y.settings["axis"], y.ndim) + 1
    return y.primitive(*[x.stacked(size) for x in xs], **y.settings | {"axis": axis})


def _reshape(y: Value, size: int, x: Operand) -> Array:
    return reshape(x.array, shape=(size, *y.shape))


def _transpose(y: Value, size: int, x: Operand) -> Array:
    return transpose(x.array, axes=(0, *[axis + 1 for axis in y.settings["axes"]]))


def _broadcast_to(y: Value, size: int, x: Operand) -> Array:
    return backend.broadcast_to(x.aligned(y.ndim), shape=(size, *y.shape))


def _slice(y: Value, size: int, x: Operand) -> Array:
    return backend.slice(x.array, region=(Span(0, size), *y.settings["region"]))


def _embed(y: Value, size: int, x: Operand) -> Array:
    region = (Span(0, size), *y.settings["region"])
    return backend.embed(x.array, shape=(size, *y.shape), region=region, fill=y.settings["fill"])


def _check(y: Value, size: int, x: Operand, holds: Operand, *details: Operand) -> Array:
    shown = [detail.aligned(y.ndim) for detail in details]
    return backend.check(x.stacked(size), holds.stacked(size), *shown, **y.settings)


def _matmul(y: Value, size: int, a: Operand, b: Operand) -> Array:
    rows, depth, columns = *a.shape[-2:], b.shape[-1]
    if same(depth, 1) and is_float(y.dtype):  # An outer product, as in a sample's weight gradient.
        return backend.multiply(a.aligned(y.ndim), b.aligned(y.ndim))
    # A matrix that the samples share makes one large product, not a small one for each.
    if not b.is_mapped and len(b.shape) == 2:
        left = reshape(a.array, shape=(size * math.prod(a.shape[:-1]), depth))
        return reshape(backend.matmul(left, b.array), shape=(size, *y.shape))
    if not a.is_mapped and y.ndim == 2 and same(columns, 1):
        product = backend.matmul(reshape(b.array, shape=(size, depth)), moved(a.array, 0, 1))
        return reshape(product, shape=(size, rows, 1))
    return _broadcasting(y, size, a, b)


def _on_images(y: Value, size: int, x: Operand, *weights: Operand) -> Array | None:
    """The images of all samples form one batch, if they share the weights."""
    if any(w.is_mapped for w in weights):
        return None
    result = y.primitive(_merged(x.array), *[w.array for w in weights], **y.settings)
    return reshape(result, shape=(size, *y.shape))


def _joined(x: Array, axis: int, indices: Operand) -> tuple[Array, Array]:
    """The samples of x end to end along `axis`, which comes first; and the indices into that."""
    size, length, rank = x.shape[0], x.shape[axis + 1], len(indices.shape)
    starts = backend.multiply(backend.iota(length=size, dtype=int64), length)
    wide = backend.cast(indices.array, dtype=int64)
    return _merged(moved(x, axis + 1, 1)), backend.add(wide, Operand(starts, True).aligned(rank))


def _indexed_axes_first(axis: int, indices: Operand, rank: int) -> Shape:
    """The order that puts the axes of the indices, which start at `axis`, next to the samples'."""
    own = range(axis + 1, axis + 1 + len(indices.shape))
    return (0, *own, *[other for other in range(1, rank) if other not in own])


def _take(y: Value, size: int, x: Operand, indices: Operand) -> Array:
    axis = y.settings["axis"]
    if not indices.is_mapped:
        return backend.take(x.array, indices.array, axis=axis + 1)
    if not x.is_mapped:
        return moved(backend.take(x.array, indices.array, axis=axis), axis, 0)
    taken = backend.take(*_joined(x.array, axis, indices), axis=0)
    order = _indexed_axes_first(axis, indices, taken.ndim)
    return transpose(taken, axes=tuple(map(order.index, range(taken.ndim))))


def _scatter(y: Value, size: int, x: Operand, indices: Operand, updates: Operand) -> Array:
    axis, new = y.settings.get("axis", 0), updates.stacked(size)
    settings = y.settings | {"axis": 0} if "axis" in y.settings else y.settings
    new = transpose(new, axes=_indexed_axes_first(axis, indices, new.ndim))
    result = y.primitive(*_joined(x.stacked(size), axis, indices), new, **settings)
    return moved(reshape(result, shape=(size, y.shape[axis], *result.shape[1:])), 1, axis + 1)


_RULES: dict[Primitive, Rule] = {
    backend.reshape: _reshape,
    backend.transpose: _transpose,
    backend.broadcast_to: _broadcast_to,
    backend.slice: _slice,
    backend.embed: _embed,
    backend.barrier: _broadcasting,
    backend.check: _check,
    backend.matmul: _matmul,
    backend.take: _take,
    backend.scatter: _scatter,
    backend.scatter_reduce: _scatter,
    **dict.fromkeys([backend.concatenate, backend.cumsum], _along_axis),
    **dict.fromkeys([backend.argmax, backend.top_indices], _along_axis),
    **dict.fromkeys([backend.conv, backend.conv_transpose], _on_images),
    **dict.fromkeys([backend.unfold, backend.fold], _on_images),
}
