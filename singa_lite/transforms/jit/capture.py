"""One traced call of a function, and all that it touched."""

import gc
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from singa_lite.autograd import Parameter, Tensor
from singa_lite.backend import NumpyArray, Spec, spec_of
from singa_lite.core.tape import Call, Edge, Node, next_number
from singa_lite.core.tensor import FromArray
from singa_lite.ir.trace import Trace
from singa_lite.ir.value import Graph, HostFunction, Value
from singa_lite.transforms.jit import trees
from singa_lite.transforms.jit.guards import Guard


class Output(NamedTuple):
    value: Value
    edge: Edge | None


class Gradient(NamedTuple):
    """A `.grad` that the function looked at. Its holder is a tensor, or an argument's position."""

    holder: Tensor | int
    before: Spec | None
    after: int | None
    """Its position among the outputs, or None if the function leaves it None."""


class Capture(Trace):
    """The graph's inputs are the arguments, the gradients found in `.grad`, then the state.

    Its outputs are the result's tensors, the arguments that were written to, then the gradients.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first_node = next_number()
        self.guard = Guard(self)
        self.inputs: list[Output] = []
        self.outputs: list[Output] = []
        self.gradients: list[Gradient] = []
        self.written_arguments: list[int] = []
        self.pinned: dict[int, Tensor] = {}
        """Arguments that the function can also reach by another way, and so gets as they are."""
        self.unfrozen_arguments: list[int] = []
        self.changed: str | None = None
        """What Python state the function changed, if any."""
        self._found_gradients: dict[Tensor, Tensor | None] = {}
        self._arrays: WeakValueDictionary[int, NumpyArray] = WeakValueDictionary()
        """Those that became constants. One that outlives the call may yet be written to."""
        self._shared_nodes: set[Node] = set()
        self._real_edges: dict[Edge | None, Edge | None] = {}

    def run(self, function: Callable[..., Any], arguments: trees.Arguments) -> None:
        self.guard.add(function)
        for draw in random.random, np.random.rand:  # Each is a method of the global generator.
            self.guard.add(draw.__self__)  # type: ignore[attr-defined]
        try:
            with self.recording():
                self._call(function, arguments)
        finally:
            for tensor, gradient in self._found_gradients.items():
                tensor._grad = gradient
            self._found_gradients.clear()
        if self.survivors():
            gc.collect()
        if self.survivors():
            self.obstruct("keeps a tensor that it made, other than by returning it")
        if not self.is_numeric():
            self.obstruct("computes on strings or complex numbers")
        self.snapshot = self.guard.finish(self._arrays.values())
        self.changed = None if self.snapshot.holds() else self.snapshot.what_changed()

    def _call(self, function: Callable[..., Any], call: trees.Arguments) -> None:
        arguments, results = call.leaves, list[Any]()
        proxies = [self._proxy(x) for x in arguments]
        self.pinned = {i: x for i, x in enumerate(arguments) if self.guard.reaches_tensor(x)}
        passed = {id(x): x for x in self.pinned.values()}  # One that comes twice has one stand-in.
        leaves = [passed.setdefault(id(x), proxy) for x, proxy in zip(arguments, proxies)]
        self.result_form = trees.flatten(call.call(function, leaves, self.watch), results)
        trees.rebuild(self.result_form, iter(results), self._check_returned)
        for result in results:
            self._check_returned(result)
        self.results = [self._output(x) if isinstance(x, Tensor) else x for x in results]
        for position, (proxy, start) in enumerate(zip(proxies, self.inputs)):
            if not isinstance(arguments[position], Tensor):
                continue
            if proxy.requires_grad and start.edge is None:
                self.unfrozen_arguments.append(position)
            if proxy.held is not start.value:
                self.written_arguments.append(position)
                self._output(proxy.detach())
        positions = {
            proxy: i for i, proxy in enumerate(proxies) if isinstance(arguments[i], Tensor)
        }
        for tensor, found in self._found_gradients.items():
            if tensor.owner is not self or tensor in positions:
                after = None if tensor._grad is None else self._output(tensor._grad)
                before = None if found is None else spec_of(found.held)
                self.gradients.append(Gradient(positions.get(tensor, tensor), before, after))

    def _proxy(self, argument: Any) -> Tensor:
        """A stand-in, since later calls will bring other tensors."""
        if not isinstance(argument, Tensor):
            proxy: Tensor = FromArray.wrap(self.input(spec_of(argument), np.array(argument)))
        else:
            argument.lent = True
            proxy = Tensor.wrap(self.input(spec_of(argument.held), np.asarray(argument.held)))
            proxy._grad = argument._grad
            if argument.edge and (not argument.is_leaf or argument.edge[0].hooks):
                proxy = Tensor.wrap(proxy.held, argument.edge)
                self._shared_nodes.add(argument.edge[0])
            else:
                proxy.requires_grad = argument.requires_grad
                self._real_edges[proxy.edge] = argument.edge
        self.inputs.append(Output(self.lift(proxy.held), proxy.edge))
        return proxy

    def _check_returned(self, thing: object) -> None:
        if not isinstance(thing, Tensor) or (type(thing) is Parameter and thing.owner is self):
            self.obstruct(f"returns a {type(thing).__name__}")

    def _output(self, tensor: Tensor) -> int:
        self.outputs.append(Output(self.lift(tensor.array), tensor.edge))
        return len(self.outputs) - 1

    def watch(self, holder: object) -> None:
        if isinstance(holder, Node):
            outer_call = isinstance(holder, Call) and holder.number < self.first_node
            if outer_call or holder in self._shared_nodes:
                self.obstruct("sends gradients to a tensor that was computed before the call")
        elif isinstance(holder, Tensor):
            self._watch_gradient(holder)
        elif isinstance(holder, np.ndarray):
            self._arrays[id(holder)] = holder
        else:
            self.guard.add(holder)

    def _run_host_code(self, function: HostFunction, arrays: list[NumpyArray]) -> Sequence[Any]:
        with self.guard.host_code():
            return super()._run_host_code(function, arrays)

    def _watch_gradient(self, tensor: Tensor) -> None:
        found = tensor._grad
        is_argument = any(tensor.held is value for value, _ in self.inputs)
        if tensor in self._found_gradients or (tensor.owner is self and not is_argument):
            return
        self._found_gradients[tensor] = found
        if found is not None:
            found.lent = True
            value = self.input(spec_of(found.held), np.asarray(found.held))
            self.inputs.append(Output(value, found.edge))
            tensor._grad = Tensor.wrap(value, found.edge)

    def graph(self) -> Graph:
        return Graph(
            [*[value for value, _ in self.inputs], *self.reads.values()],
            [value for value, _ in self.outputs],
            {self.reads[cell]: value for cell, value in self.writes.items()},
            self.effects,
        )

    def tape(self, edges: Sequence[Edge | None]) -> list[Call]:
        """The calls made during the trace that lie behind `edges`."""
        calls: dict[Call, None] = {}
        pending = list(edges)
        while pending:
            node = (edge := pending.pop()) and edge[0]
            if isinstance(node, Call) and node.number > self.first_node and node not in calls:
                calls[node] = None
                pending += node.edges
        return list(calls)

    def finish_eagerly(self) -> list[Tensor]:
        """Leave everything as an eager call would have, and give the outputs."""
        self.run_effects()
        for cell in self.reads:
            cell.lent = True

        def real(x: Any) -> Any:
            return self.evaluate(x) if isinstance(x, Value) and x.trace is self else x

        def real_edge(edge: Edge | None) -> Edge | None:
            return self._real_edges.get(edge, edge)

        survivors = self.survivors()
        edges = [edge for _, edge in self.outputs]
        for call in self.tape(edges + [t.edge for t in survivors if isinstance(t, Tensor)]):
            call.inputs, call.outputs = [*map(real, call.inputs)], [*map(real, call.outputs)]
            call.edges = [*map(real_edge, call.edges)]
        outputs = [Tensor.wrap(real(value), real_edge(edge)) for value, edge in self.outputs]
        new = {cell: real(cell.held) for cell in survivors}
        new |= {cell: real(value) for cell, value in self.writes.items()}
        for cell, array in new.items():
            cell.held, cell.owner, cell.lent = array, None, True
        return outputs
