"""Planning a fused loop: the order of its axes, its parts, and the width of its vectors.

The kernel is a `schedule` of loops over the axes that are kept, around `sweeps` of those reduced.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from singa_lite.backend.sizes import Dim, Size, is_multiple, larger, same, varies
from singa_lite.cpu.kernels.formulas import Formula, Term
from singa_lite.cpu.kernels.loops.schedule import fused_loop
from singa_lite.cpu.kernels.loops.sweeps import LONGEST_COLUMN, LONGEST_ROW, Variant
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.functions import COSTS, REDUCTIONS
from singa_lite.cpu.runtime import pool
from singa_lite.cpu.runtime.launch import Launch, Settings
from singa_lite.cpu.runtime.varying import at_least, ceil_div, typical
from singa_lite.cpu.runtime.views import Dims, View, coalesce, is_long, joined
from singa_lite.dtypes import float32

_BLOCK_WIDTH, _NARROWEST_BLOCK = 2048, 128
_ENOUGH_ITEMS = 16
_MOST_TAPS_WRITTEN_OUT = 9
_SHORT_ROW_VECTORS = 8
_MOST_TOTALS_PER_SWEEP = 16 * LONGEST_COLUMN


def sweeps_at_once(like: View, axes: Sequence[int]) -> bool:
    """Whether a reduction of `like` is short enough for its result to be used in the same loop."""
    length = math.prod(like.shape[axis] for axis in axes)
    along_rows = bool(axes) and like.order[-1] in axes
    if not isinstance(length, Size):
        return length <= (_longest_row(like, length) if along_rows else LONGEST_COLUMN)
    # Rows, as of a softmax, gain much and are seldom too long. Other guards would often fail.
    if not along_rows or same(length, like.size) or typical(length) > LONGEST_ROW:
        return False
    # The room for spills counts on at least two elements in each vector.
    return bool(length <= LONGEST_ROW and like.shape[like.order[-1]] > 1)


def _longest_row(like: View, length: int) -> int:
    """Longer ones, as of a vocabulary, still fit the L2 cache. There must be enough of them for the
    threads, and their vectors must be half full for the spills to have room."""
    inner = like.shape[like.order[-1]]
    fills_vectors = not isinstance(inner, Size) and inner >= 16
    are_many = typical(like.size) >= _ENOUGH_ITEMS * length
    return 4 * LONGEST_ROW if fills_vectors and are_many else LONGEST_ROW


class _Cut(NamedTuple):
    """How a long reduction is cut up. Each position of the `leading` swept axes, and each of
    `parts` pieces of the next axis, has totals of its own."""

    leading: int
    parts: Dim
    length: Dim

    @staticmethod
    def of(sizes: Dims, longest: int) -> "_Cut":
        leading = next(
            i for i in range(len(sizes)) if typical(math.prod(sizes[i + 1 :])) <= longest
        )
        most = larger(longest // larger(math.prod(sizes[leading + 1 :]), 1), 1)
        return _Cut(leading, larger(ceil_div(sizes[leading], most), 1), most)


def loop(
    formula: Formula,
    inputs: Sequence[View],
    outputs: Sequence[View],
    like: View,
    axes: Sequence[int] = (),
    in_one_sweep: bool = False,
) -> list[Launch]:
    """Evaluate `formula` over the shape of `like` and in its memory order, reducing along `axes`.

    The views broadcast to that shape. With `formula.adds`, elements along `axes` may coincide.
    """
    if like.is_empty:
        return []
    views = [view.broadcast_to(like.shape) for view in (*inputs, *outputs)]
    order = [axis for axis in like.order if is_long(like.shape[axis])]
    swept = coalesce(views, [axis for axis in order if axis in axes])
    kept = coalesce(views, [axis for axis in order if axis not in axes])
    columns = not order or order[-1] not in axes
    if columns and not kept[0].ndim:
        kept = [view.strided([1], [0]) for view in kept]

    sizes = swept[0].shape
    cut = _Cut(0, 1, sizes[0] if sizes else 1)
    if sizes and not (in_one_sweep or formula.adds or formula.uses_totals()):
        cut = _Cut.of(sizes, LONGEST_COLUMN if columns else LONGEST_ROW)

    def arranged(kept: View, swept: View, part_stride: Dim = 0) -> View:
        """As (part, *leading swept axes, *kept axes, *other swept axes), then any columns."""
        whole = joined(kept.strided([cut.parts], [part_stride]), swept, kept)
        leading, others = range(1, 1 + cut.leading), range(1 + cut.leading, 1 + swept.ndim)
        outer = list(range(1 + swept.ndim, whole.ndim))
        last = [outer.pop()] if columns else []
        return whole.transpose(0, *leading, *outer, *others, *last)

    arguments = [arranged(*pair) for pair in zip(kept, swept)]
    finishing: list[Launch] = []
    for i, result in enumerate(formula.results, len(inputs)):
        name, _, dtype = formula.terms[result]
        if name in REDUCTIONS and (is_long(cut.parts) or cut.leading):
            totals = View.new((cut.parts, *sizes[: cut.leading], *kept[i].shape), dtype)
            by_part, *strides = totals.strides
            by_leading, by_kept = strides[: cut.leading], strides[cut.leading :]
            arguments[i] = arranged(
                totals.strided(kept[i].shape, by_kept),
                totals.strided(sizes, by_leading + [0] * (len(sizes) - cut.leading)),
                by_part,
            )
            finishing += _combine(name, totals, kept[i], 1 + cut.leading)
    xs, ys = arguments[: len(inputs)], arguments[len(inputs) :]
    count = len(sizes) - cut.leading
    return [_launch(formula, xs, ys, like.size, count, columns, cut.length), *finishing]


def _launch(
    formula: Formula, xs: list[View], ys: list[View], size: Dim, swept: int, columns: bool,
    part_length: Dim,
) -> Launch:  # fmt: skip
    """For views that `loop` has arranged, over `size` elements in all."""
    shape = ys[0].shape
    last, widths = shape[-1], _widths(formula, shape[-1], swept > 0, columns)
    lanes = max(n for n in widths if n == widths[0] or is_multiple(last, n))
    grid = list(shape[: len(shape) - swept - (1 if columns else 0)])
    items, threads = max(typical(math.prod(grid)), 1), pool.get_num_threads()
    enough = max(_ENOUGH_ITEMS, 2 * threads)
    few_items, block_width = items < enough, _BLOCK_WIDTH
    # Columns are independent, so cutting them up to suit the threads changes no bits.
    if columns and few_items and swept:
        share = typical(last) * items // threads
        lanes = max(n for n in widths if n == widths[0] or n <= min(lanes, share))
        block_width = lanes
    elif columns and few_items and typical(size) > 2 * _BLOCK_WIDTH:
        share = typical(last) * items // enough
        block_width = min(max(share // _NARROWEST_BLOCK, 1) * _NARROWEST_BLOCK, _BLOCK_WIDTH)
    blocked = columns and (typical(last) > block_width or (few_items and isinstance(last, Size)))
    if blocked:
        grid.append(ceil_div(last, block_width))
    # Finding an item's place costs divisions, which only a long last axis spreads thin.
    while not blocked and typical(grid[-1]) < 8 and typical(math.prod(grid[:-1])) >= 4 * enough:
        grid.pop()
    window = _small_window(shape[-1 - swept : -1]) if columns else ()
    variant = Variant(formula, swept, columns, lanes, not is_multiple(last, lanes), blocked, window)
    # The width decides the order in which a row is added up, so it is what a fixed size would get.
    special_cases: list[tuple[Dim, Settings]] = []
    if isinstance(last, Size) and not columns and formula.reductions():
        for n in widths[widths.index(lanes) + 1 :]:
            wider = variant._replace(lanes=n, ragged=False)
            special_cases.append((1 - at_least(last % n, 1), {"variant": wider}))
    work = sum(3 * COSTS.get(term.name, 0.2) for term in formula.terms) + 3 * len(xs + ys)
    # A row's last, masked vector overlaps the next row. In place, that would wait for its store.
    is_short = typical(last) < lanes * (_SHORT_ROW_VECTORS if swept and not columns else 1)
    stalls = variant.ragged and is_short and lanes < typical(size)
    return Launch(
        fused_loop,
        grid,
        [xs, ys, part_length, block_width],
        {"variant": variant},
        cycles=size * round(work) // min(typical(last), 16),
        label=" ".join(dict.fromkeys(t.name for t in formula.terms if t.name != "load")) or "copy",
        in_place=[] if stalls else _in_place(formula, xs, ys),
        special_cases=special_cases,
    )


def _small_window(sizes: Dims) -> tuple[int, ...]:
    """The `sizes`, if loops over them would cost more than their work, as in 3x3 pooling."""
    is_small = len(sizes) > 1 and not varies(sizes) and math.prod(sizes) <= _MOST_TAPS_WRITTEN_OUT
    return tuple(map(int, sizes)) if is_small else ()


def _in_place(formula: Formula, inputs: list[View], outputs: list[View]) -> list[tuple[View, View]]:
    """An output can take an input's place if the last sweep writes it, an element at a time."""
    stages = formula.stages()
    whole = [
        (y, stages[term])
        for y, term in zip(outputs, formula.results)
        if not any(is_long(n) and same(s, 0) for n, s in zip(y.shape[1:], y.strides[1:]))
        and formula.terms[term].name not in REDUCTIONS
    ]
    reducing = [stages[i] - 1 for i in formula.reductions()]
    last = max([0, *reducing, *[stage for _, stage in whole]])
    return [
        (x, y)
        for y, stage in whole
        for x in inputs
        if stage == last and x.dtype.itemsize == y.dtype.itemsize and x.same_places(y)
    ]


def _widths(formula: Formula, length: Dim, sweeps: bool, columns: bool) -> list[int]:
    """The numbers of lanes to choose from. Several registers at a time keep the core busy where
    running totals or long functions would wait in line."""
    if not is_long(length):
        return [1]
    lanes = targets.current().lanes(float32)
    if columns and any(same(length, n) for n in (4, 8) if n < lanes):  # These need no masks.
        return [int(length)]
    if any(term.name in COSTS for term in formula.terms):
        return [lanes, 2 * lanes]
    return [lanes, 2 * lanes, 4 * lanes] if sweeps else [lanes]


def _combine(reduction: str, parts: View, total: View, rank: int) -> list[Launch]:
    """Reduce `parts` along their first `rank` axes."""
    formula = Formula((Term("load", (0,), total.dtype), Term(reduction, (0,), total.dtype)), (1,))
    count = math.prod(parts.shape[:rank])
    few = isinstance(count, Size) or count <= _MOST_TOTALS_PER_SWEEP
    return loop(formula, [parts], [total], parts, range(rank), in_one_sweep=few)


def add_up(parts: View, total: View) -> list[Launch]:
    """The sum of `parts` along their first axis."""
    return _combine("sum", parts, total, 1)
