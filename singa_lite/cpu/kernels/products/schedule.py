"""The loops of a matrix product, around its packing and its micro-kernel:

    for each batch, part of the depth, block of rows and group of panels:     # shared by threads
        for each span of the depth:                                           # b stays in L2
            for each tile of rows:                                            # a stays in L1
                for each panel of columns:
                    c[tile, panel] += a[tile, span] @ b[span, panel]          # in registers

The first tile of rows packs the panels. Sums wait in scratch memory from one span to the next.
After the last span, the epilogue runs on each tile before it is stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from singa_lite.cpu.kernels.products import packing
from singa_lite.cpu.kernels.products.blocking import MOST_SUMS
from singa_lite.cpu.kernels.products.formats import Panel, Reader
from singa_lite.cpu.kernels.products.micro_kernel import (
    Accumulator,
    Interval,
    ReadSteps,
    ReadVector,
    Sums,
    dot_products,
)
from singa_lite.cpu.kernels.products.prefetching import Lookahead, Request, stretches
from singa_lite.cpu.kernels.products.records import (
    Blocking,
    Left,
    Prefetched,
    Result,
    Right,
    Taps,
    Variant,
)
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.expressions import Expr
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.dtypes import bool_, int64

_STEPS_AHEAD, _COLUMNS_AHEAD = 32, 2
"""How far ahead b is prefetched, where it is read in place."""
_NOWHERE = 1 << 40
"""A row so far past the last that nothing is prefetched for it."""


class _Piece(NamedTuple):
    """c[rows, panels] = a[rows, depth] @ b[depth, panels], within one batch and tap."""

    rows: Interval
    depth: Interval
    panels: Interval
    a: Buffer
    b: Buffer
    c_start: Expr
    """The offset of the batch and tap in c."""


class _Place(NamedTuple):
    """Where one tile of a piece is at work."""

    piece: _Piece
    span: Interval
    top: Expr
    panel: Panel
    slot: Expr
    """The panel's position in its group."""


class _Case(NamedTuple):
    """If `condition` holds, b is read in this way, for the first `height` rows of the tile."""

    condition: Expr
    read_b: ReadVector
    height: int


def product(
    k: Kernel,
    a: Left[Buffer],
    b: Right[Buffer, Expr],
    c: Result[Buffer, Expr],
    taps: Taps[Buffer] | None,
    blocking: Blocking[Expr],
    prefetched: Prefetched[Expr] | None,
    operands: list[Buffer],
    *,
    variant: Variant,
) -> None:
    """c = a @ b, then the epilogue on its `operands`. With `taps`, c += a @ b for each.

    The grid is (blocks of rows, batches, parts of the depth, blocks of rows, groups of panels,
    items per block), where one of the two counts of blocks is 1.
    """
    writer = _Writer(k, a, b, c, taps, blocking, prefetched, operands, variant)
    for piece in writer.pieces():
        for start in k.range(piece.depth.start, piece.depth.stop, blocking.depth_step):
            writer.span(piece, writer.span_from(start, piece))


@dataclass(frozen=True)
class _Writer:
    """Emits the parts of `product`."""

    k: Kernel
    a: Left[Buffer]
    b: Right[Buffer, Expr]
    c: Result[Buffer, Expr]
    taps: Taps[Buffer] | None
    blocking: Blocking[Expr]
    prefetched: Prefetched[Expr] | None
    operands: list[Buffer]
    variant: Variant

    def pieces(self) -> Iterator[_Piece]:
        """This call's share. Items that follow each other down a block go together."""
        k, a, b, c, variant = self.k, self.a, self.b, self.c, self.variant
        _, _, parts, blocks, groups, items_per_block = k.grid
        height, depth, unit = a.rows.shape[0], a.depths.shape[0], variant.numbers.block
        units = (depth + unit - 1) // unit
        panels = (c.columns.shape[0] + variant.tile.width - 1) // variant.tile.width
        for (outer_block, batch, part, inner_block, group), first, last in k.runs():
            block = outer_block * blocks + inner_block
            top, bottom = (
                (block * items_per_block + item) * self.blocking.rows_per_item
                for item in (first, last)
            )
            first_step, last_step = (units * i // parts * unit for i in (part, part + 1))
            piece = _Piece(
                Interval(top, k.min(bottom, height)),
                Interval(first_step, k.min(last_step, depth)),
                Interval(panels * group // groups, panels * (group + 1) // groups),
                a.start.shifted(a.batches[batch]),
                b.columns.shifted(b.batches[batch]),
                c.batches[batch] + part * c.part_stride,
            )
            with k.when(piece.rows.start < piece.rows.stop):
                if self.taps is None:
                    yield piece
                else:
                    yield from self._for_each_tap(piece, self.taps)

    def _for_each_tap(self, piece: _Piece, taps: Taps[Buffer]) -> Iterator[_Piece]:
        """A panel at a time, so that overlapping sums are added in one order however it is cut."""
        for number in self.k.range(*piece.panels):
            for tap in self.k.range(taps.in_b.shape[0]):
                yield piece._replace(
                    panels=Interval(number, number + 1),
                    b=piece.b.shifted(taps.in_b[tap]),
                    c_start=piece.c_start + taps.in_c[tap],
                )

    def span_from(self, start: Expr, piece: _Piece) -> Interval:
        return Interval(start, self.k.min(start + self.blocking.depth_step, piece.depth.stop))

    def span(self, piece: _Piece, span: Interval) -> None:
        k, variant, tile = self.k, self.variant, self.variant.tile
        onward = k.where(span.stop >= piece.depth.stop, piece.depth.start, span.stop)
        ahead = Lookahead(k, tile, piece.rows, span, self.span_from(onward, piece))
        decoded = None
        if variant.packing == "decoded":  # Its groups have one panel.
            decoded = variant.numbers.decoded(k, tile, self._panel(piece, piece.panels.start), span)
        for top in k.range(piece.rows.start, piece.rows.stop, tile.rows):
            # Rows past the end repeat the last one, and are not stored.
            offsets = k.scratch((tile.rows,), int64)
            for row in range(tile.rows):
                offsets[row] = self.a.rows[k.min(top + row, piece.rows.stop - 1)]
            for number in k.range(*piece.panels):
                panel, slot = self._panel(piece, number), number - piece.panels.start
                place = _Place(piece, span, top, panel, slot)
                if variant.packing == "along depth":
                    sums = self._dot_products(place, offsets)
                else:
                    is_first = top.equals(piece.rows.start)
                    b = decoded or packing.reader(k, variant, panel, span, slot, is_first)
                    sums = self._multiply(place, offsets, b, self._requests(place, ahead))
                self._store(place, sums)

    def _panel(self, piece: _Piece, number: Expr) -> Panel:
        k, tile = self.k, self.variant.tile
        left, vectors = number * tile.width, tile.places()
        width = k.min(self.c.columns.shape[0] - left, tile.width)
        if self.variant.edge == "repeated":
            vectors = [Lanes(k.min(at.start, width - at.count), at.count) for at in vectors]
        elif self.variant.edge == "masked":
            vectors = [k.first_lanes(at.start, at.count, width - at.start) for at in vectors]
        columns = piece.b.shifted(number * self.b.panel_stride)
        return Panel(columns, self.b.depths, left, width, vectors, self.b.extras)

    def _requests(self, place: _Place, ahead: Lookahead) -> list[Request]:
        """What to prefetch while this tile is computed."""
        if (wanted := self.prefetched) is None:
            return []
        k, a, c, variant = self.k, self.a, self.c, self.variant
        piece, span, top, panel, slot = place
        is_last = span.stop >= piece.depth.stop

        a_top = k.where(wanted.a > 0, top + wanted.rows_ahead, _NOWHERE)
        of_a = ahead.of_a(piece.a, a.rows, a.depths, a_top, slot, piece.panels.length)

        onward = k.where(is_last, piece.panels.length, 0)
        columns = panel.columns.shifted(onward * self.b.panel_stride)
        lines = partial(packing.lines_of_step, variant, columns, panel.depths)
        of_b = ahead.of_b(lines, k.where(wanted.b > 0, top, _NOWHERE))

        arrays = variant.epilogue.whole_among(self.operands) if variant.epilogue else [c.columns]
        corners = [x.shifted(piece.c_start + panel.left) for x in arrays]
        c_top = k.where((wanted.c > 0) & is_last, top + variant.tile.rows, _NOWHERE)
        return [of_a, of_b, ahead.of_c(corners, c.rows, c_top)]

    def _multiply(self, place: _Place, offsets: Buffer, b: Reader, requests: list[Request]) -> Sums:
        k, variant, (piece, span, top, _, _) = self.k, self.variant, place
        # Otherwise LLVM gives the innermost loop a second counter, and spills the tile for it.
        depths = self.a.depths.shifted(span.start).opaque()
        tile = Accumulator(k, variant.tile, variant.numbers.sums, variant.numbers.multiply_add)

        def add(steps: Interval, read_b: ReadVector, height: int) -> None:
            # Finding the rows again for each loop keeps their addresses in registers during it.
            rows = self._rows_of_a(piece, offsets, height)
            for step in k.range(*steps):
                if variant.packing == "in place":
                    self._prefetch_step(place.panel, span.start + step + _STEPS_AHEAD)
                tile.add(step, lambda row, step: rows[row][depths[step]], read_b, height)

        cases = self._cases(piece.rows, top, b)
        for steps in stretches(k, span.length, requests):
            for condition, read_b, height in cases:
                with k.when(condition):
                    add(steps, read_b, height)
        return tile.sums()

    def _rows_of_a(self, piece: _Piece, offsets: Buffer, count: int) -> list[Buffer]:
        return [piece.a.shifted(offsets[row]).opaque() for row in range(count)]

    def _prefetch_step(self, panel: Panel, step: Expr) -> None:
        """Under a branch, since LLVM spills the tile if this shares a block with the products."""
        with self.k.when(step < self.a.depths.shape[0]):
            for line in packing.lines_of_step(self.variant, panel.columns, panel.depths, step):
                line.prefetch()

    def _cases(self, rows: Interval, top: Expr, b: Reader) -> list[_Case]:
        height, is_first = self.variant.tile.rows, top.equals(rows.start)
        cases = [_Case(self.k.value(True, bool_), b.read, height)]
        if b.read_first:
            cases = [_Case(is_first, b.read_first, height), _Case(~is_first, b.read, height)]
        if not self.variant.half_tiles:
            return cases
        is_half = rows.stop - top <= height // 2
        # A first tile that is only half full is the last one too, so it packs nothing.
        halves = [b.read_once, b.read] if b.read_once else [b.read]
        return [
            *[_Case(case.condition & ~is_half, case.read_b, height) for case in cases],
            *[
                _Case(case.condition & is_half, read, height // 2)
                for case, read in zip(cases, halves)
            ],
        ]

    def _dot_products(self, place: _Place, offsets: Buffer) -> Sums:
        k, variant, panel, start = self.k, self.variant, place.panel, place.span.start
        lanes, numbers, group = variant.tile.lanes, variant.numbers, variant.elements_per_step

        def read_row(row: Buffer, step: Expr, count: Expr | None) -> Expr:
            return row[Lanes(step, lanes) if count is None else k.first_lanes(step, lanes, count)]

        def column(number: Expr) -> ReadSteps:
            source, later = (
                panel.columns.at(i).shifted(start * group).opaque()
                for i in (k.min(number, panel.width - 1), number + _COLUMNS_AHEAD)
            )

            def read(step: Expr, count: Expr | None) -> Expr:
                later.shifted(step * group).prefetch()
                return packing.down_a_column(k, variant, source, step, count)

            return read

        starts = self._rows_of_a(place.piece, offsets, variant.tile.rows)
        return dot_products(
            k,
            variant.tile,
            numbers.sums,
            place.span.length,
            [partial(read_row, row.shifted(start).opaque()) for row in starts],
            column,
            numbers.multiply_add,
        )

    def _store(self, place: _Place, sums: Sums) -> None:
        """The tile is spilled, so that the code which stores a row is emitted only once."""
        k, tile, dtype = self.k, self.variant.tile, self.variant.numbers.sums
        piece, span, top, _, slot = place
        spilled = k.scratch((tile.rows, tile.width), dtype)
        for row, totals in enumerate(sums):
            for at, total in zip(tile.places(), totals):
                spilled[row, at] = total
        waiting = k.scratch((MOST_SUMS // tile.width, tile.width), dtype)
        first_row = (top - piece.rows.start) * piece.panels.length + slot * tile.rows
        for i in k.range(k.min(tile.rows, piece.rows.stop - top)):
            values = [k.variable(spilled[i, at]) for at in tile.places()]
            if self.taps is not None:
                self._finish(place, top + i, [value.value for value in values])
                continue
            earlier = waiting.at(first_row + i)
            with k.when(span.start > piece.depth.start):
                for at, value in zip(tile.places(), values):
                    value.value += earlier[at]
            with k.when(span.stop < piece.depth.stop):
                for at, value in zip(tile.places(), values):
                    earlier[at] = value.value
            with k.when(span.stop >= piece.depth.stop):
                self._finish(place, top + i, [value.value for value in values])

    def _finish(self, place: _Place, row: Expr, totals: list[Expr]) -> None:
        c, start = self.c.columns, place.piece.c_start + self.c.rows[row]
        totals = [self.variant.numbers.converted(total, c.dtype) for total in totals]
        products = [(at + place.panel.left, x) for at, x in zip(place.panel.vectors, totals)]
        if self.variant.edge == "repeated":
            products.reverse()
        if self.variant.epilogue is not None:
            self.variant.epilogue.apply(self.operands, start, products)
            return
        target = c.shifted(start)
        if self.taps is not None:
            products = [(at, target[at] + total) for at, total in products]
        for at, total in products:
            target[at] = total
