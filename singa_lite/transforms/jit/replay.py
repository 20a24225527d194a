"""A captured call that can run again: its plan, and the conditions under which the plan holds."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from singa_lite.autograd import Tensor
from singa_lite.backend import NumpyArray
from singa_lite.core.tape import Call, Edge, Node
from singa_lite.ir.devices import Executable, compile_graph
from singa_lite.transforms.jit import trees
from singa_lite.transforms.jit.capture import Capture, Output
from singa_lite.transforms.jit.recorded import Recorded

_requires_grad, _hooks = attrgetter("_requires_grad"), attrgetter("hooks")


class Replay:
    """It has a `plan` unless the function has to run eagerly for as long as `holds()`."""

    def __init__(self, capture: Capture) -> None:
        self.snapshot, self.gradients = capture.snapshot, capture.gradients
        self.result_form, self.results = capture.result_form, capture.results
        self.written_arguments = capture.written_arguments
        self.unfrozen_arguments, self.pinned = capture.unfrozen_arguments, capture.pinned
        self.cells, self._cell_ids = list(capture.reads), {*map(id, capture.reads)}
        self.tensors = [cell for cell in self.cells if isinstance(cell, Tensor)]
        self.leaves = [tensor.node for tensor in self.tensors if tensor.node]
        self.flags = self._flags()
        self.fingerprint: object = None
        self.confirmed = False
        """Whether a second trace has had the same fingerprint."""
        self.plan: Executable | None = None
        self.node: Recorded | None = None
        self.spent: list[Edge | None] = []
        self._gradients_in = [g.holder for g in self.gradients if g.before is not None]
        self._gradients_out = [g for g in self.gradients if (g.before, g.after) != (None, None)]
        self._connect_to_tape(capture)

    def _flags(self) -> list[object]:
        return [*map(_requires_grad, self.tensors), *map(_hooks, self.leaves)]

    def _connect_to_tape(self, capture: Capture) -> None:
        """Sort the outputs into those that can still be differentiated and those that cannot."""
        outputs = []
        for value, edge in capture.outputs:
            tape = capture.tape([edge])
            released = next((call for call in tape if call.released), None)
            self.spent.append(_spent_edge(released, value) if released else None)
            outputs.append(Output(value, None if released else edge))
            if not released and any(call.hooks or not call.op.traceable for call in tape):
                capture.obstruct(
                    "returns a tensor whose gradient needs a hook or a NumPy operator; under "
                    "no_grad(), or with the backward pass inside it, it would not"
                )
        state = [
            Output(value, getattr(cell, "edge", None)) for cell, value in capture.reads.items()
        ]
        if any(y.edge for y in outputs):
            self.node = Recorded(capture, capture.inputs + state, outputs)

    def holds(self, arguments: Sequence[Any]) -> bool:
        for position, x in enumerate(arguments):
            if x is not self.pinned.get(position, None if id(x) in self._cell_ids else x):
                return False
        for holder, before, _ in self.gradients:
            if (before is None) != (_holder(holder, arguments)._grad is None):
                return False
        return self._flags() == self.flags and self.snapshot.holds()

    def compile(self, capture: Capture) -> None:
        graph = capture.graph()
        expected = [capture.known[value] for value in graph.inputs]
        self.plan = compile_graph(graph, expected, len(self.cells))

    def run(self, arguments: Sequence[Any]) -> Any:
        assert self.plan is not None
        inputs = arguments
        if self._gradients_in:
            inputs = [*arguments, *[_holder(h, arguments)._grad for h in self._gradients_in]]
        arrays = [x if isinstance(x, np.ndarray) else x.array for x in inputs]
        if self.node is None:
            outputs = self.plan.run(arrays, self.cells)
            return self.deliver([*map(Tensor.wrap, outputs, self.spent)], arguments)
        return self.deliver(self._run_on_tape(self.node, self.plan, inputs, arrays), arguments)

    def _run_on_tape(
        self, node: Recorded, plan: Executable, inputs: Sequence[Any], arrays: list[NumpyArray]
    ) -> list[Tensor]:
        saved = [
            np.array(x) if isinstance(x, np.ndarray) else x.array for x in (*inputs, *self.cells)
        ]
        edges = [getattr(x, "edge", None) for x in (*inputs, *self.cells)]
        outputs = plan.run(arrays, self.cells)
        call = Call(node, edges, saved, outputs)
        return [
            Tensor.wrap(y, (call, i) if traced.edge else spent)
            for i, (y, traced, spent) in enumerate(zip(outputs, node.outputs, self.spent))
        ]

    def deliver(self, outputs: list[Tensor], arguments: Sequence[Any]) -> Any:
        """Put the outputs where the function left them, and give its result."""
        results = [outputs[i] if type(i) is int else i for i in self.results]
        first_written = sum(type(i) is int for i in self.results) if self.written_arguments else 0
        for i, position in enumerate(self.written_arguments, first_written):
            arguments[position].data = outputs[i]
        for position in self.unfrozen_arguments:
            arguments[position].requires_grad = True
        for holder, _, after in self._gradients_out:
            _holder(holder, arguments)._grad = None if after is None else outputs[after]
        return trees.rebuild(self.result_form, iter(results))


def _holder(holder: Tensor | int, arguments: Sequence[Any]) -> Any:
    return holder if isinstance(holder, Tensor) else arguments[holder]


def _spent_edge(released: Call, like: Any) -> Edge:
    """For a result whose saved values the step's own backward pass freed, to raise as eager."""
    call = Call(released.op, [(Node([]), 0)], [None], [like])
    call.outputs = call.signature.outputs
    call.released = True
    return call, 0
