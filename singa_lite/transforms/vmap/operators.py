"""The operators that `vmap` adds to a user's own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from singa_lite import backend
from singa_lite.backend import Array, Span, hashing, spec_of
from singa_lite.backend.array import PRIMITIVES
from singa_lite.core.context import context
from singa_lite.core.operator import Builtin, Grads, Inputs
from singa_lite.core.tape import next_number
from singa_lite.core.tensor import Tensor
from singa_lite.core.traced import Traced
from singa_lite.core.tracer import Tracer
from singa_lite.dtypes import uint32
from singa_lite.ir.value import INPUT, Graph, Value, ancestors


class Repeated(Builtin):
    """x once for each sample of `batch`, of which only the length is used."""

    def forward(self, x: Array, batch: Array) -> Array:
        return backend.broadcast_to(x, shape=(batch.shape[0], *x.shape))

    def backward(self, dy: Tensor, y: Tensor, x: Tensor, batch: Tensor) -> Grads:
        return dy.sum(0), None


class InPlaceOf(Builtin):
    """`values`, whose gradient goes to x."""

    def forward(self, values: Array, x: Array) -> Array:
        return values

    def backward(self, dy: Tensor, y: Tensor, values: Tensor, x: Tensor) -> Grads:
        return None, dy


class SplitDraw(Builtin):
    """From one draw, the state of a new generator for each sample of `batch`."""

    def forward(self, draw: Array, batch: Array) -> Array:
        size = batch.shape[0]
        words = [backend.slice(draw, region=(Span(i, 1),)) for i in range(3)]
        samples = backend.reshape(backend.iota(length=size, dtype=uint32), shape=(size, 1))
        key = [backend.add(word, samples) for word in hashing.offset_and_key(words)]
        return backend.pad(backend.concatenate(*key, axis=1), (0, 0, 0, 1))


@dataclass(frozen=True)
class OnePrimitive(Builtin):
    """What was done to an array outside any operator, as `Tensor(x, dtype)` casts one."""

    name: str
    settings: tuple[tuple[str, Any], ...]

    def forward(self, *xs: Array) -> Array:
        return PRIMITIVES[self.name](*xs, **dict(self.settings))


class _Function(int):
    """A traced function. As a number of its own, it can be a setting in a cache key."""

    traced: Traced
    graph: Graph
    closed: list[Value]
    """What it reads besides its inputs, such as the random generator's state under `jit`."""


@dataclass(frozen=True)
class Replayed(Builtin):
    """A traced function, on those of its inputs that are there and then on what it closes over."""

    function: _Function
    keeps = ("xs",)
    materializes_gradients = False

    def forward(self, *xs: Array) -> tuple[Array, ...]:
        known = self.function.graph.evaluate(xs)
        return tuple([known[y] for y in self.function.graph.outputs])

    def backward(self, dy: Tensor | Grads, y: object, *xs: Tensor) -> Grads:
        traced, count = self.function.traced, len(xs) - len(self.function.closed)
        inputs = _spread(xs, traced.inputs)
        arrived = _spread([dy] if isinstance(dy, Tensor) else dy, traced.outputs)
        wanted = [x is not None and x.requires_grad for x in inputs]
        closed = dict(zip(self.function.closed, xs[count:]))
        found = gradients_of_traced(traced, inputs, arrived, wanted, closed)
        return [*[g for g, port in zip(found, traced.inputs) if port], *[None] * len(closed)]

    def __repr__(self) -> str:
        return f"the gradient of {self.function.traced.op!r}"


class _Request(NamedTuple):
    arrived: tuple[bool, ...]
    wanted: tuple[bool, ...]
    create_graph: bool
    shapes: Hashable
    """Tracing may rely on the sizes that vary, and a cache would skip its guards."""


_gradients: WeakKeyDictionary[Traced, dict[_Request, _Function]] = WeakKeyDictionary()


def gradients_of_traced(
    traced: Traced,
    inputs: Inputs,
    arrived: Grads,
    wanted: Sequence[bool],
    closed: dict[Value, Tensor],
) -> Grads:
    """The backward rule of a traced call, as one operator call, which can thus be mapped."""
    given = [x for x in (*inputs, *arrived) if x is not None]
    shapes = backend.resolved(tuple([x.shape for x in given]))
    request = _Request(
        (*[dy is not None for dy in arrived],), (*wanted,), context.recording, shapes
    )
    known = _gradients.setdefault(traced, {})
    if request not in known:
        known[request] = _gradient(traced, request)
    function = known[request]
    if not function.graph.outputs:
        return [None] * len(inputs)
    given += [closed[x] if x in closed else Tensor.wrap(x) for x in function.closed]
    return _spread(Replayed(function).apply(*given), function.traced.outputs)


def _gradient(traced: Traced, request: _Request) -> _Function:
    with Tracer(traced.trace):
        seeds = [
            traced.trace.input(spec_of(port.value)) if port and has_seed else None
            for port, has_seed in zip(traced.outputs, request.arrived)
        ]
        gradient = traced.gradient(seeds, request.wanted, request.create_graph)
    inputs, outputs = ([x.value for x in xs if x] for xs in (gradient.inputs, gradient.outputs))
    behind = ancestors(outputs, stop=set(inputs).__contains__)
    function = _Function(next_number())
    function.traced, function.closed = gradient, [x for x in behind if x.primitive is INPUT]
    function.graph = Graph([*inputs, *function.closed], outputs, {}, [])
    return function


def _spread(tensors: Grads, ports: Sequence[object]) -> list[Tensor | None]:
    """The tensors in order, with None where there is no port."""
    remaining = iter(tensors)
    return [None if port is None else next(remaining) for port in ports]
