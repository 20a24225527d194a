"""What a fused loop or an epilogue computes: elementwise and reduction primitives, as a list."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from singa_lite.cpu.language.functions import COSTS, ELEMENTWISE, REDUCTIONS
from singa_lite.cpu.language.kernel import Buffer
from singa_lite.cpu.language.values import Value
from singa_lite.dtypes import DType

_WORTH_PARKING = 6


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

    def reductions(self) -> list[int]:
        return [i for i, step in enumerate(self.steps) if step.name in REDUCTIONS]

    def worth_parking(self, steady: Collection[int]) -> dict[int, int]:
        """The costly steps that a later sweep needs again, with the stage that first has each."""
        stages, first_stage, parked = self.stages(), dict[int, int](), {}

        def sources(number: int) -> set[int]:
            found = {number}
            for i in range(number, -1, -1):
                if i in found and i not in steady and self.steps[i].name != "load":
                    found.update(self.steps[i].operands)
            return found.difference(steady)

        for stage in range(max(stages) + 1):
            wanted = {
                self.steps[i].operands[0] for i in self.reductions() if stages[i] == stage + 1
            }
            wanted.update(i for i in self.results if stages[i] == stage)
            for i in reversed(range(len(self.steps))):
                if i not in wanted or i in steady or self.steps[i].name == "load":
                    continue
                again = first_stage.setdefault(i, stage) < stage
                if (
                    again
                    and sum(COSTS.get(self.steps[j].name, 1) for j in sources(i)) >= _WORTH_PARKING
                ):
                    parked[i] = first_stage[i]
                else:
                    wanted.update(self.steps[i].operands)
        return parked


class Evaluation:
    """The steps of a formula at one index, emitted when first asked for."""

    def __init__(self, formula: Formula, inputs: Sequence[Buffer], index: Any, known: Any) -> None:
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
