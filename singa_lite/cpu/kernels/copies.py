"""Moving elements between layouts. They move as integers, which serves every dtype."""

from dataclasses import replace

import numpy as np

from singa_lite.backend.sizes import same
from singa_lite.cpu.kernels.formulas import Formula, Term
from singa_lite.cpu.kernels.loops import loop
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.buffers import Buffer
from singa_lite.cpu.language.functions import transposed
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.varying import ceil_div, typical
from singa_lite.cpu.runtime.views import View, coalesce

_CLONED_PER_ITEM = 1024
_BANDS_AHEAD = 8


def as_bits(x: View) -> View:
    return replace(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))


def _transposing_copy(k: Kernel, source: Buffer, target: Buffer, *, lanes: int) -> None:
    """The source is contiguous along the last axis but one, and the target along the last."""
    *_, height, width = source.shape
    for *outer, band in k.parallel():
        x, y, top = source.at(*outer), target.at(*outer), band * lanes
        down = k.first_lanes(top, lanes, height - top)
        for left in k.range(0, width, lanes):
            columns = [x[down, k.min(left + i, width - 1)] for i in range(lanes)]
            for i in range(lanes):  # These are more streams than the hardware follows.
                x.at(top + _BANDS_AHEAD * lanes, left + i).prefetch()
            across = k.first_lanes(left, lanes, width - left)
            for i, row in enumerate(transposed(columns)):
                with k.when(top + i < height):
                    y[top + i, across] = row


def copy(source: View, target: View) -> list[Launch]:
    if target.is_empty or (source.storage is target.storage and source.same_places(target)):
        return []
    source, target = (as_bits(x).broadcast_to(target.shape) for x in (source, target))
    bits = target.dtype
    x, y = coalesce([source, target], target.order)
    if y.strides[-1:] == (1,) and 1 in x.strides[:-1]:
        inner, lanes = x.strides.index(1), targets.current().lanes(bits)
        if min(typical(x.shape[inner]), typical(x.shape[-1])) >= lanes // 2:
            axes = [axis for axis in range(x.ndim - 1) if axis != inner] + [inner, -1]
            x, y = x.transpose(*axes), y.transpose(*axes)
            grid = (*x.shape[:-2], ceil_div(x.shape[-2], lanes))
            return [Launch(_transposing_copy, grid, [x, y], {"lanes": lanes}, x.size // 2)]
    return loop(Formula((Term("load", (0,), bits),), (0,)), [source], [target], target)


def _clone(k: Kernel, source: Buffer, target: Buffer, *, lanes: int) -> None:
    with k.when(~source.starts_at(target)):
        for _, first, last in k.runs():
            for at in k.vectors(
                first * _CLONED_PER_ITEM, k.min(last * _CLONED_PER_ITEM, target.shape[0]), lanes
            ):
                target[at] = source[at]


def clone(source: View, target: View) -> Launch:
    """Copy a whole storage, which takes no time if the target has been given the source's place."""
    x, y = (as_bits(view).strided([view.size], [1]) for view in (source, target))
    grid, lanes = [ceil_div(y.size, _CLONED_PER_ITEM)], targets.current().lanes(y.dtype)
    return Launch(
        _clone, grid, [x, y], {"lanes": lanes}, y.size // 4, label="clone", in_place=[(x, y)]
    )


def fill(target: View, value: float) -> list[Launch]:
    return copy(View.constant(value, target.dtype), target)


def contiguous_along(x: View, order: tuple[int, ...], launches: list[Launch]) -> View:
    """x itself if the last axis of `order` is its innermost, and else a copy in that order."""
    if x.strides[order[-1]] == 1:
        return x
    moved = View.new(x.shape, x.dtype, order)
    launches += copy(x, moved)
    return moved


def in_the_order_of(x: View, like: View) -> View:
    """x, or a new place for it if transposing x is faster than a loop that gathers from it."""
    if x.ndim < 2 or not same(x.shape, like.shape) or x.strides[like.order[-1]] in (0, 1):
        return x
    if not 0 < typical(x.size * x.dtype.itemsize) <= typical(x.storage.nbytes):  # It has repeats.
        return x
    turned = View.new(x.shape, x.dtype, like.order)
    return turned if copy(x, turned)[0].kernel is _transposing_copy else x
