"""Repeating a run that was a single matched call, without the cost of a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from singa_lite.backend import Array
from singa_lite.core.tensor import Tensor
from singa_lite.ir.devices import Reading
from singa_lite.ir.value import Value
from singa_lite.transforms.jit.calls import RecordedCall
from singa_lite.transforms.jit.recording import Entry, Segment
from singa_lite.transforms.jit.run import Run, filled, finds_state_alike, gradients_in


@dataclass(slots=True)
class Shortcut:
    """For arguments like those of `run`: of the same shapes, all distinct, with no gradients."""

    run: Run
    entry: Entry
    segment: Segment
    argument_positions: list[int]
    output_positions: list[int]
    reading: Reading | None = None

    @classmethod
    def of(cls, run: Run, entry: Entry, arguments: Sequence[Value]) -> Shortcut | None:
        """None if the run did more than call one plan on its `arguments` and its state."""
        segment, state = run.last_segment, entry.state
        if segment is None or segment.written_arguments or entry.keeping & ~run.released:
            return None
        if state and (state.new_gradients or any(state.gradients) or any(state.arguments)):
            return None
        if not {*segment.arguments} <= {*arguments} or not {*entry.outputs} <= {*segment.outputs}:
            return None
        outputs = [segment.outputs.index(y) for y in entry.outputs if y]
        return cls(run, entry, segment, [*map(arguments.index, segment.arguments)], outputs)

    def holds(self) -> bool:
        state = self.entry.state
        return state is None or (finds_state_alike(state) and gradients_in(state) is None)

    def on_present_state(self) -> Shortcut | None:
        """One that goes on reading the state as its last call found it. None if it writes any."""
        if self.entry.state and self.entry.state.writes:
            return None
        with self.run.sizes:
            return replace(self, reading=self.segment.executable.reading(self.segment.state))

    def __call__(self, arrays: Sequence[Array]) -> Any:
        entry, run = self.entry, self.run
        arguments = [arrays[position] for position in self.argument_positions]
        if run.sizes:
            with run.sizes:
                results = self._results(arguments)
        else:
            results = self._results(arguments)
        outputs = [results[position] for position in self.output_positions]
        if entry.traced is None:
            return filled(entry.result, [*map(Tensor.wrap, outputs)])
        call = RecordedCall(run, entry, [*[None] * len(arrays), *entry.parameter_edges])
        return filled(entry.result, call.results(outputs))

    def _results(self, arguments: Sequence[Array]) -> Sequence[Array]:
        if self.reading:
            return self.reading(arguments)
        return self.segment.executable.run(arguments, self.segment.state)
