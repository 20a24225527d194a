"""The fused loop's kernel: a formula over one shape, with a sweep for each stage of reductions."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from singa_lite.cpu.kernels.formulas import Evaluation, Formula
from singa_lite.cpu.language.functions import REDUCTIONS
from singa_lite.cpu.language.kernel import Buffer, Index, Kernel, Lanes, is_known
from singa_lite.cpu.language.values import Value, across_lanes

LONGEST_ROW, LONGEST_COLUMN = 16384, 512
"""The longest reductions that one item does alone. Longer ones are done in parts, which keeps the
data in cache, the threads busy and the rounding error small."""
_MOST_PARKED = 3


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

    An item goes through whichever kept axes the grid leaves out. It sweeps its part of the swept
    axes once for each stage of reductions, parking costly values that a later sweep needs. Vectors
    run along the last axis, so with `columns` each lane has totals of its own.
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

    def completed(position: list[Value]) -> Iterator[list[Value]]:
        if len(position) == sweep_axes.start:
            yield position
            return
        for i in k.range(shape[len(position)]):
            yield from completed([*position, i])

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
            visited = k.variable(0)
            for at in sweep(outer[0], sweep_axes) if totals or moving else ():
                values = Evaluation(formula, inputs, (*outer, *at, *column), fixed.known)
                slot = Lanes(visited.value, lanes)
                visited.value += lanes
                values.known |= {i: lot[slot] for i, first, lot in parking if first < stage}
                for i, first, lot in parking:
                    if first == stage:
                        lot[slot] = values[i]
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
    room = 8 * LONGEST_ROW  # Rows of two elements take a whole vector each.
    parked = formula.worth_parking(steady(sweep_axes, True)).items() if swept else ()
    parking = [
        (i, first, k.scratch((room,), steps[i].dtype)) for i, first in islice(parked, _MOST_PARKED)
    ]
    if blocked:
        for position, first, last in k.runs():
            for at in k.vectors(first * block, k.min(last * block, shape[-1]), lanes, ragged):
                item(position, [at])
        return
    for start in k.parallel():
        for position in completed(start):
            if not columns:
                item(position, [])
                continue
            for at in k.vectors(0, shape[-1], lanes, ragged):
                item(position, [at])
