"""A traced function as one call on the tape.

Tracing a function of tensors leaves its values, and a small tape of its own that leads from its
outputs back to its inputs. `Traced` holds both. Its gradient is one more traced function, found by
walking that inner tape under the same trace, and so on to any order.

What a call saves is a matter of policy, since any value can be computed again from the inputs.
Eager mode's composites save their `residuals`, and so does graph mode where a segment ends between
a call and its backward pass. Otherwise graph mode saves nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from singa_lite import backend
from singa_lite.backend import Array, hint, spec_of
from singa_lite.core import eager_replay
from singa_lite.core.backward import Pass
from singa_lite.core.context import context, switched
from singa_lite.core.eager_cache import are_numpy, kept
from singa_lite.core.eager_replay import Function
from singa_lite.core.operator import Edges, Grads, Operator, arrays_of, edges_of, wrapped
from singa_lite.core.signature import Unkept
from singa_lite.core.tape import Call, Edge, Node, next_number, nodes_behind
from singa_lite.core.tensor import Tensor
from singa_lite.core.tracer import Tracer
from singa_lite.ir.trace import Trace
from singa_lite.ir.value import Graph, Value, ancestors

_MOST_GROWTH = 2
"""A product that outgrows its operands further, as long attention's scores do, is not kept."""


class Port(NamedTuple):
    """An input or an output, with its place on the inner tape if it has a gradient."""

    value: Value
    edge: Edge | None


Ports = Sequence[Port | None]


def port_of(trace: Trace, tensor: Tensor | None) -> Port | None:
    return None if tensor is None else Port(trace.lift(tensor.array), tensor.edge)


def new_port(value: Value | None, wanted: bool) -> Port | None:
    return None if value is None else Port(value, (Node([]), 0) if wanted else None)


def tensors_at(ports: Ports) -> list[Tensor | None]:
    return [port and Tensor.wrap(*port) for port in ports]


class Traced:
    """`op` says what it stands for, in pictures, profiles and errors."""

    def __init__(self, op: Operator, trace: Trace, inputs: Ports, outputs: Ports) -> None:
        self.op, self.trace, self.inputs, self.outputs = op, trace, inputs, outputs
        self.boundary = {port.edge for port in inputs if port and port.edge}
        nodes = nodes_behind([port and port.edge for port in outputs], self.boundary)
        self.calls = [node for node in nodes if isinstance(node, Call)]
        self.keeps_any = any(call.keeps_any and not call.released for call in self.calls)
        self.unkept = [port and Unkept(*spec_of(port.value)) for port in outputs]
        self._gradients: dict[Hashable, Traced] = {}
        self.values_in = [None if port is None else port.value for port in inputs]
        self.rules: dict[object, Function] = {}
        """Its gradients in eager mode, by what was saved, has arrived and is wanted."""
        self._replays: dict[Hashable, Function | None] = {}

    @cached_property
    def residuals(self) -> list[Value]:
        """The costly values nearest to those that the backward rules read, short of the inputs."""
        given = {port.value for port in self.inputs if port}
        needed = [x for call in self.calls for x in call.saved() if isinstance(x, Value)]
        redone = ancestors(needed, stop=lambda value: value in given or _is_worth_keeping(value))
        reached = {*needed, *[x for value in redone for x in value.inputs]} - given
        return sorted(filter(_is_worth_keeping, reached), key=lambda value: value.number)

    def gradient(
        self, dys: Sequence[Value | None], wanted: Sequence[bool], create_graph: bool
    ) -> Traced:
        """The function from its inputs and then `dys` to the gradients. It needs a tracer."""
        seeds = [new_port(dy, create_graph) for dy in dys]
        roots = [
            (y.edge, Tensor.wrap(*seed))
            for y, seed in zip(self.outputs, seeds)
            if y and y.edge and seed
        ]
        edges = [x.edge if x and want else None for x, want in zip(self.inputs, wanted)]
        targets = set(filter(None, edges))
        with switched(observers=()):
            found = dict(Pass(roots, True, create_graph, targets, boundary=self.boundary))
        # Two inputs that are one tensor share an edge, and the first gets all of its gradient.
        gradients = [port_of(self.trace, edge and found.pop(edge, None)) for edge in edges]
        return Traced(self.op, self.trace, [*self.inputs, *seeds], gradients)

    def gradient_for(self, dys: Sequence[Array | None], wanted: Sequence[bool]) -> Traced:
        """`gradient`, for any seeds like `dys`."""
        key = (context.recording, *wanted, *[dy is None for dy in dys])
        if key not in self._gradients:
            with Tracer(self.trace):
                seeds = [None if dy is None else self.trace.input(spec_of(dy)) for dy in dys]
                self._gradients[key] = self.gradient(seeds, wanted, context.recording)
        return self._gradients[key]

    def function(self, given: Sequence[Value | None], arrays: Sequence[Array | None]) -> Function:
        """From arrays like these to the outputs. `given` are the inputs, and any residuals."""
        results = [None if port is None else port.value for port in self.outputs]
        if context.interpreter.tracer is None and are_numpy(arrays):
            key = tuple([None if x is None else x.strides for x in arrays])
            if key not in self._replays:
                self._replays[key] = kept(eager_replay.replayable(given, results, [], arrays))
            if replay := self._replays[key]:
                return replay
        graph = Graph([*filter(None, given)], [*filter(None, results)], {}, [])

        def by_primitives(arrays: Sequence[Array | None]) -> list[Array | None]:
            known = graph.evaluate([x for x in arrays if x is not None])
            return [None if y is None else known[y] for y in results]

        return by_primitives


class TracedCall(Call):
    """It saves the inputs, and maybe the residuals after them."""

    __slots__ = ("traced",)

    def __init__(self, traced: Traced, edges: Edges, saved: Sequence[Array | None]) -> None:
        self.edges, self.number, self.hooks, self.run = edges, next_number(), (), None
        self.op, self.traced, self.outputs = traced.op, traced, traced.unkept  # type: ignore[assignment]
        self.inputs, self.released, self.refill = [*saved], False, None

    def save(self, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> None:
        self.inputs, self.released, self.refill = [*inputs], False, None

    @property
    def keeps_any(self) -> bool:
        return self.traced.keeps_any

    def release(self) -> None:
        if self.traced.keeps_any:
            self.inputs, self.released = [], True

    def results(self, arrays: Sequence[Array | None]) -> list[Tensor | None]:
        return [
            None if y is None else Tensor.wrap(y, port and port.edge and (self, position))
            for position, (y, port) in enumerate(zip(arrays, self.traced.outputs))
        ]

    def apply_rule(self, arrived: Grads, wanted: Edges) -> Grads:
        forward, dys = self.traced, arrays_of(arrived)
        is_plain = not (context.recording or context.interpreter.tracer)
        if is_plain:
            strides = [None if dy is None else (type(dy), dy.strides) for dy in dys]
            if rule := forward.rules.get(key := (len(self.inputs), *map(bool, wanted), *strides)):
                return wrapped(rule(self.inputs + dys))
        # By way of tensors, so that graph mode takes the saved arrays for inputs.
        saved = arrays_of(wrapped(self.inputs)) if context.interpreter.tracer else self.inputs
        gradient = forward.gradient_for(dys, [*map(bool, wanted)])
        xs = saved[: len(forward.inputs)]
        residuals = forward.residuals if len(saved) > len(xs) else []
        given = [*forward.values_in, *residuals, *gradient.values_in[len(xs) :]]
        rule = gradient.function(given, saved + dys)
        if is_plain:
            forward.rules[key] = rule
        results = rule(saved + dys)
        if not context.recording:
            return wrapped(results)
        return TracedCall(gradient, [*self.edges, *edges_of(arrived)], [*xs, *dys]).results(results)


def _is_worth_keeping(value: Value) -> bool:
    """Elementwise work on a large value is cheaper to do again than to store."""
    if eager_replay.is_free(value):
        return False
    if hint(value.size) < eager_replay.LARGE:
        return True
    if value.primitive in (backend.matmul, backend.conv):
        return hint(value.size) <= _MOST_GROWTH * sum(hint(x.size) for x in value.inputs)
    return not isinstance(value.primitive, backend.Elementwise) and value.primitive not in _COPIES


_COPIES = (backend.concatenate, backend.embed, backend.take, backend.scatter, backend.fold)
