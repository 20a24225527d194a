"""The register tile, which every product and convolution is a loop around."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.kernel import Index, Kernel, Lanes
from singa_lite.cpu.language.values import Value, fma
from singa_lite.dtypes import DType

Right = Callable[[Value, int], Value]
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
        for vectors in range(1, 8)
        for height in range(min(rows, 4 if vectors < 7 else 3), min(rows, 8) + 1)
        if (height + 1) * vectors < target.registers and not dividing % (vectors * lanes)
    ]

    def cycles(tile: Tile) -> float:
        count = -(-rows // tile.rows) * -(-columns // tile.width)
        loads = (tile.rows + tile.vectors) / 2 + 2 * max(tile.vectors - 4, 0)  # From the L2 cache.
        return count * (max(tile.rows * tile.vectors, 8) + loads + 1)

    return min(tiles, key=cycles)


def tile_product(
    k: Kernel,
    tile: Tile,
    dtype: DType,
    depth: Index,
    left: Callable[[int, Value], Value],
    right: Right,
    meanwhile: Sequence[Callable[[Value], None]] = (),
    instead: tuple[Value, Right] | None = None,
) -> list[list[Value]]:
    """result[row][v] = the sum over p of left(row, p) * right(p, v), a number times a vector.

    Each of `meanwhile` is called with the first p of every stretch of steps. `instead` is a
    condition, and what takes the place of `right` if it holds.
    """
    zero = k.value(0, dtype, tile.lanes)
    sums = [[k.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def accumulate(start: Index, stop: Index, right: Right) -> None:
        for p in k.range(start, stop):
            vectors = [right(p, v) for v in range(tile.vectors)]
            for row, totals in enumerate(sums):
                number = left(row, p).spread(tile.lanes)
                for total, vector in zip(totals, vectors):
                    total.value = fma(number, vector, total.value)

    for start in k.range(0, depth, STRETCH) if meanwhile else [k.value(0)]:
        for request in meanwhile:
            request(start)
        stop = k.min(start + STRETCH, depth) if meanwhile else depth
        if instead is None:
            accumulate(start, stop, right)
            continue
        with k.when(instead[0]):
            accumulate(start, stop, instead[1])
        with k.when(~instead[0]):
            accumulate(start, stop, right)
    return [[total.value for total in totals] for totals in sums]
