"""The micro-kernel: a tile of the result that stays in registers while the depth is summed.

Every product and convolution is a loop around it. It reads its operands through functions, and so
knows nothing of how they lie or are packed. The target decides the tile's shape, in `best_tile`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from singa_lite.backend.sizes import Dim, Size
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.buffers import Lanes
from singa_lite.cpu.language.expressions import Expr, Index, fma
from singa_lite.cpu.language.functions import sum_of_each
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.language.target import Target
from singa_lite.cpu.runtime.varying import typical
from singa_lite.dtypes import DType

ReadNumber = Callable[[int, Expr], Expr]
"""(row of the tile, step of depth) to an element of a."""
ReadVector = Callable[[Expr, int], Expr]
"""(step of depth, vector of the tile) to some neighbouring elements of b."""
ReadSteps = Callable[[Expr, Expr | None], Expr]
"""(first step, how many if fewer than a vector holds) to those steps of one row or column."""
MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]
Sums = list[list[Expr]]


class Interval(NamedTuple):
    start: Expr
    stop: Expr

    @property
    def length(self) -> Expr:
        return self.stop - self.start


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


def best_tile(rows: Dim, columns: Dim, dtype: DType, dividing: int = 0, spare: int = 0) -> Tile:
    """The tile that wastes least on the edges of the result, and then loads least per product.

    Its width divides `dividing`, and it leaves `spare` registers free.
    """
    extents = [_Extent(typical(n), isinstance(n, Size)) for n in (rows, columns)]
    return _best_tile(targets.current(), *extents, dtype, dividing, spare)


class _Extent(NamedTuple):
    length: int
    varies: bool

    def tiles(self, size: int) -> float:
        """How many cover it. If it varies, half of the last one is wasted on average."""
        return (self.length + (size - 1) / 2) / size if self.varies else -(-self.length // size)


@lru_cache(maxsize=1024)
def _best_tile(
    target: Target, rows: _Extent, columns: _Extent, dtype: DType, dividing: int, spare: int
) -> Tile:
    lanes = target.lanes(dtype)
    tiles = [
        Tile(height, vectors, lanes)
        for vectors in range(1, 8)
        for height in range(min(rows.length, 4 if vectors < 7 else 3), min(rows.length, 8) + 1)
        if (height + 1) * vectors + spare < target.registers and not dividing % (vectors * lanes)
    ]

    def cycles(tile: Tile) -> float:
        count = rows.tiles(tile.rows) * columns.tiles(tile.width)
        loads = (tile.rows + tile.vectors) / 2 + 2 * max(tile.vectors - 4, 0)  # From the L2 cache.
        return count * (max(tile.rows * tile.vectors, 8) + loads + 1)

    return min(tiles, key=cycles)


class Accumulator:
    """A tile of sums that start at 0."""

    def __init__(self, k: Kernel, tile: Tile, dtype: DType, multiply_add: MultiplyAdd = fma):
        zero = k.value(0, dtype, tile.lanes)
        self._tile, self._multiply_add = tile, multiply_add
        self._totals = [[k.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def add(self, step: Expr, left: ReadNumber, right: ReadVector, rows: int) -> None:
        """sums[row][v] += left(row, step) * right(step, v), for the first `rows`."""
        vectors = [right(step, v) for v in range(self._tile.vectors)]
        for row, totals in enumerate(self._totals[:rows]):
            number = left(row, step).spread(self._tile.lanes)
            for total, vector in zip(totals, vectors):
                total.value = self._multiply_add(number, vector, total.value)

    def sums(self) -> Sums:
        return [[total.value for total in totals] for totals in self._totals]


def tile_product(
    k: Kernel,
    tile: Tile,
    dtype: DType,
    depth: Index,
    left: ReadNumber,
    right: ReadVector,
    multiply_add: MultiplyAdd = fma,
) -> Sums:
    """result[row][v] = the sum over p of left(row, p) * right(p, v)."""
    sums = Accumulator(k, tile, dtype, multiply_add)
    for p in k.range(depth):
        sums.add(p, left, right, tile.rows)
    return sums.sums()


def dot_products(
    k: Kernel,
    tile: Tile,
    dtype: DType,
    depth: Expr,
    rows: Sequence[ReadSteps],
    column: Callable[[Expr], ReadSteps],
    multiply_add: MultiplyAdd,
) -> Sums:
    """A tile of one vector, where vectors run along the depth and are added up at the end.

    It takes one column at a time, since memory delivers one stream a tenth faster than several.
    """
    lanes = tile.lanes
    by_lane, zero = k.scratch((tile.rows, lanes, lanes), dtype), k.value(0, dtype, lanes)
    whole = Lanes(0, lanes)
    for number in k.range(lanes):
        totals, read_column = [k.variable(zero) for _ in rows], column(number)
        for at in k.vectors(0, depth, lanes):
            step = k.value(at.start)
            count = None if at.mask is None else depth - step
            vector = read_column(step, count)
            for read_row, total in zip(rows, totals):
                total.value = multiply_add(read_row(step, count), vector, total.value)
        for row, total in enumerate(totals):
            by_lane[row, number, whole] = total.value
    return [
        [sum_of_each([by_lane[row, i, whole] for i in range(lanes)])] for row in range(tile.rows)
    ]
