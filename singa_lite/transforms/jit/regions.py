"""Watching one call as it is recorded, to find all that it depends on and all that it does."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Self, TypeVar

from singa_lite.callers import users_line
from singa_lite.core import tree
from singa_lite.core.cell import Cell
from singa_lite.core.operator import Inputs, Operator
from singa_lite.core.tape import Call, Edge, Leaf, Node, next_number, nodes_behind
from singa_lite.core.tensor import FromArray, Tensor
from singa_lite.core.traced import Port, Traced, new_port
from singa_lite.ir.value import Value
from singa_lite.transforms.jit.inputs import is_parameter
from singa_lite.transforms.jit.recording import OUTPUT, Entry, StateUse

if TYPE_CHECKING:
    from singa_lite.transforms.jit.run import Run

T = TypeVar("T")
_CONSTANT_RESULTS = (type(None), bool, int, float, str)


class CompiledCall(Operator):
    """What a call of `as_one_call` is named on the tape."""

    def __repr__(self) -> str:
        return "a compiled function"


class Region:
    """While it is `run.region`, operators are traced and not matched.

    Anything that could not be done again without running the Python calls `run.leave_region`.
    """

    def __init__(self, run: Run, inputs: Inputs) -> None:
        self.run = run
        # A tensor from outside gets a twin that holds its value. That has the symbolic sizes, and
        # tells a use of the argument from a use of the same tensor through a closure.
        self._twins = {
            x: (FromArray if type(x) is FromArray else Tensor).wrap(run.value_of(x), x.edge)
            for x in inputs
            if x is not None and x.owner is not run and not is_parameter(x)
        }
        self._gradients_given = {x: x._grad for x in self._twins}
        for x, twin in self._twins.items():
            twin._grad = x._grad
        self.inputs = [x if x is None else self._twins.get(x, x) for x in inputs]
        self.given = {x: (x.held, x.edge) for x in self.inputs if x is not None}
        """The tensors that its key describes, with what each held at the start."""
        self.cells: dict[Cell, Value | None] = {}
        """The others that it has read, with what the run had written to each."""
        self.written: set[Cell] = set()
        self.tensors: dict[Tensor, bool] = {}
        """Those that it has depended on, with their `requires_grad`."""
        self.gradients: dict[Tensor, Value | None] = {}
        """The `.grad`s that it has found."""
        self.attributes: dict[tuple[int, str], object] = {}
        """The owner of each that it has read, by that one's id and the attribute's name."""
        self.calls: list[Call] = []
        """Those that it has put on the tape."""
        self.walked, self._released = 0, run.released
        self.first_node, self._first_cell = next_number(), len(run.cells)
        self._starts = len(run.sizes.guards), len(run.log)
        self._made: set[int] = set()

    def __enter__(self) -> Self:
        self.run.region, self.run.first_miss = self, self.run.first_miss or users_line()
        return self

    def __exit__(self, *error: object) -> None:
        self.run.region = None

    def made(self, cell: Cell) -> bool:
        if cell.owner is not self.run:
            return False
        cells = self.run.cells
        self._made.update(id(reference()) for reference in cells[self._first_cell :])
        self._first_cell = len(cells)
        return id(cell) in self._made

    def note_read(self, cell: Cell) -> None:
        if cell in self.cells or self.made(cell) or cell in self.given:
            return
        has_history = isinstance(cell, Tensor) and cell.edge and not is_parameter(cell)
        if cell.owner is not None or has_history:
            self.run.leave_region()
            return
        self.cells[cell] = self.run.writes.get(cell)
        if isinstance(cell, Tensor):
            self.tensors.setdefault(cell, cell.requires_grad)

    def note_gradient(self, tensor: Tensor) -> None:
        if tensor in self.gradients or self.made(tensor):
            return
        gradient = tensor._grad
        if not is_parameter(tensor) or (gradient is not None and gradient.edge):
            self.run.leave_region()
            return
        self.tensors.setdefault(tensor, tensor.requires_grad)
        self.gradients[tensor] = None if gradient is None else self.run.value_of(gradient)
        if gradient is not None:
            self.given[gradient] = gradient.held, None

    def note_backward(self, nodes: Sequence[Node]) -> None:
        """A backward pass is about to walk these."""
        is_settled = True
        for node in nodes:
            if isinstance(node, Leaf) and is_parameter(leaf := node.tensor()) and leaf is not None:
                self.tensors.setdefault(leaf, leaf.requires_grad)
            elif node.entry and node.run is self.run and node.entry.is_local and not node.hooks:
                self.walked |= node.entry.bit
            elif node.number < self.first_node:
                is_settled = False
        if not is_settled or self.walked & (self.run.hooked | self.run.taken_apart):
            self.run.leave_region()

    def undisguised(self, result: T) -> T:
        """After a call that could not be recorded: what it did to twins is done to their inputs."""
        self.run.has_unrecorded_calls |= bool(self.calls)
        real = {id(twin): x for x, twin in self._twins.items()}
        for x, twin in self._twins.items():
            if twin.held is not self.given[twin][0]:
                x.array = twin.held
            if twin.edge != self.given[twin][1]:
                if isinstance(twin.node, Leaf):
                    twin.node.tensor = weakref.ref(x)
                x._take_place_on_tape(twin.edge)
            if twin._grad is not self._gradients_given[x]:
                x.grad = twin._grad
        for y in tree.leaves(result):
            while isinstance(y, Tensor) and y.origin and (base := y.origin.base()) is not None:
                if id(base) in real:
                    y.origin = y.origin._replace(base=partial(real.get, id(base)))
                y = base
        return tree.map_leaves(lambda y: real.get(id(y), y), result) if real else result

    def opaque_entry(self) -> Entry:
        """It holds for as long as the hooks stay, since they may be the cause."""
        leaves = [tensor.node for tensor in self.tensors if tensor.node]
        hooks: list[object] = [leaf.hooks for leaf in leaves]
        state = StateUse([], [], [], [], [], leaves, hooks, [], [])
        return Entry((), state if leaves else None, is_opaque=True)

    def entry(self, outputs: Sequence[Value | None], traced: Traced | None) -> Entry:
        run, (first_guard, first_item) = self.run, self._starts
        for call in self.calls:
            call.run = None  # It now belongs to the recording, and serves every run.
        log = run.log[first_item:]
        effects = [item for item in log if isinstance(item, Value) and item.primitive.can_fail]
        return Entry(
            guards=tuple(dict.fromkeys(run.sizes.guards[first_guard:])),
            state=self._state_use(),
            outputs=outputs,
            traced=traced,
            log=log,
            effects=dict.fromkeys(effects),
        )

    def _state_use(self) -> StateUse | None:
        if not (self.cells or self.tensors or self.walked or self.attributes):
            return None
        run, leaves = self.run, [tensor.node for tensor in self.tensors if tensor.node]
        after = {x: self._value_of_gradient(x) for x in self.gradients}
        return StateUse(
            cells=[*self.cells],
            arguments=[*map(run.arguments.get, self.cells)],
            writes_before=[*self.cells.values()],
            tensors=[*self.tensors],
            requires_grad=[*self.tensors.values()],
            leaves=leaves,
            hooks=[leaf.hooks for leaf in leaves],
            gradient_holders=[*self.gradients],
            gradients=[*self.gradients.values()],
            attributes=[(x, name, getattr(x, name)) for (_, name), x in [*self.attributes.items()]],
            walked=self.walked,
            writes={cell: value for cell, value in run.writes.items() if cell in self.written},
            new_gradients={x: new for x, new in after.items() if new is not self.gradients[x]},
            released=run.released & ~self._released,
        )

    def _value_of_gradient(self, tensor: Tensor) -> Value | None:
        if (gradient := tensor._grad) is None:
            return None
        return (
            self.run.trace.lift(gradient.held)
            if self.made(gradient)
            else self.run.value_of(gradient)
        )

    def entry_for(self, op: Operator | None, result: tree.Tree) -> Entry | None:
        """For the function that gave `result`, or None if its Python has to run each time."""
        run, leaves = self.run, tree.leaves(result)
        outputs = [y for y in leaves if isinstance(y, Tensor) and not is_parameter(y)]
        others = [y for y in leaves if not isinstance(y, Tensor)]
        if not all(isinstance(y, _CONSTANT_RESULTS) for y in others) or self._changed_history():
            return None
        if not all(map(self._is_new, outputs)) or (op and len(outputs) < len(leaves)):
            return None
        ports = [Port(run.trace.lift(y.held), y.edge) for y in outputs]
        parameters = [x for x in self.cells if isinstance(x, Tensor) and x.edge]
        traced = None
        if any(port.edge for port in ports):
            given = [x if x is None else Port(run.value_of(x), x.edge) for x in self.inputs]
            given += [Port(run.input_of(x), x.edge) for x in parameters]
            if (traced := self._detached(op or CompiledCall(), given, ports)) is None:
                return None
        entry = self.entry([port.value for port in ports], traced)
        entry.is_composite = op is not None and op.has_parts
        entry.parameter_edges = [x.edge for x in parameters]
        is_output = {*map(id, outputs)}
        entry.result = tree.map_leaves(lambda y: OUTPUT if id(y) in is_output else y, result)
        return entry

    def _changed_history(self) -> bool:
        """Whether it froze or thawed a tensor, or left a `.grad` that is itself on the tape."""
        if any(tensor.requires_grad != was for tensor, was in self.tensors.items()):
            return True
        if any(x.edge != edge for x, (_, edge) in self.given.items()):
            return True
        return any(x._grad is not None and x._grad.edge for x in self.gradients)

    def _is_new(self, y: Tensor) -> bool:
        """Whether it is a plain result. An input, or a view of one, would pass writes on to it."""
        base: Tensor | None = y
        while base is not None:
            if not self.made(base):
                return False
            base = base.origin and base.origin.base()
        return type(y) is Tensor and not isinstance(y.node, Leaf)

    def _detached(
        self, op: Operator, inputs: Sequence[Port | None], outputs: Sequence[Port]
    ) -> Traced | None:
        """Cut the new calls loose from this run's tape. None if they hold on to it elsewhere."""
        own = [port and new_port(port.value, bool(port.edge)) for port in inputs]
        inner: dict[Edge | None, Edge | None] = {}
        for port, twin in zip(inputs, own):
            if port and twin and port.edge:
                inner.setdefault(port.edge, twin.edge)
        calls = nodes_behind([port.edge for port in outputs], inner)
        for call in calls:
            is_new = isinstance(call, Call) and call.number > self.first_node
            if not is_new or call.hooks or not call.op.traceable:  # type: ignore[attr-defined]
                return None
        for call in calls:
            call.edges = [inner.get(edge, edge) for edge in call.edges]
        ports = [Port(value, inner.get(edge, edge)) for value, edge in outputs]
        return Traced(op, self.run.trace, own, ports)
