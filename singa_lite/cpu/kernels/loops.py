"""Planning a fused loop: the order of its axes, its parts, and the width of its vectors."""

import math
from collections.abc import Sequence

from singa_lite.cpu.kernels.formulas import Formula, Step
from singa_lite.cpu.kernels.loop_kernel import LONGEST_COLUMN, LONGEST_ROW, fused_loop
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.functions import COSTS, REDUCTIONS
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.views import View, coalesce, joined
from singa_lite.dtypes import float32

_BLOCK, _ENOUGH_ITEMS = 2048, 16


def sweeps_at_once(like: View, axes: Sequence[int]) -> bool:
    """Whether a reduction of `like` is short enough for its result to be used in the same loop."""
    columns = not axes or like.order[-1] not in axes
    return math.prod(like.shape[a] for a in axes) <= (LONGEST_COLUMN if columns else LONGEST_ROW)


def loop(
    formula: Formula,
    inputs: Sequence[View],
    outputs: Sequence[View],
    like: View,
    axes: Sequence[int] = (),
) -> list[Launch]:
    """Evaluate `formula` over the shape of `like` and in its memory order, reducing along `axes`.

    The views broadcast to that shape. With `formula.adds`, elements along `axes` may coincide.
    """
    if not like.size:
        return []
    views = [view.broadcast_to(like.shape) for view in (*inputs, *outputs)]
    order = [axis for axis in like.order if like.shape[axis] > 1]
    swept = coalesce(views, [axis for axis in order if axis in axes])
    kept = coalesce(views, [axis for axis in order if axis not in axes])
    columns = not order or order[-1] not in axes
    if columns and not kept[0].ndim:
        kept = [view.strided([1], [0]) for view in kept]

    # Leading swept axes, and then parts of the next one, are given totals of their own.
    longest = math.inf if formula.adds else (LONGEST_COLUMN if columns else LONGEST_ROW)
    sizes = swept[0].shape
    leading = next(i for i in range(len(sizes) + 1) if math.prod(sizes[i + 1 :]) <= longest)
    length = sizes[leading] if sizes else 1
    part_length = int(min(length, longest / math.prod(sizes[leading + 1 :])))
    parts, rank = -(-length // part_length), kept[0].ndim - columns

    def arranged(kept: View, swept: View, part_stride: int = 0) -> View:
        whole = joined(kept.strided([parts], [part_stride]), swept, kept)
        outer = range(1 + swept.ndim, 1 + swept.ndim + rank)
        lead, rest = range(1, 1 + leading), range(1 + leading, 1 + swept.ndim)
        return whole.transpose(0, *lead, *outer, *rest, *[whole.ndim - 1] * columns)

    arguments = [arranged(*pair) for pair in zip(kept, swept)]
    finishing: list[Launch] = []
    for i, step in enumerate((formula.steps[number] for number in formula.results), len(inputs)):
        if step.name in REDUCTIONS and (parts > 1 or leading):
            totals = View.new((parts, *sizes[:leading], *kept[i].shape), step.dtype)
            by_part, *strides = totals.strides
            arguments[i] = arranged(
                totals.strided(kept[i].shape, strides[leading:]),
                totals.strided(sizes, strides[:leading] + [0] * (len(sizes) - leading)),
                by_part,
            )
            total = Formula((Step("load", (0,), step.dtype), step._replace(operands=(0,))), (1,))
            finishing += loop(total, [totals], [kept[i]], totals, range(1 + leading))

    shape, count = arguments[0].shape, len(sizes) - leading
    lanes = _lanes(formula, shape[-1], bool(count))
    grid = list(shape[: len(shape) - count - columns])
    block = lanes if count and math.prod(grid) < _ENOUGH_ITEMS else _BLOCK
    if blocked := columns and shape[-1] > block:
        grid.append(-(-shape[-1] // block))
    # Finding an item's place costs divisions, which only a long last axis spreads thin.
    while not blocked and grid[-1] < 8 and math.prod(grid[:-1]) >= 4 * _ENOUGH_ITEMS:
        grid.pop()
    settings = {
        "formula": formula,
        "swept": count,
        "columns": columns,
        "lanes": lanes,
        "ragged": bool(shape[-1] % lanes),
        "blocked": blocked,
    }
    work = len(views) * 3 + sum(3 * COSTS.get(step.name, 0.2) for step in formula.steps)
    xs, ys = arguments[: len(inputs)], arguments[len(inputs) :]
    # In place, the load of a row that is shorter than a vector would wait for the last row's store.
    stalls = shape[-1] < lanes < like.size
    launch = Launch(
        fused_loop,
        grid,
        [xs, ys, part_length, block],
        settings,
        cycles=like.size * work / min(shape[-1], 16),
        label=" ".join(dict.fromkeys(s.name for s in formula.steps if s.name != "load")) or "copy",
        in_place=[] if stalls else _in_place(formula, xs, ys, like.size),
    )
    return [launch, *finishing]


def _in_place(
    formula: Formula, inputs: list[View], outputs: list[View], size: int
) -> list[tuple[View, View]]:
    """An output can take an input's place if the last sweep writes it, an element at a time."""
    stages = formula.stages()
    whole = [
        (y, stages[step])
        for y, step in zip(outputs, formula.results)
        if math.prod(n for n, stride in zip(y.shape, y.strides) if stride) >= size
        and formula.steps[step].name not in REDUCTIONS
    ]
    reducing = [stages[i] - 1 for i in formula.reductions()]
    last = max([0, *reducing, *[stage for _, stage in whole]])
    return [
        (x, y)
        for y, stage in whole
        for x in inputs
        if stage == last and x.dtype.itemsize == y.dtype.itemsize and x.same_places(y)
    ]


def _lanes(formula: Formula, length: int, sweeps: bool) -> int:
    """Several registers at a time, where running totals or long functions would wait in line."""
    lanes = targets.current().lanes(float32)
    if length == 1:
        return 1
    costly = any(step.name in COSTS for step in formula.steps)
    most = 2 if costly else 4 if sweeps else 1
    widths = [lanes * n for n in (4, 2) if n <= most and length % (lanes * n) == 0]
    return max([lanes, *widths])


def add_up(parts: View, total: View) -> list[Launch]:
    """The sum of `parts` along their first axis."""
    formula = Formula((Step("load", (0,), total.dtype), Step("sum", (0,), total.dtype)), (1,))
    return loop(formula, [parts], [total], parts, [0])
