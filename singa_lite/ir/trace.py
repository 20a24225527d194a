"""Recording primitives, and the cells through which recorded code reads and writes state."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from singa_lite import backend
from singa_lite.backend import Array, NumpyArray, Primitive, Spec, spec_of
from singa_lite.callers import SourceLine, users_line
from singa_lite.dtypes import bool_
from singa_lite.ir.value import (
    CONSTANT,
    HOST_CALL,
    HOST_RESULT,
    INPUT,
    HostFunction,
    Value,
    ancestors,
)


class _Active(threading.local):
    trace: Trace | None = None
    suspended: Trace | None = None
    on_kernel: Callable[[str, float], None] | None = None
    """While profiling, is told the name and the seconds of each step of a plan."""


active = _Active()


class Obstacle(NamedTuple):
    """Why a trace holds for one call only."""

    cause: str
    line: SourceLine


class Cell:
    """Holds an array. Arrays never change: a write puts a new one in the cell.

    The one exception is invisible. A compiled step updates a cell's array in place when `lent` is
    false, which means that nobody else has been given it.
    """

    __slots__ = ("__weakref__", "held", "lent", "owner")

    def __init__(self, array: Array) -> None:
        self.held, self.lent = array, True
        self.owner = trace = active.trace
        if trace is not None:
            trace.own_cells.append(weakref.ref(self))

    @property
    def array(self) -> Array:
        """The contents: a symbol while tracing, unless they are a constant of the trace."""
        trace = active.trace
        if trace is self.owner:
            self.lent = True
            return self.held
        return np.asarray(self.held) if trace is None else trace.read(self)

    @array.setter
    def array(self, array: Array) -> None:
        trace = active.trace
        if trace is not None and trace is not self.owner:
            trace.write(self, array)
            return
        if trace is None and active.suspended is not None:
            active.suspended.notice_write(self)
        self.held, self.lent = array, True


class Trace:
    """Records lazily. Asked for a value, it computes just that much with NumPy and carries on.

    Traced Python therefore runs exactly once per call, whatever it does.
    """

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.effects: list[Value] = []
        self.known: dict[Value, NumpyArray] = {}
        self.reads: dict[Cell, Value] = {}
        self.writes: dict[Cell, Value] = {}
        self.own_cells: list[weakref.ref[Cell]] = []
        self.obstacle: Obstacle | None = None
        self.ran_host_code = False
        self._recorded: dict[object, Value] = {}
        self._returned: dict[Value, Sequence[Any]] = {}
        self._effects_run = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, active.trace = active.trace, self
        try:
            yield
        finally:
            active.trace = outer

    def input(self, spec: Spec, array: NumpyArray | None = None) -> Value:
        value = Value(self, INPUT, (), {}, spec)
        if array is not None:
            self.known[value] = array
        return value

    def lift(self, x: Array) -> Value:
        """x as a value of this trace."""
        if isinstance(x, Value) and x.trace is self:
            return x
        array = np.asarray(x)
        stored = array[(*[slice(None) if step else slice(1) for step in array.strides], ...)]
        key = (CONSTANT, stored.shape, stored.dtype, stored.tobytes())
        if key not in self._recorded:
            settings = {"array": stored.copy()}
            self._recorded[key] = Value(self, CONSTANT, (), settings, spec_of(stored))
        value = self._recorded[key]
        if stored.shape == array.shape:
            return value
        return self.record(backend.broadcast_to, (value,), {"shape": array.shape}, spec_of(array))

    def record(
        self,
        primitive: Primitive,
        arrays: Sequence[Array],
        settings: dict[str, Any],
        spec: Spec,
        known: Value | None = None,
    ) -> Value:
        """The value of a call, new unless it is `known`. A repeated call gets the same again."""
        inputs = tuple(map(self.lift, arrays))
        key = (primitive, inputs, repr(settings))
        if key not in self._recorded:
            self._recorded[key] = known or Value(self, primitive, inputs, settings, spec)
            if primitive.can_fail:
                self.effects.append(self._recorded[key])
        return self._recorded[key]

    def read(self, cell: Cell) -> Value:
        if cell not in self.reads:
            self.reads[cell] = self.input(spec_of(cell.held), np.asarray(cell.held))
        return self.writes.get(cell) or self.reads[cell]

    def write(self, cell: Cell, array: Array) -> None:
        self.read(cell)
        self.writes[cell] = self.lift(array)

    def notice_write(self, cell: Cell) -> None:
        """Host code wrote to `cell` behind the trace's back."""
        if self.ran_host_code:
            self.obstruct("changes a tensor from a hook or a NumPy operator")
        self.reads.pop(cell, None)
        self.writes.pop(cell, None)

    def watch(self, holder: object) -> None:
        """Traced code is about to depend on the Python attributes of `holder`."""

    def survivors(self) -> list[Cell]:
        """The cells made while recording that something still refers to."""
        return [cell for reference in self.own_cells if (cell := reference()) is not None]

    def is_numeric(self) -> bool:
        """Whether an arena can hold every value, as it cannot strings or complex numbers."""
        return not any(value.dtype.kind in "OUSc" for value in self.values)

    def obstruct(self, cause: str) -> None:
        self.obstacle = self.obstacle or Obstacle(cause, users_line())

    def evaluate(self, value: Value) -> NumpyArray:
        """Compute `value`, after every check that eager mode would have made by now."""
        self.run_effects()
        self._compute([value])
        return self.known[value]

    def run_effects(self) -> None:
        pending, self._effects_run = self.effects[self._effects_run :], len(self.effects)
        self._compute(pending)

    def _compute(self, values: list[Value]) -> None:
        for value in ancestors(values, stop=self.known.__contains__):
            arrays = [self.known[x] for x in value.inputs]
            if value.primitive is HOST_CALL:
                self._returned[value] = self._run_host_code(value.settings["function"], arrays)
                self.known[value] = np.empty(0, bool_)
            elif value.primitive is HOST_RESULT:
                returned = self._returned[value.inputs[0]]
                self.known[value] = np.asarray(returned[value.settings["position"]])
            else:
                self.known[value] = value.compute(arrays)

    def _run_host_code(self, function: HostFunction, arrays: list[NumpyArray]) -> Sequence[Any]:
        self.ran_host_code = True
        with untraced():
            return function(*arrays)

    def call(
        self, function: HostFunction, arrays: Sequence[Array], returns: Sequence[Spec] | None
    ) -> list[Array | None]:
        inputs, results = tuple(map(self.lift, arrays)), None
        specs: Sequence[Spec | None] | None = returns
        if specs is None:  # Only running it tells what it returns.
            self.run_effects()
            results = self._run_host_code(function, [self.evaluate(x) for x in inputs])
            specs = [None if result is None else spec_of(result) for result in results]
        settings = {"function": function, "specs": tuple(specs), "declared": returns is not None}
        call = Value(self, HOST_CALL, inputs, settings, Spec((0,), bool_))
        self.effects.append(call)
        if results is not None:
            self._returned[call], self.known[call] = results, np.empty(0, bool_)
        return [
            None if spec is None else Value(self, HOST_RESULT, (call,), {"position": i}, spec)
            for i, spec in enumerate(specs)
        ]

    def forget_arrays(self) -> None:
        """Keep only the structure."""
        self.known.clear()
        self._returned.clear()


@contextmanager
def untraced() -> Iterator[None]:
    """Compute at once, even inside a trace. Cells made here outlive it, as state."""
    outer = active.trace, active.suspended
    active.trace, active.suspended = None, active.trace or active.suspended
    try:
        yield
    finally:
        active.trace, active.suspended = outer


def host_call(
    function: HostFunction, arrays: Sequence[Array], returns: Sequence[Spec] | None = None
) -> Sequence[Array | None]:
    """`function(*arrays)` on real arrays, in this call and in every replay of the current trace.

    A function that declares what it `returns` need not run while tracing, and its arrays are not
    copied for it. It must then keep none of them, and touch no tensor.
    """
    trace = active.trace
    return function(*arrays) if trace is None else trace.call(function, arrays, returns)


def obstruct(cause: str) -> None:
    """Say that the current trace, if any, cannot be replayed. `cause` follows "the function"."""
    if active.trace is not None:
        active.trace.obstruct(cause)


def watch(holder: object) -> None:
    if active.trace is not None:
        active.trace.watch(holder)
