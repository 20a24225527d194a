"""Computing what a run has asked for. Each stretch between two reads of a value is one plan."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from singa_lite import dtypes
from singa_lite.backend import Array, Guard, NumpyArray, Shape, hint
from singa_lite.core.cell import Cell
from singa_lite.core.context import context
from singa_lite.core.tracer import Tracer
from singa_lite.ir import devices
from singa_lite.ir.extraction import Recomputed, extracted
from singa_lite.ir.value import CONSTANT, HOST_RESULT, INPUT, Graph, Value, ancestors
from singa_lite.transforms.jit.recording import Checkpoint, Entry, Recording
from singa_lite.transforms.jit.varying import Sizes

_MOST_SEGMENTS, _MOST_VARIANTS = 256, 16
_GIVEN = (INPUT, CONSTANT)
_FEW = 64
"""This many values, of this many integers each, are cheaper to compute than to compile."""


@dataclass(eq=False, slots=True)
class Segment:
    executable: devices.Executable
    arguments: list[Value]
    state: list[Value]
    outputs: list[Value]
    guards: tuple[Guard, ...]


class Evaluator(Tracer):
    """The half of a run that knows where its values come from, and computes them.

    Writes to cells wait for the end of the run. Until then the inputs stay as they were, so any
    value can be computed at any time.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording, self.trace, self.sizes = recording, recording.trace, Sizes()
        self.cells, self.effects = [], {}
        self.known: dict[Value, Array] = {}
        """The arrays that came in, and those that earlier segments computed."""
        self.first: dict[Cell, Value] = {}
        """For each cell from outside that it has met, the input that stands for its contents."""
        self.current: dict[Cell, Value] = {}
        self.writes: dict[Cell, Value] = {}
        self.log: list[Entry | Value | Checkpoint] = []
        """What it has recorded, in order."""
        self.checkpoints = 0
        self.last_segment: Segment | None = None
        self.compiled = self.has_ended = False

    def saved_values(self) -> Iterable[Value]:
        """Those that a backward pass may yet need."""
        raise NotImplementedError

    def real_shape(self, array: Array) -> Shape:
        if not self.sizes:
            return array.shape
        return tuple([n if type(n) is int else self.sizes[n] for n in array.shape])  # type: ignore[index]

    def has_pending(self, cell: Cell) -> bool:
        return cell in self.current

    def evaluate(self, array: Array) -> NumpyArray:
        if not isinstance(array, Value):
            return array  # type: ignore[return-value]
        if (found := self._at_hand(array)) is None:
            with self.sizes:
                if (found := self._by_numpy(array)) is None:
                    found = self._end_segment(array)
        return found  # type: ignore[return-value]

    def _at_hand(self, value: Value) -> Array | None:
        if value.primitive is CONSTANT:
            return value.settings["array"]  # type: ignore[no-any-return]
        if value.primitive is INPUT and value not in self.known:
            cell = next(cell for cell, first in self.first.items() if first is value)
            cell.lent = True
            return cell.held
        return self.known.get(value)

    def _by_numpy(self, value: Value) -> Array | None:
        """Constants, and arithmetic on shapes and counts, need no plan."""
        values = ancestors([value], stop=self.known.__contains__)
        given = {
            x for y in values for x in (y, *y.inputs) if x in self.known or x.primitive is INPUT
        }
        is_small = len(values) <= _FEW and all(
            hint(y.size) <= _FEW and not dtypes.is_float(y.dtype) for y in values
        )
        if (given and not is_small) or any(y.primitive is HOST_RESULT for y in values):
            return None
        arrays: dict[Value, Any] = {x: self._at_hand(x) for x in given}
        for y in values:
            arrays[y] = arrays[y] if y in given else y.compute([arrays[x] for x in y.inputs])
        return arrays[value]  # type: ignore[no-any-return]

    def _end_segment(self, value: Value) -> Array:
        """Like eager mode, it keeps all that Python or the tape can still reach."""
        held = [cell.held for cell in self.survivors()]
        effects = set(self.effects)
        # A host call runs once, so its results cannot be computed again.
        returned = [
            y for y in self._order() if y.primitive is HOST_RESULT and y.inputs[0] in effects
        ]
        self.compute([value, *held, *self.writes.values(), *self.saved_values(), *returned])
        return self.known[value]

    def survivors(self) -> list[Cell]:
        """Its own cells that something still refers to."""
        alive = [cell for cell in map(weakref.ref.__call__, self.cells) if cell is not None]
        return [cell for cell in alive if cell.owner is self]

    def hand_over(self, commit: bool) -> None:
        """Give the surviving cells real arrays and, with `commit`, carry out the writes."""
        cells, writes = self.survivors(), self.writes if commit else {}
        # An open transaction keeps the old arrays, so there the writes get new ones.
        in_place = context.journal is None and not any(cell.owner for cell in writes)
        wanted: list[Array] = []
        for cell in cells:
            if isinstance(cell.held, Value) and (found := self._at_hand(cell.held)) is not None:
                cell.held = found
            wanted.append(cell.held)
        self.compute(
            wanted if in_place else [*wanted, *writes.values()], writes if in_place else {}
        )
        for cell in cells:
            if isinstance(cell.held, Value):
                cell.held = self.known[cell.held]
            cell.owner = None
        if not in_place:
            for cell, value in writes.items():
                cell.array = self.evaluate(value)

    def keep_inputs(self, cells: Iterable[Cell]) -> None:
        """Hold on to their contents, so that values can still be computed after the run."""
        for cell in cells:
            if self.first[cell] not in self.known:
                self.known[self.first[cell]], cell.lent = cell.held, True

    def compute(self, wanted: Iterable[Array], writes: dict[Cell, Value] | None = None) -> None:
        """Run one segment, which adds the `wanted` values to those that are known."""
        known, first, writes = self.known, self.first, writes or {}
        outputs = dict.fromkeys(
            [y for y in wanted if type(y) is Value and y not in known and y.primitive not in _GIVEN]
        )
        if not (outputs or writes or self.effects):
            return
        updates = (*map(first.get, writes), *writes.values())
        key = (
            self.last_segment,
            self.has_ended,
            self.checkpoints,
            (*outputs,),
            (*self.effects,),
            updates,
        )
        for segment in self.recording.segments.get(key, ()):
            if not segment.guards or self.sizes.satisfy(segment.guards):
                break
        else:
            segment = self._compile(key, [*outputs], writes)
        cells = dict(zip(first.values(), first))
        arguments = [known[x] if x in known else cells[x].held for x in segment.arguments]
        state = [*map(cells.__getitem__, segment.state)]
        if context.observers:
            with devices.timing_kernels(_tell_observers):
                results = segment.executable.run(arguments, state)
        else:
            results = segment.executable.run(arguments, state)
        known.update(zip(segment.outputs, results))
        self.last_segment, self.effects = segment, {}

    def _compile(self, key: Hashable, outputs: list[Value], writes: dict[Cell, Value]) -> Segment:
        known, cells = self.known, {value: cell for cell, value in self.first.items()}
        updates = {self.first[cell]: new for cell, new in writes.items()}
        updates = {old: new for old, new in updates.items() if new is not old}
        ends = [*outputs, *updates.values(), *self.effects]
        values = ancestors(ends, stop=known.__contains__)
        reached = dict.fromkeys([*updates, *ends, *[x for y in values for x in y.inputs]])
        inputs = [x for x in reached if x in known or x.primitive is INPUT]
        # A plan may rearrange its state in memory, once and for all. Arguments it has to copy.
        state = [
            x
            for x in inputs
            if x in updates or (x in cells and not self.has_ended and self.is_state(cells[x]))
        ]
        is_in_state = set(state).__contains__
        arguments = [x for x in inputs if not is_in_state(x)]
        graph = Graph([*arguments, *state], outputs, updates, [*self.effects])
        graph = extracted(graph, self._order(), self._recomputed())
        examples = [known[x] if x in known else cells[x].held for x in (*arguments, *state)]
        first_guard = len(self.sizes.guards)
        executable = devices.compile_graph(graph, examples, len(state))
        guards = tuple(dict.fromkeys(self.sizes.guards[first_guard:]))
        segment, segments = (
            Segment(executable, arguments, state, outputs, guards),
            self.recording.segments,
        )
        if len(segments) >= _MOST_SEGMENTS:
            segments.pop(next(iter(segments)), None)
        segments[key] = [*segments.get(key, ())[1 - _MOST_VARIANTS :], segment]
        self.compiled = True
        return segment

    def is_state(self, cell: Cell) -> bool:
        return self.recording.is_state(cell, self.first[cell])

    def _order(self) -> dict[Value, int]:
        """Each value's turn in this run. Its number in the trace depends on the earlier runs."""
        return {value: turn for turn, value in enumerate(dict.fromkeys(_values_in(self.log)))}

    def _recomputed(self) -> list[Recomputed]:
        """The outermost checkpoints."""
        seen: dict[Value, None] = {}
        found: list[tuple[int, Recomputed]] = []

        def walk(log: Sequence[Entry | Value | Checkpoint]) -> None:
            counts = []  # How many values had been seen before each item.
            for item in log:
                counts.append(len(seen))
                if isinstance(item, Entry):
                    walk(item.log)
                elif isinstance(item, Value):
                    seen[item] = None
                else:
                    start = counts[-1 - item.length]
                    found[:] = [earlier for earlier in found if earlier[0] < start]
                    found.append((start, Recomputed([*seen][start:], set(item.results))))

        walk(self.log)
        return [stretch for _, stretch in found]


def _values_in(log: Sequence[Entry | Value | Checkpoint]) -> Iterable[Value]:
    for item in log:
        if isinstance(item, Entry):
            yield from _values_in(item.log)
        elif isinstance(item, Value):
            yield item


def _tell_observers(name: str, seconds: float) -> None:
    for observer in context.observers:
        observer.kernel_ran(name, seconds)
