"""A row or two of x times a panel of W, which is read straight through, as fast as memory gives it.

Here the lanes run along the depth, a word of codes in each. So each lane takes the scale of its
own block, and x comes in *planes*: plane i has what meets code i of each word, or of each byte.
The lanes of a row are added up only at its end.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from singa_lite.cpu.kernels.products.micro_kernel import Interval
from singa_lite.cpu.kernels.quantized_blocks.inputs import RoundedRow
from singa_lite.cpu.kernels.quantized_blocks.weights import (
    CACHE_LINE,
    Coding,
    Panel,
    Stored,
    as_words,
    row_of,
    shifted_zero,
)
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.dot_products import ByteSum
from singa_lite.cpu.language.expressions import Expr, Variable, fma
from singa_lite.cpu.language.functions import sum_of_each
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.dtypes import float32, int32, uint8

MOST_ROWS = 2
_TOGETHER = 4
"""This many rows of W share each load of x."""
_BYTES_AHEAD = 8192


def suits(coding: Coding) -> bool:
    """Whether a vector of words has whole blocks, or lies within one."""
    return coding.size.bit_count() == 1


def _rows_ahead(k: Kernel, stored: Stored[Buffer]) -> Expr:
    return k.max(k.value(_BYTES_AHEAD) // stored.codes.shape[1], _TOGETHER)


def start(k: Kernel, stored: Stored[Buffer]) -> None:
    """Fetch the first rows, which no earlier ones look ahead to."""
    for array in filter(None, stored):
        length = array.shape[1] * _rows_ahead(k, stored)
        for i in k.range(0, length, CACHE_LINE // array.dtype.itemsize):
            array.shifted(i).prefetch(level=1)


def multiply(
    k: Kernel, x: Buffer, rows: Interval, panel: Panel
) -> Iterator[tuple[Expr, list[Expr]]]:
    """Each of the `rows`, with its products."""
    lanes, ahead = panel.places[0].count, _rows_ahead(k, panel.stored)
    coding, blocks = panel.coding, panel.stored.scales.shape[1]
    by_lane = k.scratch((MOST_ROWS, panel.width, lanes), float32)
    for first in k.range(0, panel.width, _TOGETHER):
        numbers = [first + i for i in range(_TOGETHER)]
        if panel.remaining is not None:
            numbers = [k.min(number, panel.remaining - 1) for number in numbers]
        weights = [row_of(panel.stored, number) for number in numbers]
        later = row_of(panel.stored, first + ahead)
        for row in k.range(*rows):
            totals = [k.variable(k.value(0, float32, lanes)) for _ in weights]
            rounded = RoundedRow.of(x.at(row), coding, blocks, True) if x.dtype == int32 else None
            for at in k.vectors(0, as_words(later.codes).shape[0], lanes):
                step = _Step(k, coding, at, coding.words_per_block)
                step.fetch(later)
                if rounded:
                    step.add_bytes(totals, rounded, weights)
                else:
                    step.add_floats(totals, x.at(row), weights)
            if rounded and later.zeros:
                for at in k.vectors(0, blocks, lanes):
                    _Step(k, coding, at, 1).add_zero_points(totals, rounded, weights, later.zeros)
            for i, total in enumerate(totals):
                by_lane[row - rows.start, first + i, Lanes(0, lanes)] = total.value

    for row in k.range(*rows):
        sums = by_lane.at(row - rows.start)
        squares = [
            [sums[at.start + i, Lanes(0, lanes)] for i in range(lanes)] for at in panel.places
        ]
        yield row, [*map(sum_of_each, squares)]


@dataclass(frozen=True)
class _Step:
    """Emits the work `at` some place in the depth, where a block has `lanes_per_block` lanes."""

    k: Kernel
    coding: Coding
    at: Lanes
    lanes_per_block: int

    @property
    def _first_block(self) -> Expr:
        return self.k.value(self.at.start) // self.lanes_per_block

    @property
    def _block_of_lane(self) -> list[int]:
        return [lane // self.lanes_per_block for lane in range(self.at.count)]

    def fetch(self, later: Stored[Buffer]) -> None:
        """As much of the rows from `later` on as this step reads, in the order of memory."""
        for line in range(0, 4 * self.at.count * _TOGETHER, CACHE_LINE):
            later.codes.shifted(4 * self.at.start * _TOGETHER + line).prefetch(level=1)
        later.scales.shifted(self._first_block * _TOGETHER).prefetch(level=1)

    def add_floats(self, totals: list[Variable], x: Buffer, weights: list[Stored[Buffer]]) -> None:
        k, coding = self.k, self.coding
        planes = [x[i, self.at] for i in range(coding.per_word)]
        for total, row in zip(totals, weights):
            words, zeros = as_words(row.codes)[self.at], self._zero_points(row)
            levels = [coding.levels(k, words >> shift, zeros) for shift in coding.shifts]
            sums = levels[0] * planes[0]
            for level, plane in zip(levels[1:], planes[1:]):
                sums = fma(level, plane, sums)
            total.value = fma(sums, self._of_blocks(row.scales).astype(float32), total.value)

    def add_bytes(
        self, totals: list[Variable], x: RoundedRow, weights: list[Stored[Buffer]]
    ) -> None:
        k, coding = self.k, self.coding
        planes = [x.planes[0, i, self.at] for i in range(coding.per_byte)]
        starts, x_scales = self._once_a_block(x.starts), self._of_blocks(x.scales)
        for total, row in zip(totals, weights):
            sums = ByteSum(k.target, starts, coding.bits)
            for codes, plane in zip(
                coding.as_bytes(k.target, as_words(row.codes)[self.at]), planes
            ):
                sums.add(codes, plane)
            products = sums.total().astype(float32) * x_scales
            total.value = fma(products, self._of_blocks(row.scales).astype(float32), total.value)

    def add_zero_points(
        self, totals: list[Variable], x: RoundedRow, weights: list[Stored[Buffer]], later: Buffer
    ) -> None:
        """What `add_bytes` leaves out, since it takes each to be the default."""
        per_value = self.coding.per_byte if later.dtype == uint8 else 1
        later.shifted(self._first_block * _TOGETHER // per_value).prefetch(level=1)
        for total, row in zip(totals, weights):
            assert row.zeros is not None
            if row.zeros.dtype == uint8:
                excess = self.coding.levels(self.k, self._packed_zeros(row.zeros), None)
            else:
                excess = self._of_blocks(row.zeros).astype(float32) - self.coding.default_zero
            offsets = excess * row.scales[self.at].astype(float32)
            total.value = fma(-offsets, x.sums[self.at], total.value)

    def _of_blocks(self, values: Buffer, per_value: int = 1) -> Expr:
        """For each lane the value of its block, where `per_value` blocks share each."""
        first, chosen = (
            self._first_block // per_value,
            [i // per_value for i in self._block_of_lane],
        )
        if not (last := chosen[-1]):
            return values[first].spread(self.at.count)
        if self.at.mask is None:
            return values[Lanes(first, last + 1)].shuffled(chosen)
        return values[self.k.first_lanes(first, last + 1, values.shape[0] - first)].shuffled(chosen)

    def _once_a_block(self, values: Buffer) -> Expr:
        """The value of each block in the lane of its first word, and 0 in the others."""
        words = self.k.lane_numbers(self.at.count, int32)
        if self.lanes_per_block > self.at.count:
            words += self.k.value(self.at.start).astype(int32)
        is_first = (words % self.lanes_per_block).equals(0)
        return self.k.where(is_first, self._of_blocks(values), 0)

    def _zero_points(self, row: Stored[Buffer]) -> Expr | None:
        if row.zeros is None:
            return None
        if row.zeros.dtype != uint8:
            return self._of_blocks(row.zeros).astype(float32)
        return (self._packed_zeros(row.zeros) & self.coding.mask).astype(float32)

    def _packed_zeros(self, zeros: Buffer) -> Expr:
        """That of each lane's block, in the lane's lowest bits."""
        blocks = self.k.vector([self.k.value(i, int32) for i in self._block_of_lane])
        packed = self._of_blocks(zeros, self.coding.per_byte)
        return shifted_zero(self.coding, packed, blocks + self._first_block.astype(int32))
