"""From scheduled values to launches of kernels, or where there is none, to steps on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from singa_lite import backend
from singa_lite.cpu.kernels import copies, loops, products
from singa_lite.cpu.kernels.epilogues import Epilogue
from singa_lite.cpu.kernels.formulas import Formula, Step
from singa_lite.cpu.lowering.fusion import Group, Schedule
from singa_lite.cpu.lowering.layout import unfolded
from singa_lite.cpu.lowering.planners import planned
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.views import Block, View
from singa_lite.ir.value import HOST_CALL, HOST_RESULT, Value


@dataclass
class HostStep:
    """Python in the middle of a plan: `outputs = function(*inputs)`. None discards a result."""

    function: Callable[..., Sequence[Any]]
    inputs: list[View]
    outputs: list[View | None]
    label: str

    def views(self) -> list[View]:
        return [view for view in (*self.inputs, *self.outputs) if view is not None]

    def overwrites(self) -> list[tuple[Block, Block]]:
        return []


Steps = list[Launch | HostStep]
_FURTHEST_EPILOGUE = 8
"""A product waits this many steps at most for its epilogue, since its inputs stay in memory."""


class Lowering:
    """`steps` does what the schedule says."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.views = schedule, schedule.layout.views
        self.steps: Steps = []
        self._packed: dict[tuple[Value, int], View] = {}
        carried = dict(filter(None, map(self._epilogue_at, range(len(schedule.steps)))))
        waiting = {product for product, _ in carried.values()}
        for step in schedule.steps:
            if isinstance(step, Group):
                self.steps += self._alone(*carried[step]) if step in carried else self._group(step)
            elif step.primitive is HOST_CALL:
                self.steps.append(self._host_call(step))
            elif step.primitive is not HOST_RESULT and step not in waiting:
                self.steps += self._recurrent(step) if self._recurs(step) else self._alone(step)

    def _formula(self, group: Group, results: Sequence[Value]) -> tuple[Formula, list[Value]]:
        """The formula for `results`, and the values that it loads."""
        members, steps, leaves = {*group.roots, *group.repeated}, list[Step](), list[Value]()
        numbers: dict[Value, int] = {}

        def number(value: Value) -> int:
            if value not in numbers:
                if value in members or value in self.schedule.inlined:
                    operands = tuple(map(number, value.inputs))
                    steps.append(Step(value.primitive.name, operands, value.dtype))
                else:
                    steps.append(Step("load", (len(leaves),), value.dtype))
                    leaves.append(value)
                numbers[value] = len(steps) - 1
            return numbers[value]

        numbered = tuple(map(number, results))
        return Formula(tuple(steps), numbered), leaves

    def _kept(self, group: Group) -> list[Value]:
        return [root for root in group.roots if root in self.schedule.stored]

    def _places(self, values: Sequence[Value]) -> list[View]:
        return [self.views[value] for value in values]

    def _group(self, group: Group) -> Sequence[Launch]:
        if group.roots[0].primitive is backend.fold:
            return self._fold(group)
        formula, leaves = self._formula(group, kept := self._kept(group))
        like, xs, ys = self.views[group.domain], self._places(leaves), self._places(kept)
        inputs, outputs = ([copies.with_the_grain(v, like) for v in views] for views in (xs, ys))
        return [
            *chain.from_iterable(map(copies.copy, xs, inputs)),
            *loops.loop(formula, inputs, outputs, like, group.axes),
            *chain.from_iterable(map(copies.copy, outputs, ys)),
        ]

    def _fold(self, group: Group) -> Sequence[Launch]:
        """The patches are stored, or added, through the view that would unfold the result."""
        image, window = self.views[group.roots[0]], group.roots[0].settings["window"]
        formula, leaves = self._formula(group, [group.domain])
        patches = unfolded(image, window)
        overlaps = any(span > stride for span, stride in zip(window.spans, window.strides))
        clearing = copies.fill(image, 0) if overlaps or patches.size < image.size else []
        formula, shared = (
            replace(formula, adds=overlaps),
            range(2, patches.ndim) if overlaps else (),
        )
        return clearing + loops.loop(formula, self._places(leaves), [patches], patches, shared)

    def _epilogue_at(self, position: int) -> tuple[Group, tuple[Value, Epilogue]] | None:
        """If the step there is the first to read a recent product, that product can carry it."""
        group = self.schedule.steps[position]
        if not isinstance(group, Group) or group.axes or group.roots[0].primitive is backend.fold:
            return None
        kept = self._kept(group)
        if any(root in self.schedule.updated for root in kept):
            return None  # A loop of its own can overwrite the state in place.
        for x in self._formula(group, kept)[1]:
            readers = self.schedule.readers[self.views[x].block]
            near = position - self.schedule.position[x] <= _FURTHEST_EPILOGUE
            if not (near and self._carries(x)) or x.shape != group.domain.shape:
                continue
            formula, leaves = self._formula(group, [x, *kept])
            place, outputs = self.views[x], self._places([x, *kept])
            if readers == {position} and x not in self.schedule.layout.ends:
                # Nothing else reads it, so its partial sums go where the first result will.
                formula, outputs = replace(formula, results=formula.results[1:]), outputs[1:]
                place = outputs[0] if outputs[0].dtype == x.dtype else place
            others = self._places(leaves[1:])
            epilogue = Epilogue(formula, [place, *others], outputs, place)
            first = min(readers) == position and all(
                v.block is not self.views[x].block for v in others
            )
            if first and place.order == self.views[x].order and epilogue.fits():
                return group, (x, epilogue)
        return None

    def _carries(self, value: Value) -> bool:
        is_product = value.primitive in (backend.matmul, backend.conv) and value.dtype.char in "fd"
        return is_product and value.settings.get("groups", 1) == 1 and not self._recurs(value)

    def _recurs(self, value: Value) -> bool:
        """Whether `value` is one of many products with one matrix, as in a recurrent layer."""
        if value.primitive is not backend.matmul or value.ndim != 2 or value.dtype.char not in "fd":
            return False
        weight = value.inputs[1]
        reused = len(self.schedule.layout.users[weight]) > 3
        return reused and self.views[value].strides[1] == 1 and weight.size > 0

    def _recurrent(self, value: Value) -> Sequence[Launch]:
        (x, weight), packing = value.inputs, list[Launch]()
        width = products.panel_width(y := self.views[value])
        if (weight, width) not in self._packed:
            self._packed[weight, width], packing = products.packed(self.views[weight], width)
        launches = products.matmul_packed(self.views[x], self._packed[weight, width], y)
        return [replace(launch, label="matmul") for launch in packing + launches]

    def _alone(self, value: Value, then: Epilogue | None = None) -> Sequence[Launch | HostStep]:
        name, xs = value.primitive.name, self._places(value.inputs)
        y, extra = (then.product, {"then": then}) if then else (self.views[value], {})
        on_host = HostStep(lambda *arrays: [value.compute(arrays)], xs, [y], f"{name} (NumPy)")
        if (launches := planned(value.primitive, y, xs, value.settings | extra)) is None:
            return [on_host]
        can_fail = value.primitive in (backend.check, backend.take, backend.scatter)
        return [
            replace(launch, label=launch.label or name, explain=on_host if can_fail else None)
            for launch in launches
            if math.prod(launch.grid)
        ]

    def _host_call(self, call: Value) -> HostStep:
        function, specs = call.settings["function"], call.settings["specs"]
        used = {y.settings["position"]: self.views[y] for y in self.schedule.layout.users[call]}
        inputs, outputs = self._places(call.inputs), [*map(used.get, range(len(specs)))]
        return HostStep(function, inputs, outputs, "host call")
