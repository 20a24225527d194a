"""The matrix product's kernel: pack a panel of b, then pass register tiles down it.

Rows and depth may each span several axes of any strides. The kernel finds them through tables of
offsets, so the same code multiplies transposed matrices, attention heads and image patches.
"""

from dataclasses import replace

from singa_lite.cpu.kernels.epilogues import Form
from singa_lite.cpu.kernels.prefetching import Lookahead, Span
from singa_lite.cpu.kernels.tiles import Tile, tile_product
from singa_lite.cpu.language.functions import transposed
from singa_lite.cpu.language.kernel import Buffer, Kernel, Lanes
from singa_lite.cpu.language.values import Value

PANEL_DEPTH = 768
"""A packed panel of this many rows stays in the L2 cache."""


def _pack_transposed(
    k: Kernel, b: Buffer, depth: Value, width: Value, to: Buffer, lanes: int
) -> None:
    """For a b whose depth is contiguous. Columns past `width` repeat the last one."""
    for left in k.range(0, to.shape[1], lanes):
        starts = [b.at(k.min(left + i, width - 1)) for i in range(lanes)]
        for p in k.range(0, depth, lanes):
            along = k.first_lanes(p, lanes, depth - p)
            block = [replace(start, shape=(0,), strides=(1,))[along] for start in starts]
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
    operands: list[Buffer],
    *,
    tile: Tile,
    ragged: bool,
    packing: str,
    adds: bool,
    fetches: str,
    epilogue: Form | None,
) -> None:
    """c = a @ b, or with `adds` c += a @ b; then the `epilogue` on its `operands`.

    `batches` lists where a, b and c start, and the range of depth to cover. `panels[i]` lists the
    (offset in b, offset in c, width) of the column panels that one item does in turn. `packing`
    is how a panel of b reaches scratch memory: "rows" as the first tile reads them, "transposed"
    beforehand, or "none" to read it in place.
    `fetches` names those of "abc" to bring into the cache ahead of use, a by `lead` rows.
    """
    unit, units_per_block, depth_step, lead = sizes
    (a_rows, c_rows), (a_depths, b_depths) = rows, depths
    packed = k.scratch((PANEL_DEPTH + tile.lanes, tile.width), matrices[0].dtype)
    streamed = epilogue.whole_among(operands) if epilogue else matrices[2:]

    def number(row: int, step: Value) -> Value:
        return row_starts[row][a_depths[p + step]]

    def vector(step: Value, v: int) -> Value:
        return unpacked(step, v) if packing == "none" else packed[step, tile.places()[v]]

    def unpacked(step: Value, v: int) -> Value:
        return b_panel.shifted(b_depths[p + step])[columns[v]]

    def packed_in_passing(step: Value, v: int) -> Value:
        value = packed[step, tile.places()[v]] = unpacked(step, v)
        return value

    def store(sums: list[list[Value]], adding: bool) -> None:
        for row, totals in enumerate(sums):
            with k.when(top + row < last_row):
                target = c.shifted(left + c_rows[top + row])
                for at, total in zip(columns, totals):
                    target[at] = target[at] + total if adding else total

    def finish(epilogue: Form, sums: list[list[Value]]) -> None:
        """The tile is parked, so that the epilogue's code is written once and not for each row."""
        parked, places = k.scratch((tile.rows, tile.width), c.dtype), tile.places()
        for row, totals in enumerate(sums):
            for place, total in zip(places, totals):
                parked[row, place] = total
        for i in k.range(k.min(tile.rows, last_row - top)):
            start = c_rows[top + i]
            with k.when(p > begin):
                for place, at in zip(places, columns):
                    parked[i, place] = parked[i, place] + c.shifted(left + start)[at]
            products = [(at + left, parked[i, place]) for place, at in zip(places, columns)]
            epilogue.apply(operands, batches[batch, 2] + start, products)

    for (batch, block, group), first, last in k.runs():
        first_row = (block * units_per_block + first) * unit
        last_row = k.min(first_row + (last - first) * unit, a_rows.shape[0])
        a, b, c = (matrix.shifted(batches[batch, i]) for i, matrix in enumerate(matrices))
        begin, end = batches[batch, 3], batches[batch, 4]
        for panel in k.range(k.where(first_row < last_row, panels.shape[1], 0)):
            b_panel = b.shifted(panels[group, panel, 0])
            left, width = panels[group, panel, 1], panels[group, panel, 2]
            columns = [
                k.first_lanes(i, tile.lanes, width - i) if ragged else Lanes(i, tile.lanes)
                for i in range(0, tile.width, tile.lanes)
            ]
            for p in k.range(begin, end, depth_step):
                depth, complete = k.min(depth_step, end - p), p + depth_step >= end
                if packing == "transposed":
                    _pack_transposed(k, b_panel.shifted(p), depth, width, packed, tile.lanes)
                next_p = k.where(complete, begin, p + depth_step)
                following = Span(next_p, k.min(next_p + depth_step, end))
                ahead = Lookahead(k, tile, Span(first_row, last_row), Span(p, p + depth), following)
                if "b" in fetches:
                    ahead.of_b(b_panel, b_depths, k.where(complete, tile.width, 0))
                for top in k.range(first_row, last_row, tile.rows):
                    if "a" in fetches:
                        ahead.of_a(a, a_rows, a_depths, top + lead)
                    if "c" in fetches:
                        corners = [x.shifted(batches[batch, 2] + left) for x in streamed]
                        ahead.of_c(corners, c_rows, top + tile.rows)
                    # Rows past the end repeat the last one, and are not stored.
                    repeated = [k.min(top + row, last_row - 1) for row in range(tile.rows)]
                    row_starts = [a.shifted(a_rows[row]) for row in repeated]
                    packer = (
                        (top.equals(first_row), packed_in_passing) if packing == "rows" else None
                    )
                    sums = tile_product(
                        k, tile, a.dtype, depth, number, vector, ahead.requests, packer
                    )
                    adding, finishing = (p > begin) | adds, complete & bool(epilogue)
                    for wanted in [True] if adds else [True, False]:
                        with k.when(adding.equals(wanted) & ~finishing):
                            store(sums, wanted)
                    if epilogue:
                        with k.when(finishing):
                            finish(epilogue, sums)
