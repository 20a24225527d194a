"""Turning Python into a `Body`, by running it once on placeholders.

    with Capture() as capture:
        h = capture.placeholder(Spec((2, 3), float32))
        y = tanh(h @ W) * 0.5
        outputs = [capture.operand(y)]
    body, closed = capture.closure([h.held], outputs)  # It takes h, and `closed`: [W, 0.5].

No operator computes anything here: the specs of its results come from a cache. So it is cheap
enough to do on every call, and nothing that the Python reads can go stale. Numbers and arrays
become inputs of the body, so that changing them makes no new one.

`Impure` is raised for what no list of calls can do, such as reading a placeholder's value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self, TypeVar

from singa_lite.backend import Array, NumpyArray, Shape, Spec, resolved, spec_of, varies
from singa_lite.backend.sizes import recorded_by
from singa_lite.callers import SourceLine, users_line
from singa_lite.core.bodies import AllOutputs, Body, Equation, Primitives, Use
from singa_lite.core.cell import Cell
from singa_lite.core.context import context, switched
from singa_lite.core.eager_cache import has_plain_settings
from singa_lite.core.operator import (
    Inputs,
    Operator,
    Outputs,
    arrays_of,
    edges_of,
    outputs_of,
)
from singa_lite.core.tape import Call, Edge, Node
from singa_lite.core.tensor import Tensor
from singa_lite.core.tracer import Impure, Tracer
from singa_lite.dtypes import is_float
from singa_lite.errors import StateError
from singa_lite.ir.control import Subgraph
from singa_lite.ir.value import INPUT, Graph, Value, ancestors

T = TypeVar("T")
_MOST_OUTLINES = 4096

Operand = tuple[Value, bool]
"""A value, and whether a gradient passes through this use of it."""


class _Noted(NamedTuple):
    op: Operator
    inputs: Sequence[Operand | None]
    outputs: Sequence[Value]


class Closure(NamedTuple):
    """A body, and what goes to its last inputs: cells from outside it, and constants."""

    body: Body
    closed: list[Cell | NumpyArray]

    def tensors(self) -> list[Tensor]:
        return [*map(tensor_for, self.closed)]


def tensor_for(source: Cell | NumpyArray) -> Tensor:
    if isinstance(source, Tensor):
        return source
    return Tensor.wrap(source.array if isinstance(source, Cell) else source)


class Capture(Tracer):
    """Notes operator calls. Writes to cells from outside are only noted too, in `written`."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[Cell, Value] = {}
        """For each cell from outside, the placeholder for what it held."""
        self.written: dict[Cell, Value] = {}
        self._sources: dict[Value, Cell | NumpyArray] = {}
        self._constants: dict[int, Value] = {}
        self._calls: list[_Noted] = []
        self._checks: list[_Noted] = []
        self._makers: dict[Value, _Noted] = {}
        self._edges: dict[Value, Edge | None] = {}
        """Where each value's gradient goes. A tensor with another edge has been detached."""
        self._nodes: list[Node] = []
        self._evaluated: set[Cell] = set()

    def __enter__(self) -> Self:
        self.exporting = context.interpreter.exporting
        self._observers, context.observers = context.observers, ()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        context.observers = self._observers
        for reference in self.cells:  # One that the Python keeps may be used like any other.
            if (cell := reference()) is not None and not isinstance(cell.held, Value):
                cell.owner = None
        if error[0] is None and any(node.hooks for node in self._nodes):
            raise _refusal("registers a gradient hook")
        if error[0] is None and not self._evaluated.isdisjoint(self.written):
            raise _refusal("reads the value of a tensor that it also writes")

    def placeholder(self, spec: Spec, differentiable: bool = True) -> Tensor:
        x = Tensor.wrap(value := self.trace.input(spec))
        x.requires_grad = differentiable and is_float(spec.dtype)
        self._edges[value] = x.edge
        self._nodes += filter(None, [x.node])
        return x

    def apply(self, op: Operator, inputs: Inputs) -> Outputs:
        if op.has_parts:
            return op.run(inputs)
        if not op.cached or not has_plain_settings(op):
            raise _refusal(f"calls {op!r}, which is not built in")
        if op.saved_outputs:
            return self.apply(AllOutputs(op), inputs)[: -op.saved_outputs]
        arrays, edges = arrays_of(inputs), edges_of(inputs)
        is_constant = not any(edges) and not any(isinstance(x, Value) for x in arrays)
        # A file has to compute what may depend on its sizes.
        if is_constant and not self.exporting:
            return op.run(inputs)
        specs, can_fail, reads_inputs = _outline(op, arrays)
        if not reads_inputs and not self.exporting and not any(edges):
            return op.run(inputs)
        outputs = [*map(self.trace.input, specs)]
        operands = [None if x is None else self.operand(x) for x in inputs]
        self._note(_Noted(op, operands, outputs), can_fail)
        if not any(edges):
            return tuple(map(Tensor.wrap, outputs))
        self._nodes.append(call := Call(op, edges, arrays, outputs))
        results = outputs_of(call, outputs)
        self._edges.update(zip(outputs, [y.edge for y in results]))
        return results

    def _note(self, call: _Noted, can_fail: bool) -> None:
        self._calls.append(call)
        self._checks += [call] if can_fail else []
        self._makers |= dict.fromkeys(call.outputs, call)

    def _value(self, array: Array) -> Value:
        """A placeholder, or the result of a call that has been noted."""
        if not isinstance(array, Value):
            if id(array) not in self._constants:
                value = self._constants[id(array)] = self.trace.input(spec_of(array))
                self._sources[value] = array  # type: ignore[assignment]
            return self._constants[id(array)]
        if array.trace is not self.trace:
            raise _refusal("uses a value that was traced outside it")
        if array.primitive is not INPUT and array not in self._makers:
            inputs = [x for x in ancestors([array]) if x.primitive is INPUT]
            op = Primitives.of(Subgraph(Graph(inputs, [array], {}, [])))
            self._note(_Noted(op, [(x, False) for x in inputs], [array]), False)
        return array

    def read(self, cell: Cell) -> Array:
        return cell.held if cell.owner is self else self.contents(cell)

    def contents(self, cell: Cell) -> Value:
        """What a cell from outside holds by now."""
        if cell not in self.first:
            self.first[cell] = self.trace.input(self._spec_outside(cell))
            self._sources[self.first[cell]] = cell
            self._edges[self.first[cell]] = cell.edge if isinstance(cell, Tensor) else None
        return self.written.get(cell) or self.first[cell]

    def write(self, cell: Cell, array: Array) -> None:
        if isinstance(cell, Tensor):
            self._check_gradient_survives(cell, array)
        if cell.owner is self:
            cell.held = array
        else:
            self.read(cell)
            self.written[cell] = self._value(array)

    def _check_gradient_survives(self, x: Tensor, array: Array) -> None:
        """In a body a gradient follows its value, and none leaves by way of a write."""
        if not context.recording and not x.is_leaf:
            raise _refusal("overwrites a result without recording it")
        has_gradient = x.edge or (isinstance(array, Value) and self._edges.get(array))
        if context.recording and x.owner is not self and has_gradient:
            raise _refusal("writes a value that needs a gradient to a tensor from outside it")

    def _spec_outside(self, cell: Cell) -> Spec:
        shape = self.outer.shape(cell) if isinstance(cell, Tensor) else cell.held.shape
        return Spec(shape, cell.held.dtype)

    def shape(self, tensor: Tensor) -> Shape:
        return tensor.held.shape if tensor.owner is self else self.outer.shape(tensor)

    def real_shape(self, array: Array) -> Shape:
        return resolved(array.shape)

    def has_pending(self, cell: Cell) -> bool:
        return cell in self.first or bool(self.outer.tracer and self.outer.tracer.has_pending(cell))

    def note_gradient(self, tensor: Tensor) -> None:
        if tensor.owner is not self:
            raise _refusal("uses the .grad of a tensor from outside it")

    def enter_users_code(self) -> None:
        self.outer.enter_users_code()

    def evaluate(self, array: Array) -> NumpyArray:
        if not isinstance(array, Value):
            return array  # type: ignore[return-value]
        return self._read_outside(array, Tensor.numpy)

    def integers(self, tensor: Tensor) -> Shape:
        if not isinstance(array := self.read(tensor), Value):
            return super().integers(tensor)
        return self._read_outside(array, self.outer.integers)

    def _read_outside(self, value: Value, read: Callable[[Tensor], T]) -> T:
        """What comes from outside alone can be computed there."""
        if self.tracer is None:
            raise StateError(
                "This tensor was made inside the body of a loop or a branch, and has no value "
                "outside it. Return it from the body instead."
            )
        reached = self._reached([self._value(value)], ())
        if any(x not in self._sources and x not in self._makers for x in reached):
            raise _refusal("reads the value of a tensor that depends on its arguments")
        closure = self._assemble([], [(value, False)], [])
        self._evaluated.update(x for x in closure.closed if isinstance(x, Cell))
        with switched(interpreter=self.outer, recording=False):
            return read(closure.body.forward(*closure.tensors())[0])

    def operand(self, x: Tensor) -> Operand:
        value = self._value(self.read(x))
        return value, context.recording and x.edge is not None and x.edge == self._edges.get(value)

    def needed(self, inputs: Sequence[Value], outputs: Sequence[Operand]) -> set[Value]:
        """Which of the `inputs` the `outputs` are computed from."""
        return self._reached([value for value, _ in outputs], inputs).keys() & set(inputs)

    def _reached(self, values: Iterable[Value], stop: Sequence[Value]) -> dict[Value, None]:
        found, pending, given = dict[Value, None](), list(values), set(stop)
        while pending:
            if (value := pending.pop()) not in found:
                found[value] = None
                if value not in given and value in self._makers:
                    pending += [x for x, _ in filter(None, self._makers[value].inputs)]
        return found

    def closure(
        self, inputs: Sequence[Value], outputs: Sequence[Operand], with_checks: bool = True
    ) -> Closure:
        """The calls from `inputs`, which may be any values, to `outputs`."""
        return self._assemble(inputs, outputs, self._checks if with_checks else [])

    def _assemble(
        self, inputs: Sequence[Value], outputs: Sequence[Operand], checks: Sequence[_Noted]
    ) -> Closure:
        ends = [*[value for value, _ in outputs], *[call.outputs[0] for call in checks]]
        inner = self._reached(ends, inputs).keys() - set(inputs)
        closed = [value for value in self._sources if value in inner]
        slots = {value: slot for slot, value in enumerate([*inputs, *closed])}
        equations, arity = [], len(inputs) + len(closed)
        next_slot = arity

        def use(operand: Operand) -> Use:
            return Use(slots[operand[0]], operand[1])

        for op, operands, results in self._calls:
            if not inner.isdisjoint(results):
                uses = tuple([x and use(x) for x in operands])
                equations.append(Equation(op, uses, len(results)))
                slots.update((y, next_slot + i) for i, y in enumerate(results) if y in inner)
                next_slot += len(results)
        body = Body(arity, tuple(equations), tuple(map(use, outputs)))
        return Closure(body, [self._sources[value] for value in closed])


class Refusal(Impure):
    """Says what a body does that cannot be captured, and where."""

    reason: str
    line: SourceLine


def _refusal(reason: str) -> Refusal:
    refusal = Refusal()
    refusal.reason, refusal.line = reason, users_line()
    return refusal


class _Outline(NamedTuple):
    specs: list[Spec]
    can_fail: bool
    reads_inputs: bool
    """False if their shapes are all that it needs."""


_outlines: dict[object, _Outline] = {}


def _outline(op: Operator, arrays: Sequence[Array | None]) -> _Outline:
    specs = [None if x is None else spec_of(x) for x in arrays]
    key = None if varies((specs, op)) else (type(op), repr(vars(op)), *specs)
    if (found := _outlines.get(key)) is not None:
        return found
    with Tracer() as tracer, recorded_by(tracer.trace.record):
        results = op.compute([spec and tracer.trace.input(spec) for spec in specs])
    values = ancestors([*[y for y in results if isinstance(y, Value)], *tracer.effects])
    reads_inputs = any(value.primitive is INPUT for value in values)
    found = _Outline([*map(spec_of, results)], bool(tracer.effects), reads_inputs)
    if key is not None:
        if len(_outlines) >= _MOST_OUTLINES:
            _outlines.clear()
        _outlines[key] = found
    return found
