"""Moving elements between layouts. They move as integers, which serves every dtype."""

from dataclasses import replace

import numpy as np

from singa_lite.cpu.kernels.formulas import Formula, Step
from singa_lite.cpu.kernels.loops import loop
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.functions import transposed
from singa_lite.cpu.language.kernel import Buffer, Kernel
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.views import View, coalesce


def _transposing_copy(k: Kernel, source: Buffer, target: Buffer, *, lanes: int) -> None:
    """The source is contiguous along the last axis but one, and the target along the last."""
    *_, height, width = source.shape
    for *outer, band in k.parallel():
        x, y, top = source.at(*outer), target.at(*outer), band * lanes
        down = k.first_lanes(top, lanes, height - top)
        for left in k.range(0, width, lanes):
            columns = [x[down, k.min(left + i, width - 1)] for i in range(lanes)]
            across = k.first_lanes(left, lanes, width - left)
            for i, row in enumerate(transposed(columns)):
                with k.when(top + i < height):
                    y[top + i, across] = row


def copy(source: View, target: View) -> list[Launch]:
    if source.block is target.block and source.same_places(target):
        return []
    bits = np.dtype(f"i{target.dtype.itemsize}")
    source, target = (replace(x, dtype=bits).broadcast_to(target.shape) for x in (source, target))
    x, y = coalesce([source, target], target.order)
    if y.strides[-1:] == (1,) and 1 in x.strides[:-1]:
        inner, lanes = x.strides.index(1), targets.current().lanes(bits)
        if min(x.shape[inner], x.shape[-1]) >= lanes // 2:
            axes = [axis for axis in range(x.ndim - 1) if axis != inner] + [inner, -1]
            x, y = x.transpose(*axes), y.transpose(*axes)
            grid = (*x.shape[:-2], -(-x.shape[-2] // lanes))
            return [Launch(_transposing_copy, grid, [x, y], {"lanes": lanes}, x.size / 2)]
    return loop(Formula((Step("load", (0,), bits),), (0,)), [source], [target], target)


def fill(target: View, value: float) -> list[Launch]:
    return copy(View.constant(value, target.dtype), target)


def contiguous_along(x: View, order: tuple[int, ...], launches: list[Launch]) -> View:
    """x itself if the last axis of `order` is its innermost, and else a copy in that order."""
    if x.strides[order[-1]] == 1:
        return x
    moved = View.new(x.shape, x.dtype, order)
    launches += copy(x, moved)
    return moved


def with_the_grain(x: View, like: View) -> View:
    """x, or a new place for it if a loop in the order of `like` had better not gather from x."""
    is_whole = x.shape == like.shape and 0 < x.size * x.dtype.itemsize <= x.block.nbytes
    if not is_whole or x.ndim < 2 or x.strides[like.order[-1]] in (0, 1):
        return x
    turned = View.new(x.shape, x.dtype, like.order)
    return turned if copy(x, turned)[0].kernel is _transposing_copy else x
