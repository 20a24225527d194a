"""3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

A 4x4 tile of the output is A' [(G w G') * (B' x B)] A, where x is the 6x6 patch under it. Summed
over channels, each of the 36 elementwise products is a matrix product. An item of work keeps its
transformed tiles in cache from start to finish. Images are channels-last, weights filters-last.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from singa_lite.dtypes import float32
from singa_lite.native import loops
from singa_lite.native.epilogues import Epilogue, Form
from singa_lite.native.functions import fma
from singa_lite.native.language import Buffer, Index, Kernel, Lanes
from singa_lite.native.launch import Launch
from singa_lite.native.products import even_step
from singa_lite.native.tiles import Tile, best_tile, tile_product
from singa_lite.native.values import Value
from singa_lite.native.views import Sizes, View

_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
"""With infinity. They round several times less than the usual 0, 1, -1, 2, -2."""
_BLOCK = 64
"""How many channels, and how many filters, go through the products together."""
_FEW_TILES, _TILES_PER_ITEM, _TILES_PER_PRODUCT = 36, 12, 32
"""Up to the first, one item takes all the tiles. The others keep scratch within the L2 cache."""
_READY_PITCH = _BLOCK * _BLOCK + 16


def _evaluation(terms: int) -> np.ndarray:
    """Takes a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INTERPOLATION = np.linalg.inv(_evaluation(6)).T.round(12)
_SCALES = np.array([row[row.nonzero()[0][-1]] for row in _INTERPOLATION])[:, None]
_PATCH, _FILTER, _TILE = _INTERPOLATION / _SCALES, _evaluation(3) * _SCALES, _evaluation(4)

Grid = list[list[Value]]


def _dot(weights: Sequence[float], xs: Sequence[Value]) -> Value:
    terms = sorted([(w, x) for w, x in zip(weights, xs) if w], key=lambda term: term[0] != 1)
    total: Value = terms[0][1] * terms[0][0]
    for weight, x in terms[1:]:
        total = fma(x, weight, total)
    return total


def _to_points(matrix: np.ndarray, xs: Sequence[Value]) -> list[Value]:
    """matrix @ xs. The rows for opposite points differ only in the sign of alternate terms."""
    ys = [_dot(matrix[0], xs)]
    for plus, minus in matrix[1:3], matrix[3:5]:
        same, opposite = _dot((plus + minus) / 2, xs), _dot((plus - minus) / 2, xs)
        ys += [same + opposite, same - opposite]
    return [*ys, _dot(matrix[5], xs)]


def _from_points(matrix: np.ndarray, xs: Sequence[Value]) -> list[Value]:
    """The transpose of `_to_points`."""
    pairs = [[xs[i] + xs[i + 1] for i in (1, 3)], [xs[i] - xs[i + 1] for i in (1, 3)]]
    return [
        _dot(column[[0, 1, 3, 5]], [xs[0], *pairs[power % 2], xs[5]])
        for power, column in enumerate(matrix.T)
    ]


def _transform(
    direction: Callable[[np.ndarray, Sequence[Value]], list[Value]],
    matrix: np.ndarray,
    load: Callable[[int, int], Value],
) -> Iterator[tuple[int, int, Value]]:
    """Apply `matrix` down the columns and then along the rows, giving each (row, column, value)."""
    size = range(matrix.shape[direction is _to_points])
    columns = [direction(matrix, [load(i, j) for i in size]) for j in size]
    for i, row in enumerate(zip(*columns)):
        yield from ((i, j, value) for j, value in enumerate(direction(matrix, row)))


class _Writer:
    """The pieces that the kernels share."""

    def __init__(self, k: Kernel, tile: Tile, ragged: bool) -> None:
        self.k, self.tile, self.ragged = k, tile, ragged
        self.zeros, self.discarded = (k.scratch((_BLOCK,), float32) for _ in range(2))
        for at in k.vectors(0, _BLOCK, tile.lanes, ragged=False):
            self.zeros[at] = 0

    def planes(self, rows: int) -> Buffer:
        """(36, rows, _BLOCK). The planes are a line out of step, or they would share cache sets."""
        pitch = rows * _BLOCK + 16
        start = self.k.scratch((36, pitch), float32)
        return Buffer(self.k, start.address, float32, (36, rows, _BLOCK), (pitch, _BLOCK, 1))

    def vectors(self, count: Value) -> Iterator[tuple[Lanes, Lanes]]:
        """Over `count` channels: the index for an image or the weights, and the one for scratch."""
        lanes = self.tile.lanes
        for i in self.k.range(0, count, lanes):
            whole = Lanes(i, lanes)
            yield self.k.first_lanes(i, lanes, count - i) if self.ragged else whole, whole

    @staticmethod
    def corner(tiles: Sequence[Value], number: Value) -> tuple[Value, Value, Value]:
        """The sample, row and column at which tile `number` starts."""
        down, across, top, left = tiles
        return (
            number // (down * across),
            number // across % down * 4 - top,
            number % across * 4 - left,
        )

    def pixels(
        self, image: Buffer, tiles: Sequence[Value], number: Value, size: int, outside: Buffer
    ) -> list[list[Buffer]]:
        """The size x size pixels of tile `number`. `outside` stands for those off the image."""
        n, top, left = self.corner(tiles, number)
        sample = image.at(n)

        def pixel(row: Value, column: Value) -> Buffer:
            inside = (row >= 0) & (row < image.shape[1]) & (column >= 0) & (column < image.shape[2])
            return sample.at(row, column).or_else(inside, outside)

        return [[pixel(top + i, left + j) for j in range(size)] for i in range(size)]

    def read_tiles(
        self, image: Buffer, tiles: Sequence[Value], first: Value, count: Value, width: Value,
        matrix: np.ndarray, to: Buffer,
    ) -> None:  # fmt: skip
        for t in self.k.range(count):
            pixels = self.pixels(image, tiles, first + t, matrix.shape[1], self.zeros)
            for at, slot in self.vectors(width):
                for i, j, value in _transform(_to_points, matrix, _loader(pixels, at)):
                    to[6 * i + j, t, slot] = value

    def read_filters(self, w: Buffer, depth: Value, width: Value, to: Buffer) -> None:
        for channel in self.k.range(depth):
            taps = [[w.at(i, j, channel) for j in range(3)] for i in range(3)]
            for at, slot in self.vectors(width):
                for i, j, value in _transform(_to_points, _FILTER, _loader(taps, at)):
                    to[6 * i + j, channel, slot] = value

    def multiply(
        self, a: Buffer, b: Buffer, c: Buffer, sizes: Sequence[Value], adding: Value, ahead: bool
    ) -> None:
        """c[e] = a[e] @ b[e] for all 36 planes, or += when `adding`.

        Whole register tiles are computed, so the edges of c may get anything. With `ahead`, the
        next plane of b is fetched meanwhile.
        """
        k, tile, (height, depth, width) = self.k, self.tile, sizes
        upcoming = k.variable(0)

        def number(row: int, p: Value) -> Value:
            return a[e, top + row, p]

        def vector(p: Value, v: int) -> Value:
            if ahead and v == 0:
                b.at(e + 1).shifted(upcoming.value).prefetch()
                upcoming.value += 16
            return b[e, p, Lanes(left + v * tile.lanes, tile.lanes)]

        for e in k.range(36):
            upcoming.value = 0
            for left in k.range(0, width, tile.width):
                for top in k.range(0, height, tile.rows):
                    sums = tile_product(k, tile, float32, depth, number, vector)
                    for wanted in True, False:
                        with k.when(adding.equals(wanted)):
                            for i, v in itertools.product(range(tile.rows), range(tile.vectors)):
                                at = e, top + i, Lanes(left + v * tile.lanes, tile.lanes)
                                c[at] = c[at] + sums[i][v] if wanted else sums[i][v]

    def write(self, planes: Buffer, row: Value, width: Value, matrix: Any, to: Any) -> None:
        sources = [[planes.at(6 * i + j, row) for j in range(6)] for i in range(6)]
        for at, slot in self.vectors(width):
            for i, j, value in _transform(_from_points, matrix, _loader(sources, slot)):
                to[i][j][at] = value


def _loader(places: list[list[Buffer]], at: Lanes) -> Callable[[int, int], Value]:
    return lambda i, j: places[i][j][at]


def _block(k: Kernel, number: Index, total: Value, size: Index = _BLOCK) -> tuple[Any, Value]:
    """Where block `number` starts, and how much of it there is."""
    return number * size, k.min(size, total - number * size)


def _transform_filters(k: Kernel, w: Buffer, ready: Buffer, *, tile: Tile, ragged: bool) -> None:
    writer = _Writer(k, tile, ragged)
    for panel, block in k.parallel():
        (channel, depth), (start, width) = (
            _block(k, block, w.shape[2]),
            _block(k, panel, w.shape[3]),
        )
        writer.read_filters(
            w.shifted(channel * w.strides[2] + start), depth, width, _ready(ready, panel, block)
        )


def _ready(ready: Buffer, panel: Value, block: Value) -> Buffer:
    start = ready.at(panel, block)
    return Buffer(start.k, start.address, float32, (36, _BLOCK, _BLOCK), (_READY_PITCH, _BLOCK, 1))


def _convolve(
    k: Kernel,
    x: Buffer,
    w: Buffer,
    y: Buffer,
    tiles: list[Value],
    per_item: Value,
    operands: list[Buffer],
    *,
    tile: Tile,
    ragged: bool,
    ready: bool,
    epilogue: Form | None,
) -> None:
    """With `ready`, w holds transformed filters. Otherwise each item transforms its own."""
    writer = _Writer(k, tile, ragged)
    patches, products = (writer.planes(_FEW_TILES + tile.rows) for _ in range(2))
    filters, step = (w, _BLOCK) if ready else (writer.planes(_BLOCK // 2), _BLOCK // 2)
    unshifted, parked = [*tiles[:2], *[k.value(0)] * 2], k.scratch((4, 4, _BLOCK), float32)
    parked_pixels = [[parked.at(i, j) for j in range(4)] for i in range(4)]
    for number, panel in k.parallel():
        first, count = _block(k, number, x.shape[0] * tiles[0] * tiles[1], per_item)
        start, width = _block(k, panel, y.shape[3])
        for channel in k.range(0, x.shape[3], step):
            depth = k.min(step, x.shape[3] - channel)
            writer.read_tiles(x.shifted(channel), tiles, first, count, depth, _PATCH, patches)
            if ready:
                filters = _ready(w, panel, channel // step)
            else:
                writer.read_filters(
                    w.shifted(channel * w.strides[2] + start), depth, width, filters
                )
            writer.multiply(patches, filters, products, (count, depth, width), channel > 0, ready)
        for t in k.range(count):
            if epilogue is None:
                pixels = writer.pixels(y.shifted(start), unshifted, first + t, 4, writer.discarded)
                writer.write(products, t, width, _TILE, pixels)
                continue
            writer.write(products, t, width, _TILE, parked_pixels)
            sample, top, left = writer.corner(unshifted, first + t)
            for i in k.range(k.min(4, y.shape[1] - top)):
                for j in k.range(k.min(4, y.shape[2] - left)):
                    row = (
                        sample * y.strides[0] + (top + i) * y.strides[1] + (left + j) * y.strides[2]
                    )
                    for at, slot in writer.vectors(width):
                        epilogue.apply(operands, row, [(at + start, parked[i, j, slot])])


def _weight_gradient(
    k: Kernel,
    x: Buffer,
    w: Buffer,
    y: Buffer,
    tiles: list[Value],
    per_part: Value,
    *,
    tile: Tile,
    ragged: bool,
) -> None:
    """w[part] = G' [the sum over that part's tiles of (B' x B) * (A y A')] G."""
    writer = _Writer(k, tile, ragged)
    patches, gradients, totals = (
        writer.planes(n) for n in (_TILES_PER_PRODUCT, _TILES_PER_PRODUCT, _BLOCK + tile.rows)
    )
    by_channel = Buffer(k, patches.address, float32, (), (patches.strides[0], 1, _BLOCK))
    unshifted = [*tiles[:2], *[k.value(0)] * 2]
    for part, block, panel in k.parallel():
        begin, length = _block(k, part, x.shape[0] * tiles[0] * tiles[1], per_part)
        (channel, height), (start, width) = (
            _block(k, block, x.shape[3]),
            _block(k, panel, y.shape[3]),
        )
        for first in k.range(begin, begin + length, _TILES_PER_PRODUCT):
            count = k.min(_TILES_PER_PRODUCT, begin + length - first)
            writer.read_tiles(x.shifted(channel), tiles, first, count, height, _PATCH, patches)
            writer.read_tiles(y.shifted(start), unshifted, first, count, width, _TILE, gradients)
            writer.multiply(
                by_channel, gradients, totals, (height, count, width), first > begin, False
            )
        for row in k.range(height):
            taps = [
                [w.at(part, i, j, channel + row).shifted(start) for j in range(3)] for i in range(3)
            ]
            writer.write(totals, row, width, _FILTER, taps)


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
    tile = best_tile(rows, min(y.shape[1], _BLOCK), float32, dividing=_BLOCK)
    return {"tile": tile, "ragged": bool(x.shape[1] % tile.lanes or y.shape[1] % tile.lanes)}


def _images(*views: View) -> list[View]:
    return [view.transpose(0, 2, 3, 1) for view in views]


def convolve(x: View, w: View, y: View, top: int, left: int, then: Epilogue | None) -> list[Launch]:
    """y = conv(x, w), with x padded by `top` and `left`, and elsewhere as far as y needs."""
    down, across, count = _tiles(y.shape)
    per_item = count if count <= _FEW_TILES else _TILES_PER_ITEM
    items, panels, blocks = (
        -(-a // b) for a, b in [(count, per_item), (y.shape[1], _BLOCK), (x.shape[1], _BLOCK)]
    )
    settings, launches, w = _settings(x, y, per_item), [], w.transpose(2, 3, 1, 0)
    if ready := items > 2:
        w, source = View.new((panels, blocks, 36 * _READY_PITCH), float32), w
        launches.append(
            Launch(_transform_filters, (panels, blocks), [source, w], settings, w.size / 4)
        )
    x, y = _images(x, y)
    arguments, cycles = (
        [x, w, y, [down, across, top, left], per_item, then.operands() if then else []],
        1.5 * count * x.shape[3] * y.shape[3],
    )
    return [
        *launches,
        Launch(
            _convolve,
            (items, panels),
            arguments,
            {**settings, "ready": ready, "epilogue": then.form() if then else None},
            cycles,
        ),
    ]


def weight_gradient(x: View, w: View, y: View, top: int, left: int) -> list[Launch]:
    down, across, count = _tiles(y.shape)
    blocks = (-(-x.shape[1] // _BLOCK), -(-y.shape[1] // _BLOCK))
    per_part = even_step(count, max(count * blocks[0] * blocks[1] // 16, 4 * _TILES_PER_PRODUCT))
    parts, w = -(-count // per_part), w.transpose(2, 3, 1, 0)
    partial = View.new((parts, *w.shape), float32) if parts > 1 else w.broadcast_to((1, *w.shape))
    settings = _settings(x, y, _BLOCK)
    x, y = _images(x, y)
    arguments = [x, partial, y, [down, across, top, left], per_part]
    launch = Launch(
        _weight_gradient, (parts, *blocks), arguments, settings, 1.5 * count * w.size / 9
    )
    return [launch, *(loops.add_up(partial, w) if parts > 1 else [])]
