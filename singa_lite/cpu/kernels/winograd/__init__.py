"""3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

A 4x4 tile of the output is A' [(G w G') * (B' x B)] A, where x is the 6x6 patch under it. Summed
over channels, each of the 36 elementwise products is a matrix product. An item of work keeps its
transformed tiles in cache from start to finish. Images are channels-last, weights filters-last.
"""

from typing import Any

from singa_lite.cpu.kernels import loops
from singa_lite.cpu.kernels.epilogues import Epilogue
from singa_lite.cpu.kernels.products import even_step
from singa_lite.cpu.kernels.tiles import best_tile
from singa_lite.cpu.kernels.winograd import kernels
from singa_lite.cpu.kernels.winograd.kernels import BLOCK, FEW_TILES, READY_PITCH, TILES_PER_PRODUCT
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.views import Sizes, View
from singa_lite.dtypes import float32

_TILES_PER_ITEM = 12
"""With many tiles, this few keep an item's scratch in the L2 cache beside the filters."""


def _tiles(y: Sizes) -> tuple[int, int, int]:
    """For an output (N, M, H, W): the tiles down and across, and how many in all."""
    down, across = -(-y[2] // 4), -(-y[3] // 4)
    return down, across, y[0] * down * across


def pays_off(y: Sizes, channels: int) -> bool:
    """Whether it beats the direct method, counting the transforms and the overhang of tiles."""
    tiles, filters = _tiles(y)[2], y[1]
    direct = 9 * y[0] * y[2] * y[3] * channels * filters
    transforms = 36 * 16 * (tiles * (channels + filters) + channels * filters // 2)
    return 36 * tiles * channels * filters + transforms < 0.75 * direct


def _settings(x: View, y: View, rows: int) -> dict[str, Any]:
    tile = best_tile(rows, min(y.shape[1], BLOCK), float32, dividing=BLOCK)
    return {"tile": tile, "ragged": bool(x.shape[1] % tile.lanes or y.shape[1] % tile.lanes)}


def _images(*views: View) -> list[View]:
    return [view.transpose(0, 2, 3, 1) for view in views]


def _blocks(x: View, y: View) -> tuple[int, int]:
    return -(-x.shape[1] // BLOCK), -(-y.shape[1] // BLOCK)


def convolve(x: View, w: View, y: View, top: int, left: int, then: Epilogue | None) -> list[Launch]:
    """y = conv(x, w), with x padded by `top` and `left`, and elsewhere as far as y needs."""
    down, across, count = _tiles(y.shape)
    per_item = count if count <= FEW_TILES else _TILES_PER_ITEM
    items, (blocks, panels) = -(-count // per_item), _blocks(x, y)
    settings, launches, w = _settings(x, y, per_item), [], w.transpose(2, 3, 1, 0)
    cycles = 1.5 * count * x.shape[1] * y.shape[1]
    if ready := items > 2:  # Then the filters are worth transforming once, ahead of the rest.
        w, source = View.new((panels, blocks, 36 * READY_PITCH), float32), w
        launches.append(
            Launch(kernels.transform_filters, w.shape[:2], [source, w], settings, w.size)
        )
    settings = {**settings, "ready": ready, "epilogue": then.form() if then else None}
    x, y = _images(x, y)
    arguments = [x, w, y, [down, across, top, left], per_item, then.operands() if then else []]
    return [*launches, Launch(kernels.convolve, (items, panels), arguments, settings, cycles)]


def weight_gradient(x: View, w: View, y: View, top: int, left: int) -> list[Launch]:
    down, across, count = _tiles(y.shape)
    blocks, settings, cycles = _blocks(x, y), _settings(x, y, BLOCK), count * w.size / 6
    per_part = even_step(count, max(count * blocks[0] * blocks[1] // 16, 4 * TILES_PER_PRODUCT))
    parts, w = -(-count // per_part), w.transpose(2, 3, 1, 0)
    partial = View.new((parts, *w.shape), float32) if parts > 1 else w.broadcast_to((1, *w.shape))
    x, y = _images(x, y)
    arguments = [x, partial, y, [down, across, top, left], per_part]
    launch = Launch(kernels.weight_gradient, (parts, *blocks), arguments, settings, cycles)
    return [launch, *(loops.add_up(partial, w) if parts > 1 else [])]
