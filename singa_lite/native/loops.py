"""The fused loop: any run of elementwise and reduction primitives over one shape, as one kernel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from singa_lite.dtypes import DType, float32
from singa_lite.native import target as targets
from singa_lite.native.functions import COSTS, ELEMENTWISE, REDUCTIONS, across_lanes
from singa_lite.native.language import Buffer, Index, Kernel, Lanes, is_known
from singa_lite.native.launch import Launch
from singa_lite.native.values import Value
from singa_lite.native.views import View, coalesce, joined

# The longest reductions that one item does alone. Longer ones are done in parts, which keeps the
# data in cache, the threads busy and the rounding error small.
_LONGEST_ROW, _LONGEST_COLUMN = 16384, 512
_BLOCK, _ENOUGH_ITEMS = 2048, 16


class Step(NamedTuple):
    """A primitive on the results of earlier steps; or "load", whose operand numbers an input."""

    name: str
    operands: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Formula:
    """Output i is the value of step `results[i]`. With `adds`, it is added to what is there."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    adds: bool = False

    def stages(self) -> list[int]:
        """For each step, how many reductions in a row must finish before it is known."""
        stages: list[int] = []
        for name, operands, _ in self.steps:
            before = 0 if name == "load" else max(stages[i] for i in operands)
            stages.append(before + (name in REDUCTIONS))
        return stages


class Evaluation:
    """The steps of a formula at one index, emitted when first asked for."""

    def __init__(self, formula: Formula, inputs: list[Buffer], index: Any, known: Any) -> None:
        self.steps, self.inputs, self.index = formula.steps, inputs, index
        self.known: dict[int, Value] = dict(known)

    def __getitem__(self, number: int) -> Value:
        if number not in self.known:
            name, operands, dtype = self.steps[number]
            if name == "load":
                self.known[number] = self.inputs[operands[0]][self.index]
            else:
                values = [self[i] for i in operands]
                is_cast = name == "cast"
                self.known[number] = (
                    values[0].astype(dtype) if is_cast else ELEMENTWISE[name](*values)
                )
        return self.known[number]


def fused_loop(
    k: Kernel,
    inputs: list[Buffer],
    outputs: list[Buffer],
    part_length: Value,
    block: Value,
    *,
    formula: Formula,
    swept: int,
    columns: bool,
    lanes: int,
    ragged: bool,
    blocked: bool,
) -> None:
    """The axes are (part, *kept, *swept), then with `columns` one more kept axis.

    An item sweeps its part of the swept axes once for each stage of reductions. Vectors run along
    the last axis, so with `columns` each lane has totals of its own.
    """
    shape, steps, stages = outputs[0].shape, formula.steps, formula.stages()
    sweep_axes = range(len(shape) - columns - swept, len(shape) - columns)

    def moves(buffer: Buffer, axes: Sequence[int]) -> bool:
        return not all(is_known(buffer.strides[axis], 0) for axis in axes)

    def steady(axes: Sequence[int], reductions_are: bool) -> list[int]:
        """The steps that have one value all along `axes`."""
        found: list[int] = []
        for i, (name, operands, _) in enumerate(steps):
            if name == "load":
                found += [] if moves(inputs[operands[0]], axes) else [i]
            elif reductions_are if name in REDUCTIONS else set(operands) <= set(found):
                found.append(i)
        return found

    def sweep(part: Value, axes: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        if not axes:
            yield ()
            return
        start: Index = 0
        stop = shape[axes[0]]
        if axes[0] == sweep_axes[0]:
            start, stop = part * part_length, k.min((part + 1) * part_length, stop)
        last = axes[0] == len(shape) - 1
        for i in k.vectors(start, stop, lanes, ragged) if last else k.range(start, stop):
            yield from ((i, *rest) for rest in sweep(part, axes[1:]))

    def store(values: Evaluation, chosen: list[tuple[Buffer, int]]) -> None:
        # Every load comes before any store, since an output may take the place of an input.
        for output, value in [(output, values[step]) for output, step in chosen]:
            output[values.index] = output[values.index] + value if formula.adds else value

    def item(outer: list[Value], column: list[Lanes]) -> None:
        fixed = Evaluation(formula, inputs, (*outer, *[0] * swept, *column), constants.known)
        results = list(zip(outputs, formula.results))
        for stage in range(max(stages) + 1):
            for step in steady(sweep_axes, True) if swept else ():
                if stages[step] == stage:
                    fixed[step]
            totals = {
                i: k.variable(k.value(REDUCTIONS[name][1](dtype), dtype, lanes))
                for i, (name, _, dtype) in enumerate(steps)
                if name in REDUCTIONS and stages[i] == stage + 1
            }
            now = [(output, step) for output, step in results if stages[step] == stage]
            moving = [(output, step) for output, step in now if moves(output, sweep_axes)]
            for at in sweep(outer[0], sweep_axes) if totals or moving else ():
                values = Evaluation(formula, inputs, (*outer, *at, *column), fixed.known)
                for i, total in totals.items():
                    combined = REDUCTIONS[steps[i].name][0](
                        total.value, values[steps[i].operands[0]]
                    )
                    mask = None if columns else at[-1].mask
                    total.value = combined if mask is None else k.where(mask, combined, total.value)
                store(values, moving)
            store(fixed, [(output, step) for output, step in now if not moves(output, sweep_axes)])
            for i, total in totals.items():
                combine = REDUCTIONS[steps[i].name][0]
                fixed.known[i] = total.value if columns else across_lanes(combine, total.value)

    constants = Evaluation(formula, inputs, (0,) * len(shape), {})
    for step in steady(range(len(shape)), False):
        constants[step]
    if not columns:
        for position in k.parallel():
            item(position, [])
    elif blocked:
        for position, first, last in k.runs():
            for at in k.vectors(first * block, k.min(last * block, shape[-1]), lanes, ragged):
                item(position, [at])
    else:
        for position in k.parallel():
            for at in k.vectors(0, shape[-1], lanes, ragged):
                item(position, [at])


def sweeps_at_once(like: View, axes: Sequence[int]) -> bool:
    """Whether a reduction of `like` is short enough for its result to be used in the same loop."""
    columns = not axes or like.order[-1] not in axes
    return math.prod(like.shape[a] for a in axes) <= (_LONGEST_COLUMN if columns else _LONGEST_ROW)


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
    longest = math.inf if formula.adds else (_LONGEST_COLUMN if columns else _LONGEST_ROW)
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
    settings = {
        "formula": formula,
        "swept": count,
        "columns": columns,
        "lanes": lanes,
        "ragged": bool(shape[-1] % lanes),
        "blocked": blocked,
    }
    work = len(views) * 3 + sum(3 * COSTS.get(step.name, 0.2) for step in formula.steps)
    launch = Launch(
        fused_loop,
        grid,
        [arguments[: len(inputs)], arguments[len(inputs) :], part_length, block],
        settings,
        cycles=like.size * work / min(shape[-1], 16),
        label=" ".join(dict.fromkeys(s.name for s in formula.steps if s.name != "load")) or "copy",
        in_place=_in_place(formula, arguments[: len(inputs)], arguments[len(inputs) :], like.size),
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
    reducing = [stage - 1 for stage, step in zip(stages, formula.steps) if step.name in REDUCTIONS]
    last = max([0, *reducing, *[stage for _, stage in whole]])
    return [
        (x, y)
        for y, stage in whole
        for x in inputs
        if stage == last and x.dtype.itemsize == y.dtype.itemsize and x.same_places(y)
    ]


def _lanes(formula: Formula, length: int, sweeps: bool) -> int:
    """A sweep takes several registers at a time, so that its additions do not wait in line."""
    lanes = targets.current().lanes(float32)
    if length == 1:
        return 1
    short = sweeps and not any(step.name in COSTS for step in formula.steps)
    widths = [lanes * n for n in ((4, 2) if short else ()) if length % (lanes * n) == 0]
    return max([lanes, *widths])


def add_up(parts: View, total: View) -> list[Launch]:
    """The sum of `parts` along their first axis."""
    formula = Formula((Step("load", (0,), total.dtype), Step("sum", (0,), total.dtype)), (1,))
    return loop(formula, [parts], [total], parts, [0])
