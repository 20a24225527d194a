"""One call of a compiled function.

The function's Python always runs, so there is nothing to guess about what it reads. Its tensors
hold traced values instead of arrays, and each call that it makes into the library is looked up:

    h = x @ W       # Key: MatMul, the value of x, the value of W. Found: h's value and shape.
    y = h * scale   # `scale` has differed between calls, so it has become an input.
    optimizer(y)    # One key for the backward pass and the whole update: see `as_one_call`.

A key that is not found is traced, and added to the recording. The same work on the same values
gives the same values again, so the values that are wanted at the end name the plan that computes
them. A branch, another layer or a changed setting just leads to other values, and another plan.

Each call with a gradient leaves a node on a real tape, as in eager mode. So hooks, `retain_grad`
and results that are differentiated later need no rules of their own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from singa_lite.backend import Array, NumpyArray, Shape, Size, Spec
from singa_lite.callers import SourceLine, users_line
from singa_lite.core import tree
from singa_lite.core.cell import Cell
from singa_lite.core.composite import CompositeCall
from singa_lite.core.context import context, switched
from singa_lite.core.eager_cache import has_plain_settings
from singa_lite.core.operator import Edges, Grads, Inputs, Operator, Outputs, edges_of
from singa_lite.core.signature import Unkept
from singa_lite.core.tape import Call, Edge, Node, next_number
from singa_lite.core.tensor import Parameter, Tensor
from singa_lite.core.tracer import untraced
from singa_lite.core.transaction import Journal
from singa_lite.ir.trace import key_of
from singa_lite.ir.value import HOST_CALL, INPUT, HostFunction, Value, ancestors
from singa_lite.transforms.jit.recording import OUTPUT, Checkpoint, Entry, Recording, StateUse
from singa_lite.transforms.jit.regions import Region, is_parameter
from singa_lite.transforms.jit.segments import Evaluator

T = TypeVar("T")
_requires_grad, _hooks, _gradient = map(attrgetter, ("_requires_grad", "hooks", "_grad"))


class RecordedCall(CompositeCall):
    """A matched call on the tape. It saves nothing, since its run can compute any value again."""

    __slots__ = ("entry", "position")
    run: Run
    entry: Entry

    def __init__(self, run: Run, entry: Entry, edges: Edges) -> None:
        traced = entry.traced
        assert traced is not None
        self.edges, self.number, self.hooks, self.run = edges, next_number(), (), run
        self.op, self.traced, self.outputs = traced.op, traced, traced.unkept  # type: ignore[assignment]
        self.entry, self.position, self.inputs = entry, len(run.calls), traced.inputs  # type: ignore[assignment]
        self.refill = None
        run.calls.append(weakref.ref(self))
        if traced.keeps_any:
            run.keeping.add(self.position)

    @property
    def released(self) -> bool:  # type: ignore[override]
        return self.position in self.run.released

    def release(self) -> None:
        if self.position in self.run.keeping:
            self.run.released.add(self.position)

    def add_hook(self, when: int | str, function: Callable[..., Any]) -> Any:
        self.run.changed.add(self.position)
        return super().add_hook(when, function)

    def maker_of(self, position: int) -> Call:
        is_open = self.run is context.interpreter.tracer and not self.released
        is_composite = self.op.has_parts and self.entry.state is None and self.entry.result
        if self.inputs and not (is_open and is_composite):
            return self
        return super().maker_of(position)

    def _take_apart(self) -> None:
        self.run.leave_region()
        self.take_parts_turn([port and port.value for port in self.traced.inputs])
        self.inputs = []
        self.run.changed.add(self.position)
        self.run.keeping.discard(self.position)

    def apply_rule(self, arrived: Grads, wanted: Edges) -> Grads:
        run = context.interpreter.tracer
        assert isinstance(run, Run)
        return run.differentiate(self, arrived, wanted) if self.inputs else arrived

    def saved(self) -> Sequence[Array | None]:
        if self.position not in self.run.keeping:
            return ()
        return [*[port and port.value for port in self.traced.inputs], *self.traced.residuals]


class Run(Evaluator):
    region: Region | None = None
    """The call that is being recorded, if any."""
    first_miss: SourceLine | None = None
    turn = inputs = host_calls = 0
    """How many operators, arrays from outside, and host calls there have been."""
    is_resumed = False

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.calls: list[weakref.ref[Call]] = []
        self.plain_calls: list[weakref.ref[Call]] = []
        """Those that were traced but not recorded."""
        self.keeping: set[int] = set()
        """The positions among the `calls` of those whose backward rule reads values."""
        self.released: set[int] = set()
        self.changed: set[int] = set()
        """Likewise for those that were given hooks, or taken apart."""
        self.foreign_edges: dict[Edge, int] = {}

    # Matching calls.

    def apply(self, op: Operator, inputs: Inputs) -> Outputs:
        if self.region is not None or not op.cached:
            return self._unmatched(op, inputs)
        self.turn += 1
        tokens = self._tokens(inputs, context.recording)
        place, entry = (self.turn, type(op)), None
        key = (len(self.calls), type(op), repr(op.__dict__), *tokens)
        if not (self.sizes and place in self.recording.varying_operators):
            entry = self._find(key)
        if entry is None:
            # Among its parts, a composite's float is a number, which can become an input.
            in_parts = op.has_parts and self.recording.has_varying_floats(place, op)
            if in_parts or not has_plain_settings(op):
                return self._unmatched(op, inputs)
            general = self.recording.generalised(place, op, self.sizes)
            if any(isinstance(setting, Size) for setting in tree.leaves(vars(general))):
                key = (len(self.calls), type(op), key_of(vars(general)), *tokens)
            if (entry := self._find(key)) is None:
                return tuple(
                    self._record(key, lambda *xs: self._unmatched(general, xs), inputs, general)
                )
        if entry.is_opaque:
            return self._unmatched(op, inputs)
        return tuple(self._replay(entry, inputs))  # type: ignore[arg-type]

    def call(self, key: Hashable, function: Callable[..., T], tensors: Inputs) -> T:
        if self.region is not None or self.is_resumed:
            return function(*tensors)
        key = (len(self.calls), key, context.recording, *self._tokens(tensors, True))
        if (entry := self._find(key)) is None:
            return self._record(key, function, tensors)  # type: ignore[no-any-return]
        if entry.is_opaque:
            return function(*tensors)
        return _filled(entry.result, self._replay(entry, tensors))  # type: ignore[no-any-return]

    def differentiate(self, call: RecordedCall, arrived: Grads, wanted: Edges) -> Grads:
        """The backward rule of a recorded call is itself recorded, as one more function."""
        create_graph, mask = context.recording, (*map(bool, wanted),)
        if create_graph:
            self.leave_region()
        dys = [None if dy is None else self.value_of(dy) for dy in arrived]
        if self.region is not None:
            gradient = call.traced.gradient(dys, mask, False)
            return [port and Tensor.wrap(port.value) for port in gradient.outputs]
        key = (
            len(self.calls),
            call.entry,
            mask,
            create_graph,
            *self._tokens(arrived, create_graph),
        )
        if (entry := self._find(key)) is None:
            with self._recording_region(()) as region:
                gradient = call.traced.gradient(dys, mask, create_graph)
                is_repeatable = self.region is region
            outputs = [port and port.value for port in gradient.outputs]
            entry = region.entry(outputs, gradient if create_graph else None)
            entry.is_local = is_repeatable and call.entry.is_local and self._are_local(arrived)
            if is_repeatable:
                self.recording.add(key, entry)
        else:
            self._repeat_effects(entry)
        return self._results(entry, [*call.edges, *edges_of(arrived)])

    def _tokens(self, tensors: Inputs, with_edges: bool) -> list[Hashable]:
        """For a key: each tensor's value, and where its gradient would go."""
        tokens: list[Hashable] = []
        for x in tensors:
            if x is None:
                tokens.append(None)
                continue
            value = x.held if x.owner is self and type(x.held) is Value else self.value_of(x)
            if (edge := x.edge) is None or not with_edges:
                tokens.append(value)
            elif edge[0].run is self and edge[0].entry:
                tokens.append((value, edge[0].entry, edge[1]))
            elif type(x) is Parameter and x.owner is None and not self.is_resumed:
                tokens.append((value,))
            else:
                tokens.append((value, self.foreign_edges.setdefault(edge, len(self.foreign_edges))))
        return tokens

    def _are_local(self, tensors: Inputs) -> bool:
        """Whether their keys settle all of the tape behind them."""
        edges = [x.edge for x in tensors if x is not None and x.edge and not is_parameter(x)]
        return all(node.run is self and node.entry and node.entry.is_local for node, _ in edges)

    def _find(self, key: Hashable) -> Entry | None:
        for entry in self.recording.entries.get(key, ()):
            if entry.guards and not self.sizes.satisfy(entry.guards):
                continue
            if entry.state is None or self._is_in_state(entry.state):
                return entry
        return None

    def _is_in_state(self, state: StateUse) -> bool:
        if (
            [*map(self.current.get, state.cells)] != state.values
            or [*map(_requires_grad, state.tensors)] != state.requires_grad
            or [*map(_hooks, state.leaves)] != state.hooks
            or not (
                state.walked.isdisjoint(self.released) and state.walked.isdisjoint(self.changed)
            )
        ):
            return False
        gradients = [*map(_gradient, state.gradient_holders)]
        if gradients.count(None) < len(gradients):
            if any(g is not None and g.edge for g in gradients):
                return False
            gradients = [None if g is None else self.value_of(g) for g in gradients]
        return gradients == state.gradients

    def _replay(self, entry: Entry, inputs: Inputs) -> list[Tensor | None]:
        self._repeat_effects(entry)
        if entry.traced is None:
            return [*map(Tensor.wrap, entry.outputs)]  # type: ignore[arg-type]
        edges = [None if x is None else x.edge for x in inputs]
        return self._results(entry, edges + entry.parameter_edges)

    def _results(self, entry: Entry, edges: Edges) -> list[Tensor | None]:
        if entry.traced is None:
            return [y and Tensor.wrap(y) for y in entry.outputs]
        return RecordedCall(self, entry, edges).results(entry.outputs)

    def _repeat_effects(self, entry: Entry) -> None:
        self.log.append(entry)
        if entry.effects:
            self.effects |= entry.effects
        if (state := entry.state) is not None:
            self.first |= state.first_reads
            self.current |= state.last_values
            self.writes |= state.writes
            self.released |= state.released
            for tensor, value in state.new_gradients.items():
                tensor.grad = value and Tensor.wrap(value)

    # Recording calls.

    @contextmanager
    def _recording_region(self, arguments: Inputs) -> Iterator[Region]:
        self.first_miss = self.first_miss or users_line()
        self.region = region = Region(self, arguments)
        try:
            yield region
        finally:
            self.region = None

    def _record(
        self,
        key: Hashable,
        function: Callable[..., Any],
        inputs: Inputs,
        op: Operator | None = None,
    ) -> Any:
        # The library's code may look at `held`, so it gets tensors that hold their own values.
        twins = {
            id(x): Tensor.wrap(self.value_of(x), x.edge)
            for x in inputs
            if x is not None and x.owner is not self and not (op is None and is_parameter(x))
        }
        given = [twins.get(id(x), x) for x in inputs]
        before = [x if x is None else (x.held, x.edge, x._grad) for x in given]
        with self._recording_region(given) as region:
            result = function(*given)
            for x, twin, was in zip(inputs, given, before):
                if twin is not None and any(
                    a is not b for a, b in zip((twin.held, twin.edge, twin._grad), was)
                ):
                    self.leave_region()
                    if twin is not x and twin.held is not was[0]:
                        x.array = twin.held
            entry = region.entry_for(op, given, result) if self.region is region else None
        if entry is None:
            self.recording.add(key, region.opaque_entry())
            return self._as_views_of(inputs, given, result)
        entry.is_local = self._are_local(inputs)
        self.recording.add(key, entry)
        edges = [None if x is None else x.edge for x in inputs]
        return _filled(entry.result, self._results(entry, edges + entry.parameter_edges))

    @staticmethod
    def _as_views_of(inputs: Inputs, twins: Inputs, result: Any) -> Any:
        """`result`, whose views of the `twins` now pass their writes on to the real inputs."""
        real = {id(twin): x for x, twin in zip(inputs, twins) if twin is not x}
        for y in tree.leaves(result):
            while isinstance(y, Tensor) and y.origin and (base := y.origin.base()) is not None:
                if id(base) in real:
                    y.origin = y.origin._replace(base=partial(real.get, id(base)))
                y = base
        return tree.map_leaves(lambda y: real.get(id(y), y), result) if real else result

    def _unmatched(self, op: Operator, inputs: Inputs) -> Outputs:
        if not op.cached and not op.has_parts:
            self.enter_users_code()
        if not op.traceable:
            arrays = [None if x is None else self.evaluate(x.array) for x in inputs]
            return op.run_on(edges_of(inputs), arrays)
        if op.has_parts:
            return op.run(inputs)
        outputs = op.run(inputs)
        if call := next((y.node for y in outputs if isinstance(y.node, Call)), None):
            call.run = self
            self.plain_calls.append(weakref.ref(call))
        return outputs

    def leave_region(self) -> None:
        """The call that is being recorded, if any, has to run each time."""
        self.region = None

    enter_users_code = leave_region

    def note(self, value: Value) -> None:
        self.log.append(value)
        super().note(value)

    def note_backward(self, nodes: Sequence[Node]) -> None:
        if self.region is not None:
            self.region.note_backward(nodes)

    def notice_gradient(self, tensor: Tensor) -> None:
        if self.region is not None:
            self.region.note_gradient(tensor)

    def call_on_host(
        self, function: HostFunction, arrays: Sequence[Array], returns: Sequence[Spec]
    ) -> Sequence[Array]:
        # A matched call does not count its host calls, so the turn also says which call this is.
        self.host_calls += self.region is None
        turn = self.host_calls if self.region is None else self.trace.next_number() + 0.5
        return self.trace.host_call(function, arrays, returns, turn)

    def checkpointed(self, function: Callable[[], T]) -> T:
        start = len(self.log)
        result = function()
        tensors = [y for y in tree.leaves(result) if isinstance(y, Tensor)]
        kept = [y.held for y in tensors if isinstance(y.held, Value)]
        self.log.append(Checkpoint(len(self.log) - start, kept))
        self.checkpoints += 1
        return result

    # Reading and writing cells.

    def shape(self, tensor: Tensor) -> Shape:
        if self.region is not None and tensor.owner is self:
            return tensor.held.shape
        owner = tensor.owner
        return tensor.held.shape if owner is None else owner.real_shape(tensor.held)

    def value_of(self, cell: Cell) -> Value:
        """Outside a region, this is `read`."""
        if cell.owner is self:
            if type(cell.held) is not Value:
                is_fixed = self.region is not None and self.region.made(cell)
                cell.held = (self.trace.lift if is_fixed else self._enter)(cell.held)
            return cell.held  # type: ignore[return-value]
        return self.current.get(cell) or self._meet(cell, is_parameter(cell))

    def read(self, cell: Cell) -> Array:
        if self.region is not None:
            self.region.note_read(cell)
        if self.region is None:
            return self.value_of(cell)
        return cell.held if cell.owner is self else self.current.get(cell) or self._meet(cell, True)

    def write(self, cell: Cell, array: Array) -> None:
        if cell.owner is self:
            if self.region is not None:
                self.region.note_read(cell)
            cell.held = array
            return
        self.read(cell)
        if self.region is not None:
            self.region.written.add(cell)
        is_value = self.region is not None or type(array) is Value
        self.current[cell] = self.writes[cell] = (
            self.trace.lift(array) if is_value else self._enter(array)
        )

    def _meet(self, cell: Cell, by_identity: bool) -> Value:
        """Parameters are the same from call to call. Any other tensor may be new each time."""
        if by_identity and not self.is_resumed:
            value = self.recording.state_input(cell)
        else:
            array = cell.held if cell.owner is None else cell.owner.evaluate(cell.held)
            self.inputs += 1
            value = self.recording.input(self.inputs, array, self.sizes)
            if cell.owner is not None:
                self.known[value] = array
        self.first[cell] = self.current[cell] = value
        return value

    def _enter(self, array: Array) -> Value:
        """An array that the function's Python made."""
        self.inputs += 1
        if isinstance(array, Unkept):
            array.__array__()
        is_number = isinstance(array, np.ndarray) and array.size == 1
        if is_number and (constant := self.recording.constant(self.inputs, array)):
            return constant
        value = self.recording.input(self.inputs, array, self.sizes)
        self.known[value] = array
        return value

    def evaluate(self, array: Array) -> NumpyArray:
        behind = ancestors([array]) if self.region and isinstance(array, Value) else ()
        if any(value.primitive in (INPUT, HOST_CALL) for value in behind):
            self.leave_region()
        return super().evaluate(array)

    def note_writes(self, journal: Journal) -> None:
        if self.region is None:
            journal.on_undo(self, partial(self._take_back, dict(self.writes)))

    def _take_back(self, writes: dict[Cell, Value]) -> None:
        self.writes, self.current = writes, self.first | writes

    # The end of the run.

    def saved_values(self) -> Iterable[Value]:
        calls = filter(None, map(weakref.ref.__call__, self.calls + self.plain_calls))
        saved = [x for call in calls if not call.released for x in call.saved()]
        return [x for x in saved if isinstance(x, Value)]

    def finish(self, commit: bool = True) -> None:
        """Compute what survives. With `commit`, also make the checks and carry out the writes."""
        if not commit:
            self.effects = {}
        waiting = [self.calls[position]() for position in self.keeping - self.released]
        waiting += [call for ref in self.plain_calls if (call := ref()) and not call.released]
        if can_resume := any(waiting):
            self.keep_inputs(self.writes)
        self.hand_over(commit)
        if can_resume:
            self.keep_inputs(self.first)
        else:
            self.known, self.log = {}, []
        self.first, self.current, self.writes, self.cells = {}, {}, {}, []
        self.foreign_edges, self.has_ended = {}, True

    def abandon(self) -> None:
        """After an error nothing is written. A tensor that survives is computed if it is read."""
        self.keep_inputs(self.first)
        for cell in self.survivors():
            if not isinstance(cell.held, Value):
                cell.owner = None
        self.first, self.current, self.writes, self.effects = {}, {}, {}, {}
        self.has_ended = True

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """A new run that starts where this one ended, for a backward pass through its calls."""
        run = Run(self.recording)
        run.is_resumed, run.inputs, run.turn = True, self.inputs, self.turn
        run.known, run.log, run.checkpoints = dict(self.known), [*self.log], self.checkpoints
        run.last_segment, run.host_calls = self.last_segment, self.host_calls
        run.calls = [_GONE] * len(self.calls)
        run.sizes.update(self.sizes)
        with untraced():
            try:
                with run.sizes:
                    with run:
                        yield
                    run.finish()
            except BaseException:
                run.abandon()
                raise

    def execute(self, function: Callable[[], T], commit: bool = True) -> T:
        """Call `function` under this run, and compute its results."""
        journal = context.journal
        try:
            with self.sizes, Journal():
                with self:
                    result = function()
                with switched(journal=journal):
                    self.finish(commit)
        except BaseException:
            self.abandon()
            raise
        return result


_GONE: weakref.ref[Any] = weakref.ref(set[None]())


def _filled(result: Any, outputs: list[Tensor | None]) -> Any:
    """`result` with the `outputs` in the places of `OUTPUT`."""
    if result is OUTPUT or result is None:
        return result and outputs[0]
    remaining = iter(outputs)
    return tree.map_leaves(lambda leaf: next(remaining) if leaf is OUTPUT else leaf, result)
