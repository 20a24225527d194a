"""How a panel of b reaches the micro-kernel, which wants a row of vectors for each step of depth.

Every tile of rows reads the whole panel, so it usually pays to copy the panel to dense scratch
memory first. Another number format decodes or interleaves its elements here.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from singa_lite.cpu.kernels.products.micro_kernel import Interval, ReadVector, Tile
from singa_lite.cpu.kernels.products.records import Packing
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.expressions import Expr
from singa_lite.cpu.language.functions import transposed
from singa_lite.cpu.language.kernel import Kernel

PANEL_DEPTH = 768
"""A packed panel of this many rows stays in the L2 cache."""


class Panel(NamedTuple):
    """`width` neighbouring columns of b, which are a tile's width except at the right edge."""

    columns: Buffer
    depths: Buffer
    width: Expr
    vectors: list[Lanes]


class Reader(NamedTuple):
    """Reads a span of a panel's depth, counting steps from the start of the span."""

    read: ReadVector
    read_first: ReadVector | None = None
    """What the first tile of rows must call instead."""
    read_once: ReadVector | None = None
    """What it may call if it is the only tile."""


def _in_place(k: Kernel, tile: Tile, panel: Panel, depth: Interval) -> Reader:
    """For a panel that is dense already, or is read only once."""
    depths = panel.depths.shifted(depth.start).opaque()

    def read(step: Expr, v: int) -> Expr:
        return panel.columns.shifted(depths[step])[panel.vectors[v]]

    return Reader(read)


def _in_passing(k: Kernel, tile: Tile, panel: Panel, depth: Interval) -> Reader:
    """The first tile stores what it reads, so that the copying hides behind its arithmetic."""
    packed, source = _scratch(k, tile, panel), _in_place(k, tile, panel, depth)

    def read_and_pack(step: Expr, v: int) -> Expr:
        vector = packed[step, tile.places()[v]] = source.read(step, v)
        return vector

    return Reader(lambda step, v: packed[step, tile.places()[v]], read_and_pack, source.read)


def _transposed(k: Kernel, tile: Tile, panel: Panel, depth: Interval) -> Reader:
    """For a b whose depth is contiguous. Columns past the panel's width repeat the last one."""
    packed, lanes, steps = _scratch(k, tile, panel), tile.lanes, depth.length
    corner = panel.columns.shifted(depth.start)
    for left in k.range(0, tile.width, lanes):
        columns = [corner.at(k.min(left + i, panel.width - 1)) for i in range(lanes)]
        for step in k.range(0, steps, lanes):
            down = k.first_lanes(step, lanes, steps - step)
            square = [replace(column, shape=(0,), strides=(1,))[down] for column in columns]
            for i, row in enumerate(transposed(square)):
                packed[step + i, Lanes(left, lanes)] = row
    return Reader(lambda step, v: packed[step, tile.places()[v]])


def _scratch(k: Kernel, tile: Tile, panel: Panel) -> Buffer:
    return k.scratch((PANEL_DEPTH + tile.lanes, tile.width), panel.columns.dtype)


PACKINGS: dict[Packing, Callable[[Kernel, Tile, Panel, Interval], Reader]] = {
    "in place": _in_place,
    "in passing": _in_passing,
    "transposed": _transposed,
}
