"""The body of a fused loop: one sweep along the reduced axes for each stage of its formula.

A softmax over a row takes three sweeps:

    stage 0:  for x in row:  m = max(m, x)
    stage 1:  for x in row:  e = exp(x - m);  s += e;  spill e
    stage 2:  for e in the spill:  store e / s

A term that has one value all along the sweep is computed before it. A costly term that a later
sweep needs again is spilled to scratch memory, and a cheap one is computed again.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from singa_lite.cpu.kernels.formulas import Evaluation, Formula
from singa_lite.cpu.language.buffers import Buffer, Lanes, is_known
from singa_lite.cpu.language.expressions import Expr, Index, Variable, across_lanes
from singa_lite.cpu.language.functions import REDUCTIONS
from singa_lite.cpu.language.kernel import Kernel

LONGEST_ROW, LONGEST_COLUMN = 16384, 512
"""The longest reductions that one item does alone. Longer ones are done in parts, which keeps the
data in cache, the threads busy and the rounding error small."""
_MOST_SPILLS = 3
_SPILL_ELEMENTS = 8 * LONGEST_ROW  # Rows of two elements take a whole vector each.

Position = tuple[Index | Lanes, ...]


class Variant(NamedTuple):
    """What is compiled in. The axes are (part, *kept, *swept), and with `columns` one more."""

    formula: Formula
    swept: int
    """How many axes are reduced."""
    columns: bool
    """Whether vectors run along a last axis that is kept, so that each lane has its own totals."""
    lanes: int
    ragged: bool
    """Whether the last axis may end in part of a vector."""
    blocked: bool
    """Whether the grid's last axis cuts the columns into blocks."""
    window: tuple[int, ...] = ()
    """The sizes of the swept axes, if they are so short that their loops are written out."""


class _Spill(NamedTuple):
    term: int
    stage: int
    """The stage that computes it."""
    memory: Buffer


class _Output(NamedTuple):
    buffer: Buffer
    term: int


class Sweeps:
    """Emits the work at one position of the kept axes."""

    def __init__(
        self, k: Kernel, inputs: list[Buffer], outputs: list[Buffer], part_length: Expr,
        variant: Variant,
    ) -> None:  # fmt: skip
        self.k, self.inputs, self.part_length, self.variant = k, inputs, part_length, variant
        self.formula = formula = variant.formula
        self.outputs = [*map(_Output, outputs, formula.results)]
        self.shape, self.stages = outputs[0].shape, formula.stages()
        end = len(self.shape) - 1 if variant.columns else len(self.shape)
        self.axes = range(end - variant.swept, end)

        self.constants = Evaluation(formula, inputs, (0,) * len(self.shape), {})
        self.constants.compute(formula.invariant(self._still(range(len(self.shape))), False))
        self.invariant: list[int] = []
        self.spills: list[_Spill] = []
        if variant.swept:
            self.invariant = formula.invariant(self._still(self.axes), True)
            for term, stage in islice(formula.worth_spilling(self.invariant).items(), _MOST_SPILLS):
                memory = k.scratch((_SPILL_ELEMENTS,), formula.terms[term].dtype)
                self.spills.append(_Spill(term, stage, memory))

    def _still(self, axes: Sequence[int]) -> set[int]:
        """The inputs that are broadcast along `axes`."""
        return {i for i, x in enumerate(self.inputs) if not _moves(x, axes)}

    def run(self, outer: Sequence[Expr], *column: Lanes) -> None:
        """`outer` is the part and the position on the kept axes, short of any `column`."""
        start = (*outer, *[0] * self.variant.swept, *column)
        fixed = Evaluation(self.formula, self.inputs, start, self.constants.known)
        for stage in range(max(self.stages) + 1):
            fixed.compute(term for term in self.invariant if self.stages[term] == stage)
            totals = self._new_totals(stage)
            due = [y for y in self.outputs if self.stages[y.term] == stage]
            moving = [y for y in due if _moves(y.buffer, self.axes)]
            if totals or moving:
                for values in self._sweep(stage, fixed, outer, column):
                    self._accumulate(totals, values)
                    self._store(moving, values)
            self._store([y for y in due if not _moves(y.buffer, self.axes)], fixed)
            for term, total in totals.items():
                fixed.known[term] = total.value
                if not self.variant.columns:
                    combine = REDUCTIONS[self.formula.terms[term].name].combine
                    fixed.known[term] = across_lanes(combine, fixed.known[term])

    def _new_totals(self, stage: int) -> dict[int, Variable]:
        """One for each reduction whose operand is known at `stage`."""
        k, totals = self.k, {}
        for term in self.formula.reductions():
            if self.stages[term] == stage + 1:
                name, _, dtype = self.formula.terms[term]
                identity = REDUCTIONS[name].identity(dtype)
                totals[term] = k.variable(k.value(identity, dtype, self.variant.lanes))
        return totals

    def _sweep(
        self, stage: int, fixed: Evaluation, outer: Sequence[Expr], column: Sequence[Lanes]
    ) -> Iterator[Evaluation]:
        """The formula at each position of the swept axes."""
        visited = self.k.variable(0)
        for at in self._positions(outer[0], self.axes):
            values = Evaluation(self.formula, self.inputs, (*outer, *at, *column), fixed.known)
            slot = Lanes(visited.value, self.variant.lanes)
            visited.value += self.variant.lanes
            for spill in self.spills:
                if spill.stage < stage:
                    values.known[spill.term] = spill.memory[slot]
            for spill in self.spills:
                if spill.stage == stage:
                    spill.memory[slot] = values[spill.term]
            yield values

    def _positions(self, part: Expr, axes: Sequence[int]) -> Iterator[Position]:
        """Nested loops over `axes`. Of the first swept axis, they cover only `part`."""
        if not axes:
            yield ()
            return
        if self.variant.window:
            yield from np.ndindex(self.variant.window)
            return
        k, axis = self.k, axes[0]
        start: Index = 0
        stop = self.shape[axis]
        if axis == self.axes[0]:
            start, stop = part * self.part_length, k.min((part + 1) * self.part_length, stop)
        indices: Iterator[Expr | Lanes]
        if axis == len(self.shape) - 1:
            indices = k.vectors(start, stop, self.variant.lanes, self.variant.ragged)
        else:
            indices = k.range(start, stop)
        for i in indices:
            for rest in self._positions(part, axes[1:]):
                yield (i, *rest)

    def _accumulate(self, totals: dict[int, Variable], values: Evaluation) -> None:
        for term, total in totals.items():
            name, (operand,), _ = self.formula.terms[term]
            combined = REDUCTIONS[name].combine(total.value, values[operand])
            mask = None if self.variant.columns else values.index[-1].mask
            total.value = combined if mask is None else self.k.where(mask, combined, total.value)

    def _store(self, outputs: list[_Output], values: Evaluation) -> None:
        # Every load comes before any store, since an output may take the place of an input.
        values.compute(y.term for y in outputs)
        for y, term in outputs:
            y[values.index] = y[values.index] + values[term] if self.formula.adds else values[term]


def _moves(buffer: Buffer, axes: Sequence[int]) -> bool:
    return not all(is_known(buffer.strides[axis], 0) for axis in axes)
