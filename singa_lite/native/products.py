"""Matrix products: one register tile, and the loops around it.

Rows and depth may each span several axes of any strides. The kernel finds them through tables of
offsets, so the same code multiplies transposed matrices, attention heads and image patches.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from singa_lite.dtypes import DType, int64
from singa_lite.native import copies, loops
from singa_lite.native import target as targets
from singa_lite.native.functions import fma, transposed
from singa_lite.native.language import Buffer, Index, Kernel, Lanes
from singa_lite.native.launch import Launch
from singa_lite.native.values import Value
from singa_lite.native.views import Sizes, View, coalesce

_PANEL_DEPTH = 768
"""A packed panel of this many rows stays in the L2 cache."""
_BLOCK_ROWS = 1024
"""So do this many rows of the other two matrices, while each panel passes over them."""
_ENOUGH_ITEMS = 32


class Tile(NamedTuple):
    """The block of the result that registers hold: `rows` by `vectors` of `lanes` each."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def best_tile(rows: int, columns: int, dtype: DType, dividing: int = 0) -> Tile:
    """The tile that wastes least on the edges of the result, and then loads least per product."""
    target = targets.current()
    lanes = target.lanes(dtype)
    tiles = [
        Tile(height, vectors, lanes)
        for vectors in range(1, 5)
        for height in range(min(rows, 4), min(rows, 8) + 1)
        if (height + 1) * vectors < target.registers and not dividing % (vectors * lanes)
    ]

    def cycles(tile: Tile) -> float:
        count = -(-rows // tile.rows) * -(-columns // tile.width)
        return count * (max(tile.rows * tile.vectors, 8) + (tile.rows + tile.vectors) / 2)

    return min(tiles, key=cycles)


def tile_product(
    k: Kernel,
    tile: Tile,
    dtype: DType,
    depth: Index,
    left: Callable[[int, Value], Value],
    right: Callable[[Value, int], Value],
) -> list[list[Value]]:
    """result[row][v] = the sum over p of left(row, p) * right(p, v), a number times a vector."""
    zero = k.value(0, dtype, tile.lanes)
    sums = [[k.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]
    for p in k.range(depth):
        vectors = [right(p, v) for v in range(tile.vectors)]
        for row, totals in enumerate(sums):
            number = left(row, p).spread(tile.lanes)
            for total, vector in zip(totals, vectors):
                total.value = fma(number, vector, total.value)
    return [[total.value for total in totals] for totals in sums]


def _pack(
    k: Kernel, b: Buffer, offsets: Buffer, depth: Value, columns: list[Lanes], to: Buffer
) -> None:
    lanes = columns[0].count
    for p in k.range(depth):
        for v, at in enumerate(columns):
            to[p, Lanes(v * lanes, lanes)] = b.shifted(offsets[p])[at]


def _pack_transposed(
    k: Kernel, b: Buffer, depth: Value, width: Value, to: Buffer, lanes: int
) -> None:
    """For a b whose depth is contiguous. Columns past `width` repeat the last one."""
    for left in k.range(0, to.shape[1], lanes):
        starts = [b.at(k.min(left + i, width - 1)) for i in range(lanes)]
        for p in k.range(0, depth, lanes):
            along = k.first_lanes(p, lanes, depth - p)
            block = [Buffer(k, start.address, b.dtype, (0,), (1,))[along] for start in starts]
            for i, row in enumerate(transposed(block)):
                to[p + i, Lanes(left, lanes)] = row


def product(
    k: Kernel,
    matrices: list[Buffer],
    batches: Buffer,
    rows: list[Buffer],
    depths: list[Buffer],
    panels: Buffer,
    sizes: list[Value],
    *,
    tile: Tile,
    ragged: bool,
    packing: str,
    adds: bool,
) -> None:
    """c = a @ b, or with `adds` c += a @ b.

    `batches` lists where a, b and c start, and the range of depth to cover. `panels[i]` lists the
    (offset in b, offset in c, width) of the column panels that one item does in turn. `packing`
    is how a panel of b reaches scratch memory: "rows", "transposed", or "none" to read it in place.
    """
    unit, units_per_block, depth_step = sizes
    packed = k.scratch((_PANEL_DEPTH + tile.lanes, tile.width), matrices[0].dtype)
    height = rows[0].shape[0]

    def vector(step: Value, v: int) -> Value:
        if packing == "none":
            return b_panel.shifted(depths[1][p + step])[columns[v]]
        return packed[step, Lanes(v * tile.lanes, tile.lanes)]

    def panel_pass(a: Buffer, c: Buffer, offsets: Buffer, depth: Value, adding: Value) -> None:
        for top in k.range(first_row, last_row, tile.rows):
            # Rows past the end repeat the last one, and are not stored.
            numbers = [k.min(top + row, last_row - 1) for row in range(tile.rows)]
            starts = [a.shifted(rows[0][number]) for number in numbers]
            sums = tile_product(
                k,
                tile,
                a.dtype,
                depth,
                lambda row, p, starts=starts: starts[row][offsets[p]],  # type: ignore[misc]
                vector,
            )
            for wanted in [True] if adds else [True, False]:
                with k.when(adding.equals(wanted)):
                    for row, totals in enumerate(sums):
                        with k.when(top + row < last_row):
                            target = c.shifted(rows[1][top + row])
                            for at, total in zip(columns, totals):
                                target[at] = target[at] + total if wanted else total

    for (batch, block, group), first, last in k.runs():
        first_row = (block * units_per_block + first) * unit
        last_row = k.min(first_row + (last - first) * unit, height)
        a, b, c = (matrix.shifted(batches[batch, i]) for i, matrix in enumerate(matrices))
        begin, end = batches[batch, 3], batches[batch, 4]
        for panel in k.range(k.where(first_row < last_row, panels.shape[1], 0)):
            b_panel, c_panel = (
                b.shifted(panels[group, panel, 0]),
                c.shifted(panels[group, panel, 1]),
            )
            width, starts = panels[group, panel, 2], range(0, tile.width, tile.lanes)
            columns = [
                k.first_lanes(start, tile.lanes, width - start)
                if ragged
                else Lanes(start, tile.lanes)
                for start in starts
            ]
            for p in k.range(begin, end, depth_step):
                depth = k.min(depth_step, end - p)
                if packing == "transposed":
                    _pack_transposed(k, b_panel.shifted(p), depth, width, packed, tile.lanes)
                elif packing == "rows":
                    _pack(k, b_panel, depths[1].shifted(p), depth, columns, packed)
                panel_pass(a, c_panel, depths[0].shifted(p), depth, (p > begin) | adds)


@lru_cache(maxsize=256)
def _table(shape: Sizes, strides: Sizes) -> View:
    offsets = np.zeros(1, int64)
    for n, stride in zip(shape, strides):
        offsets = np.add.outer(offsets, np.arange(n) * stride).ravel()
    return View.constant(offsets)


def _offsets(view: View, axes: Sequence[int]) -> View:
    """The offset of every position along `axes`, in row-major order."""
    (part,) = coalesce([view], axes)
    return _table(part.shape, part.strides)


def _listed(view: View, axes: Sequence[int]) -> np.ndarray:
    return np.asarray(_offsets(view, axes).block.contents)


def even_step(length: int, most: int) -> int:
    return -(-length // -(-length // most))


def contract(a: View, b: View, c: View, batch_rank: int) -> list[Launch]:
    """c (*batch, *rows, columns) = a (*batch, *rows, *depth) @ b (*batch, *depth, columns)."""
    if not c.size or not a.size:
        return copies.fill(c, 0)
    launch = _Contraction(a, b, c, batch_rank)
    tile, depth = launch.tile, launch.depth
    panels = launch.panels()[:, None]
    # With a small result, the depth is shared out instead, and the parts are added up afterwards.
    items = math.prod(c.shape[:batch_rank]) * len(panels) * -(-launch.height // (16 * tile.rows))
    parts = min(_ENOUGH_ITEMS // items, depth // _PANEL_DEPTH)
    if parts < 2:
        return [launch.planned(panels, tile.rows)]
    partial = View.new((parts, *c.shape), c.dtype, [0, *[axis + 1 for axis in c.order]])
    launch.c = partial.strided(c.shape, partial.strides[1:])
    return [
        launch.planned(launch.panels()[:, None], tile.rows, parts, partial.strides[0]),
        *loops.add_up(partial, c),
    ]


def contract_into(a: View, b: View, c: View, tap_rank: int, columns_overlap: bool) -> list[Launch]:
    """c += a @ b for each tap, where within an image the rows and taps of c may coincide.

    a is (batch, images, *rows, depth), b is (batch, *taps, depth, columns), and c is
    (batch, images, *rows, *taps, columns).
    """
    if not c.size or not a.size:
        return []
    b_taps, c_taps = range(1, 1 + tap_rank), range(c.ndim - 1 - tap_rank, c.ndim - 1)
    taps = np.stack([_listed(b, b_taps), _listed(c, c_taps), 0 * _listed(b, b_taps)], axis=-1)
    launch = _Contraction(a, b.transpose(0, -2, -1), c.transpose(*range(c_taps[0]), -1), 1)
    panels = launch.panels()[:, None] + taps
    panels = panels.reshape(1, -1, 3) if columns_overlap else panels
    return [launch.planned(panels, launch.height // a.shape[1], adds=True)]


class _Contraction:
    def __init__(self, a: View, b: View, c: View, batch_rank: int) -> None:
        self.a, self.b, self.c = a, b, c
        self.batch_axes, self.row_axes = range(batch_rank), range(batch_rank, c.ndim - 1)
        # The depth may be walked in any order. b's own makes it cheapest to pack.
        order = [axis - batch_rank for axis in b.order if batch_rank <= axis < b.ndim - 1]
        self.depth_axes = [c.ndim - 1 + i for i in order], [batch_rank + i for i in order]
        self.height = math.prod(c.shape[batch_rank:-1])
        self.depth = math.prod(b.shape[batch_rank:-1])
        self.tile = best_tile(self.height, c.shape[-1], c.dtype)

    def panels(self) -> np.ndarray:
        starts = np.arange(0, self.c.shape[-1], self.tile.width)
        widths = np.minimum(self.c.shape[-1] - starts, self.tile.width)
        return np.stack([starts * self.b.strides[-1], starts * self.c.strides[-1], widths], axis=-1)

    def planned(
        self,
        panels: np.ndarray,
        unit: int,
        parts: int = 1,
        part_stride: int = 0,
        adds: bool = False,
    ) -> Launch:
        """`unit` rows are the least that one item does."""
        a, b, c, tile = self.a, self.b, self.c, self.tile
        starts = np.stack([_listed(x, self.batch_axes) for x in (a, b, c)], axis=-1)
        bounds = np.arange(parts + 1) * self.depth // parts
        batches = np.zeros((len(starts), parts, 5), int64)
        batches[..., :3] = starts[:, None]
        batches[..., 2] += np.arange(parts) * part_stride
        batches[..., 3], batches[..., 4] = bounds[:-1], bounds[1:]

        units = -(-self.height // unit)
        per_block = even_step(units, max(_BLOCK_ROWS // unit, 1))
        grid = (len(starts) * parts, -(-units // per_block), len(panels), per_block)
        (b_depth,) = coalesce([b], self.depth_axes[1])
        b_columns, c_columns = (
            x.transpose(-1) if x.shape[-1] > 1 else x.strided([1], [1]) for x in (b, c)
        )
        products = len(starts) * self.height * self.depth * panels[..., 0].size * tile.vectors
        arguments = [
            [a.strided([0], [1]), b_columns, c_columns],
            View.constant(batches.reshape(-1, 5)),
            [_offsets(a, self.row_axes), _offsets(c, self.row_axes)],
            [_offsets(a, self.depth_axes[0]), _offsets(b, self.depth_axes[1])],
            View.constant(panels),
            [unit, per_block, even_step(-(-self.depth // parts), _PANEL_DEPTH)],
        ]
        ragged, packing = bool(c.shape[-1] % tile.width), "rows"
        if b_columns.strides != (1,):
            packing = "transposed" if b_depth.strides == (1,) else "rows"
        elif self.height <= tile.rows or (b_depth.strides == (tile.width,) and not ragged):
            packing = "none"
        settings = {"tile": tile, "ragged": ragged, "packing": packing, "adds": adds}
        # An item that starts part-way down a panel has to pack it again.
        grain = per_block if math.prod(grid[:3]) >= _ENOUGH_ITEMS // 4 else 1
        return Launch(
            product, grid, arguments, settings, products * (1 + 6 / self.height) / 2, grain
        )


def matmul(a: View, b: View, c: View) -> list[Launch]:
    """NumPy's a @ b. Leading axes along which b does not change count as rows."""
    lead = c.shape[:-2]
    if c.shape[-2] > 1 and c.strides[-2] == 1:  # Vectors run along c's columns: (b' @ a')' it is.
        a, b, c = (x.transpose(*range(x.ndim - 2), -1, -2) for x in (b, a, c))
    a, b = a.broadcast_to((*lead, *a.shape[-2:])), b.broadcast_to((*lead, *b.shape[-2:]))
    batch = [axis for axis in range(len(lead)) if b.strides[axis]]
    order = [*batch, *[axis for axis in range(len(lead)) if axis not in batch], -2, -1]
    return contract(
        a.transpose(*order), b.transpose(*batch, -2, -1), c.transpose(*order), len(batch)
    )


def _panel_width(b: View) -> int:
    return best_tile(_BLOCK_ROWS, _BLOCK_ROWS, b.dtype).width


def can_pack(b: View) -> bool:
    return b.size > 0 and b.shape[1] % _panel_width(b) == 0


def packed(b: View) -> tuple[View, list[Launch]]:
    """A matrix as dense (panels, depth, width), which products can then read in place."""
    panels = b.split(1, b.shape[1] // _panel_width(b)).transpose(1, 0, 2)
    result = View.new(panels.shape, b.dtype)
    return result, copies.copy(panels, result)


def matmul_packed(a: View, b: View, c: View) -> list[Launch]:
    return matmul(a, b, c.split(1, b.shape[0]).transpose(1, 0, 2))
