"""Kernels that walk the middle axis of (before, along, after) in order."""

from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.buffers import Buffer
from singa_lite.cpu.language.expressions import Expr
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.varying import ceil_div
from singa_lite.cpu.runtime.views import View, is_long
from singa_lite.dtypes import int64

MOST_RANKED = 128
"""Each new leader is moved into place one step at a time, so for more a full sort is faster."""


def _cumsum(k: Kernel, x: Buffer, y: Buffer, *, lanes: int) -> None:
    for outer, column in k.parallel():
        at = k.first_lanes(column * lanes, lanes, x.shape[2] - column * lanes)
        total = k.variable(k.value(-0.0, x.dtype, lanes))
        for i in k.range(x.shape[1]):
            total.value += x[outer, i, at]
            y[outer, i, at] = total.value


def cumsum(x: View, y: View) -> list[Launch]:
    lanes = targets.current().lanes(x.dtype) if is_long(x.shape[2]) else 1
    grid = (x.shape[0], ceil_div(x.shape[2], lanes))
    return [Launch(_cumsum, grid, [x, y], {"lanes": lanes}, 4 * x.size // lanes)]


def _top_indices(k: Kernel, x: Buffer, y: Buffer, *, largest: bool) -> None:
    """The leaders so far stay in order. As in a sort, NaN counts as the largest."""
    count = y.shape[1]
    values, places = (k.scratch((MOST_RANKED,), dtype) for dtype in (x.dtype, int64))

    def beats(new: Expr, old: Expr) -> Expr:
        high, low = (new, old) if largest else (old, new)
        return ~(high <= low) & low.equals(low)

    for outer, inner in k.parallel():
        for i in k.range(x.shape[1]):
            new, rank = x[outer, i, inner], k.variable(k.min(i, count - 1))
            with k.when((i < count) | beats(new, values[count - 1])):
                with k.repeat() as go_on_while:
                    go_on_while((here := rank.value) > 0)
                    go_on_while(beats(new, values[here - 1]))
                    values[here], places[here] = values[here - 1], places[here - 1]
                    rank.value = here - 1
                values[rank.value], places[rank.value] = new, i
        for i in k.range(count):
            y[outer, i, inner] = places[i]


def top_indices(x: View, y: View, largest: bool) -> list[Launch]:
    grid = (x.shape[0], x.shape[2])
    return [Launch(_top_indices, grid, [x, y], {"largest": largest}, 4 * x.size + 100 * y.size)]
