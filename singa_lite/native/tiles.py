"""The register tile, which every product and convolution is a loop around."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from singa_lite.dtypes import DType
from singa_lite.native import target as targets
from singa_lite.native.functions import fma
from singa_lite.native.language import Index, Kernel, Lanes
from singa_lite.native.values import Value

STRETCH = 16
"""The steps between two rounds of requests to memory: as many as a cache line holds floats."""


class Tile(NamedTuple):
    """The block of the result that registers hold: `rows` by `vectors` of `lanes` each."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def places(self) -> list[Lanes]:
        return [Lanes(start, self.lanes) for start in range(0, self.width, self.lanes)]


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
        return count * (max(tile.rows * tile.vectors, 8) + (tile.rows + tile.vectors) / 2 + 1)

    return min(tiles, key=cycles)


def tile_product(
    k: Kernel,
    tile: Tile,
    dtype: DType,
    depth: Index,
    left: Callable[[int, Value], Value],
    right: Callable[[Value, int], Value],
    meanwhile: Sequence[Callable[[Value], None]] = (),
) -> list[list[Value]]:
    """result[row][v] = the sum over p of left(row, p) * right(p, v), a number times a vector.

    Each of `meanwhile` is called with the first p of every stretch of steps.
    """

    def steps() -> Iterator[Value]:
        if not meanwhile:
            yield from k.range(depth)
            return
        for first in k.range(0, depth, STRETCH):
            for request in meanwhile:
                request(first)
            yield from k.range(first, k.min(first + STRETCH, depth))

    zero = k.value(0, dtype, tile.lanes)
    sums = [[k.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]
    for p in steps():
        vectors = [right(p, v) for v in range(tile.vectors)]
        for row, totals in enumerate(sums):
            number = left(row, p).spread(tile.lanes)
            for total, vector in zip(totals, vectors):
                total.value = fma(number, vector, total.value)
    return [[total.value for total in totals] for totals in sums]
