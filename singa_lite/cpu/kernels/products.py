"""Planning matrix products: how to cut them up, and the tables that the kernel reads."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from singa_lite.cpu.kernels import copies, loops
from singa_lite.cpu.kernels.epilogues import Epilogue
from singa_lite.cpu.kernels.product_kernel import PANEL_DEPTH, product
from singa_lite.cpu.kernels.tiles import best_tile
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.views import Sizes, View, coalesce
from singa_lite.dtypes import int64

_BLOCK_ROWS = 1024
"""This many rows of a and c stay in the L2 cache while each panel passes over them."""
_ENOUGH_ITEMS, _CACHED_ELEMENTS = 32, 1 << 15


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


def contract(
    a: View, b: View, c: View, batch_rank: int, then: Epilogue | None = None
) -> list[Launch]:
    """c (*batch, *rows, columns) = a (*batch, *rows, *depth) @ b (*batch, *depth, columns)."""
    afterwards = then.alone() if then else []
    if not c.size or not a.size:
        return copies.fill(c, 0) + afterwards
    if b.shape[-1] > 1 and b.strides[-1] != 1 and math.prod(c.shape[batch_rank:-1]) > 16:
        (depth_run,) = coalesce([b], [axis for axis in b.order if batch_rank <= axis < b.ndim - 1])
        if depth_run.strides != (1,):  # Contiguous neither way, so each panel would be gathered.
            moved = View.new(b.shape, b.dtype)
            return copies.copy(b, moved) + contract(a, moved, c, batch_rank, then)
    launch = _Contraction(a, b, c, batch_rank)
    tile, depth = launch.tile, launch.depth
    panels = launch.panels()[:, None]
    # With a small result, the depth is shared out instead, and the parts are added up afterwards.
    items = math.prod(c.shape[:batch_rank]) * len(panels) * -(-launch.height // (16 * tile.rows))
    parts = min(_ENOUGH_ITEMS // items, depth // PANEL_DEPTH)
    if parts < 2:
        return [launch.planned(panels, tile.rows, then=then)]
    partial = View.new((parts, *c.shape), c.dtype, [0, *[axis + 1 for axis in c.order]])
    launch.c = partial.strided(c.shape, partial.strides[1:])
    return [
        launch.planned(launch.panels()[:, None], tile.rows, parts, partial.strides[0]),
        *loops.add_up(partial, c),
        *afterwards,
    ]


def contract_into(a: View, b: View, c: View, tap_rank: int, columns_overlap: bool) -> list[Launch]:
    """c += a @ b for each tap, where within a band the rows and taps of c may coincide.

    a is (batch, images, bands, *rows, depth), b is (batch, *taps, depth, columns), and c is
    (batch, images, bands, *rows, *taps, columns).
    """
    if not c.size or not a.size:
        return []
    b_taps, c_taps = range(1, 1 + tap_rank), range(c.ndim - 1 - tap_rank, c.ndim - 1)
    taps = np.stack([_listed(b, b_taps), _listed(c, c_taps), 0 * _listed(b, b_taps)], axis=-1)
    launch = _Contraction(a, b.transpose(0, -2, -1), c.transpose(*range(c_taps.start), -1), 1)
    panels = launch.panels()[:, None] + taps
    panels = panels.reshape(1, -1, 3) if columns_overlap else panels
    return [launch.planned(panels, math.prod(a.shape[3:-1]), adds=True)]


class _Contraction:
    def __init__(self, a: View, b: View, c: View, batch_rank: int, panel_stride: int = 0) -> None:
        """A b that is packed already has a `panel_stride`, and the strides of one panel."""
        self.a, self.b, self.c, self.panel_stride = a, b, c, panel_stride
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
        in_b = np.arange(len(starts)) * (self.panel_stride or self.tile.width * self.b.strides[-1])
        return np.stack([in_b, starts * self.c.strides[-1], widths], axis=-1)

    def planned(
        self,
        panels: np.ndarray,
        unit: int,
        parts: int = 1,
        part_stride: int = 0,
        adds: bool = False,
        then: Epilogue | None = None,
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
        # In a transposed a, each step is on another cache line, which the next tiles share.
        (a_depth,) = coalesce([a], self.depth_axes[0])
        strided = max(a_depth.strides[-1:], default=0) > 16
        longest, lead = (128, 24) if strided else (PANEL_DEPTH, 2 * tile.rows)
        arguments = [
            [a.strided([0], [1]), b_columns, c_columns],
            View.constant(batches.reshape(-1, 5)),
            [_offsets(a, self.row_axes), _offsets(c, self.row_axes)],
            [_offsets(a, self.depth_axes[0]), _offsets(b, self.depth_axes[1])],
            View.constant(panels),
            [unit, per_block, even_step(-(-self.depth // parts), longest), lead],
            then.operands() if then else [],
        ]
        ragged, packing = bool(c.shape[-1] % tile.width), "rows"
        if b_columns.strides != (1,):
            packing = "transposed" if b_depth.strides == (1,) else "rows"
        elif self.height <= tile.rows or b_depth.strides == (tile.width,):
            packing = "none"
        worth_fetching = (
            tile.vectors > 1 and self.depth >= 24
        )  # Else asking costs more than it saves.
        settings = {
            "tile": tile,
            "ragged": ragged,
            "packing": packing,
            "adds": adds,
            "fetches": "a" * (a.size > _CACHED_ELEMENTS and worth_fetching)
            + "b" * (b.size > _CACHED_ELEMENTS and packing != "none")
            + "c" * (c.size > 4 * _CACHED_ELEMENTS and worth_fetching and not adds),
            "epilogue": then.form() if then else None,
        }
        # An item that starts part-way down a panel has to pack it again.
        grain = per_block if math.prod(grid[:3]) >= _ENOUGH_ITEMS // 4 else 1
        return Launch(
            product, grid, arguments, settings, products * (1 + 6 / self.height) / 2, grain
        )


def matmul(a: View, b: View, c: View, then: Epilogue | None = None) -> list[Launch]:
    """NumPy's a @ b. Leading axes along which b does not change count as rows."""
    lead = c.shape[:-2]
    if c.shape[-2] > 1 and c.strides[-2] == 1:  # Vectors run along c's columns: (b' @ a')' it is.
        a, b, c = (x.transpose(*range(x.ndim - 2), -1, -2) for x in (b, a, c))
    a, b = a.broadcast_to((*lead, *a.shape[-2:])), b.broadcast_to((*lead, *b.shape[-2:]))
    batch = [axis for axis in range(len(lead)) if b.strides[axis]]
    order = [*batch, *[axis for axis in range(len(lead)) if axis not in batch], -2, -1]
    return contract(
        a.transpose(*order), b.transpose(*batch, -2, -1), c.transpose(*order), len(batch), then
    )


def panel_width(c: View) -> int:
    return best_tile(c.shape[0], c.shape[1], c.dtype).width


def packed(b: View, width: int) -> tuple[View, list[Launch]]:
    """A matrix as dense (panels, depth, width), which products can then read in place."""
    depth, columns = b.shape
    whole, rest = divmod(columns, width)
    result, launches = View.new((whole + bool(rest), depth, width), b.dtype), list[Launch]()
    for first, count, span in (0, whole, width), (whole, 1, rest):
        if count * span:
            source = b.along(1, range(first * width, first * width + count * span)).split(1, count)
            target = result.slice([range(first, first + count), range(depth), range(span)])
            launches += copies.copy(source.transpose(1, 0, 2), target)
    return result, launches


def matmul_packed(a: View, panels: View, c: View) -> list[Launch]:
    b = panels.strided((a.shape[1], c.shape[1]), panels.strides[1:])
    launch = _Contraction(a, b, c, 0, panels.strides[0])
    return [launch.planned(launch.panels()[:, None], launch.tile.rows)]
