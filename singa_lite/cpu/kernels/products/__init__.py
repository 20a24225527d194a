"""Planning matrix products: how to cut them up, and which variant of the kernel suits them.

The kernel is a `schedule` of loops around a `packing` of b and a `micro_kernel`. `records` holds
what the planner tells it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from singa_lite.backend.sizes import Dim, Size, larger, same, smaller
from singa_lite.cpu.kernels import copies, loops
from singa_lite.cpu.kernels.epilogues import Epilogue
from singa_lite.cpu.kernels.offsets import offsets
from singa_lite.cpu.kernels.products.micro_kernel import best_tile
from singa_lite.cpu.kernels.products.packing import PANEL_DEPTH
from singa_lite.cpu.kernels.products.records import (
    Blocking,
    Left,
    Packing,
    Result,
    Right,
    Taps,
    Variant,
)
from singa_lite.cpu.kernels.products.schedule import product
from singa_lite.cpu.runtime.launch import Launch, either
from singa_lite.cpu.runtime.varying import at_least, ceil_div, even_step, is_multiple, typical
from singa_lite.cpu.runtime.views import View, coalesce, is_long

_BLOCK_ROWS = 1024
"""This many rows of a and c stay in the L2 cache while each panel passes over them."""
_ENOUGH_ITEMS, _FEW_ROWS, _CACHED_ELEMENTS = 32, 128, 1 << 15


def contract(
    a: View, b: View, c: View, batch_rank: int, then: Epilogue | None = None
) -> list[Launch]:
    """c (*batch, *rows, columns) = a (*batch, *rows, *depth) @ b (*batch, *depth, columns)."""
    if not c.size or not a.size:
        return copies.fill(c, 0) + (then.alone() if then else [])
    whole = _Contraction(a, b, c, batch_rank)
    if whole.would_gather():
        moved = View.new(b.shape, b.dtype)
        return copies.copy(b, moved) + contract(a, moved, c, batch_rank, then)
    # With a small result, the depth is shared out instead, and the parts are added up afterwards.
    items = whole.batches * whole.panels * ceil_div(whole.height, 16 * whole.tile.rows)
    if 2 * typical(items) > _ENOUGH_ITEMS:
        return [whole.launch(then=then)]
    parts = larger(smaller(_ENOUGH_ITEMS // larger(items, 1), whole.depth // PANEL_DEPTH), 1)

    def in_parts() -> list[Launch]:
        partial = View.new((parts, *c.shape), c.dtype, [0, *[axis + 1 for axis in c.order]])
        first = replace(whole, c=partial.strided(c.shape, partial.strides[1:]))
        launch = first.launch(parts=parts, part_stride=partial.strides[0])
        return [launch, *loops.add_up(partial, c), *(then.alone() if then else [])]

    return either(at_least(parts, 2), in_parts, lambda: [whole.launch(then=then)])


def contract_into(a: View, b: View, c: View, tap_rank: int, columns_overlap: bool) -> list[Launch]:
    """c += a @ b for each tap, where within a band the rows and taps of c may coincide.

    a is (batch, images, bands, *rows, depth), b is (batch, *taps, depth, columns), and c is
    (batch, images, bands, *rows, *taps, columns).
    """
    if c.is_empty or a.is_empty:
        return []
    b_taps, c_taps = range(1, 1 + tap_rank), range(c.ndim - 1 - tap_rank, c.ndim - 1)
    one_tap = _Contraction(a, b.transpose(0, -2, -1), c.transpose(*range(c_taps.start), -1), 1)
    launch = one_tap.launch(
        rows_per_item=larger(math.prod(a.shape[3:-1]), 1),
        panels_per_item=one_tap.panels if columns_overlap else 1,
        taps=Taps(offsets(b, b_taps), offsets(c, c_taps)),
    )
    return [launch]


@dataclass
class _Contraction:
    """The views of `contract`. A b that is packed already has the strides of one panel."""

    a: View
    b: View
    c: View
    batch_rank: int
    panel_stride: Dim | None = None

    def __post_init__(self) -> None:
        b, c, rank = self.b, self.c, self.batch_rank
        # The depth may be walked in any order. b's own makes it cheapest to pack.
        self.b_depth_axes = [axis for axis in b.order if rank <= axis < b.ndim - 1]
        self.a_depth_axes = [c.ndim - 1 + axis - rank for axis in self.b_depth_axes]
        (self.b_depth,) = coalesce([b], self.b_depth_axes)
        self.batches, self.height = math.prod(c.shape[:rank]), math.prod(c.shape[rank:-1])
        self.depth = self.b_depth.size
        self.tile = best_tile(self.height, c.shape[-1], c.dtype)
        self.panels = ceil_div(c.shape[-1], self.tile.width)

    def would_gather(self) -> bool:
        """Whether b is contiguous neither way, and is read often enough for that to matter."""
        scattered = _columns(self.b).strides != (1,) and self.b_depth.strides != (1,)
        return scattered and (isinstance(self.height, Size) or self.height > 16)

    def launch(
        self,
        *,
        rows_per_item: Dim | None = None,
        panels_per_item: Dim = 1,
        parts: Dim = 1,
        part_stride: Dim = 0,
        taps: Taps[View] | None = None,
        then: Epilogue | None = None,
    ) -> Launch:
        a, b, c, tile = self.a, self.b, self.c, self.tile
        rows_per_item = tile.rows if rows_per_item is None else rows_per_item
        row_items = ceil_div(self.height, rows_per_item)
        per_block = even_step(row_items, larger(_BLOCK_ROWS // rows_per_item, 1))
        groups = self.panels // panels_per_item
        grid = (self.batches, parts, ceil_div(row_items, per_block), groups, per_block)
        # An item that starts part-way down a panel has to pack it again.
        plenty = at_least(math.prod(grid[:-1]), _ENOUGH_ITEMS // 4)
        grain = larger(plenty * per_block, 1)

        # In a transposed a, each step is on another cache line, which the next tiles share.
        (a_depth,) = coalesce([a], self.a_depth_axes)
        strided = a_depth.ndim > 0 and typical(a_depth.strides[-1]) > 16
        longest, rows_ahead = (128, 24) if strided else (PANEL_DEPTH, 2 * tile.rows)
        depth_step = even_step(ceil_div(self.depth, parts), longest)

        batch, rows = range(self.batch_rank), range(self.batch_rank, c.ndim - 1)
        panel_stride = (
            tile.width * b.strides[-1] if self.panel_stride is None else self.panel_stride
        )
        arguments = [
            Left(
                a.strided([0], [1]),
                offsets(a, batch),
                offsets(a, rows),
                offsets(a, self.a_depth_axes),
            ),
            Right(_columns(b), offsets(b, batch), offsets(b, self.b_depth_axes), panel_stride),
            Result(_columns(c), offsets(c, batch), offsets(c, rows), part_stride),
            taps,
            Blocking(rows_per_item, panels_per_item, depth_step, rows_ahead),
            then.operands() if then else [],
        ]
        packing, ragged = self._packing(), not is_multiple(c.shape[-1], tile.width)
        prefetched = self._prefetched(packing, adds=taps is not None)
        # No tile fits every number of rows, which matters where they may be few.
        half_tiles = isinstance(self.height, Size) and typical(self.height) <= _FEW_ROWS
        variant = Variant(
            tile, ragged, half_tiles, packing, prefetched, then.compiled() if then else None
        )
        # Two vector products take a cycle, and packing costs about as much as six more rows.
        vectors = self.panels * tile.vectors * (taps.in_b.size if taps else 1)
        cycles = self.batches * (self.height + 6) * self.depth * vectors // 2
        return Launch(product, grid, arguments, {"variant": variant}, cycles, grain)

    def _packing(self) -> Packing:
        if _columns(self.b).strides != (1,):
            return "transposed" if self.b_depth.strides == (1,) else "in passing"
        read_once = not isinstance(self.height, Size) and self.height <= self.tile.rows
        dense = same(self.b_depth.strides, (self.tile.width,))
        return "in place" if read_once or dense else "in passing"

    def _prefetched(self, packing: Packing, adds: bool) -> str:
        # With less arithmetic than this, asking for memory costs more than it saves.
        busy = self.tile.vectors > 1 and typical(self.depth) >= 24
        wanted = {
            "a": busy and typical(self.a.size) > _CACHED_ELEMENTS,
            "b": packing != "in place" and typical(self.b.size) > _CACHED_ELEMENTS,
            "c": busy and not adds and typical(self.c.size) > 4 * _CACHED_ELEMENTS,
        }
        return "".join(name for name in wanted if wanted[name])


def _columns(matrix: View) -> View:
    return matrix.transpose(-1) if is_long(matrix.shape[-1]) else matrix.strided([1], [1])


def matmul(a: View, b: View, c: View, then: Epilogue | None = None) -> list[Launch]:
    """NumPy's a @ b. Leading axes along which b does not change count as rows."""
    lead = c.shape[:-2]
    # Vectors run along the columns of c, so a c that is transposed is computed as b' @ a'.
    if is_long(c.shape[-2]) and c.strides[-2] == 1:
        a, b, c = (x.transpose(*range(x.ndim - 2), -1, -2) for x in (b, a, c))
    a, b = a.broadcast_to((*lead, *a.shape[-2:])), b.broadcast_to((*lead, *b.shape[-2:]))
    batch = [axis for axis in range(len(lead)) if not same(b.strides[axis], 0)]
    order = [*batch, *[axis for axis in range(len(lead)) if axis not in batch], -2, -1]
    return contract(
        a.transpose(*order), b.transpose(*batch, -2, -1), c.transpose(*order), len(batch), then
    )


def panel_width(c: View) -> int:
    return best_tile(c.shape[0], c.shape[1], c.dtype).width


def packed(b: View, width: int) -> tuple[View, list[Launch]]:
    """A matrix as dense (panels, depth, width), which products can then read in place."""
    depth, columns = b.shape
    whole, rest = columns // width, columns % width
    result, launches = View.new((ceil_div(columns, width), depth, width), b.dtype), list[Launch]()
    for first, count, span in (0, whole, width), (whole, 1, rest):
        source = b.along(1, first * width, count * span).split(1, count, span)
        target = result.along(0, first, count).along(2, 0, span)
        launches += copies.copy(source.transpose(1, 0, 2), target)
    return result, launches


def matmul_packed(a: View, panels: View, c: View) -> list[Launch]:
    b = panels.strided((a.shape[1], c.shape[1]), panels.strides[1:])
    return [_Contraction(a, b, c, 0, panels.strides[0]).launch()]
