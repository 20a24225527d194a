"""The body of a loop or of a branch, as a list of operator calls.

A list of calls can be made again under any interpreter. That is how a body is differentiated,
lowered to primitives and exported, none of which needs the Python that it came from.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from singa_lite.backend import Array, Spec, spec_of
from singa_lite.backend.sizes import recorded_by
from singa_lite.core.composite import Composite
from singa_lite.core.context import context, switched
from singa_lite.core.operator import Builtin, Grads, Operator
from singa_lite.core.tensor import Tensor
from singa_lite.core.tracer import Tracer
from singa_lite.ir.control import Subgraph, digest
from singa_lite.ir.value import CONSTANT, Graph, Value


class Use(NamedTuple):
    """Slots number a body's values: its inputs first, and then the results of each call."""

    slot: int
    passes_gradient: bool


class Equation(NamedTuple):
    """One call of `op`, whose results fill the next `count` slots."""

    op: Operator
    inputs: tuple[Use | None, ...]
    count: int  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, repr=False)
class Body(Composite):
    """A pure function of tensors. Bodies with the same calls are equal, and print alike."""

    arity: int
    equations: tuple[Equation, ...]
    outputs: tuple[Use, ...]
    name: str = field(init=False)

    def __post_init__(self) -> None:
        calls = [(type(op), id(type(op)), vars(op), uses) for op, uses, _ in self.equations]
        vars(self)["name"] = digest((self.arity, calls, self.outputs))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return self.results(self.slots(inputs))

    def results(self, slots: Sequence[Tensor]) -> list[Tensor]:
        return [_at(use, slots) for use in self.outputs]

    def slots(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """All of its values."""
        slots = list(inputs)
        for op, uses, _ in self.equations:
            tensors = [use and _at(use, slots) for use in uses]
            slots += context.interpreter.apply(op, tensors)
        return slots

    def with_inputs(self, arity: int, slots: Sequence[int]) -> Body:
        """As a function of `arity` inputs, among which its own are at `slots`."""

        def moved(use: Use) -> Use:
            is_input = use.slot < self.arity
            return use._replace(slot=slots[use.slot] if is_input else use.slot + arity - self.arity)

        equations = [
            Equation(op, tuple([use and moved(use) for use in uses]), count)
            for op, uses, count in self.equations
        ]
        return Body(arity, tuple(equations), tuple(map(moved, self.outputs)))

    def dependents(self, inputs: Sequence[int], by_gradient: bool = False) -> set[int]:
        """These slots, and all that are computed from them, or only those that pass gradients."""
        found, slot = set(inputs), self.arity
        for _, uses, count in self.equations:
            read = [use for use in uses if use and (use.passes_gradient or not by_gradient)]
            if any(use.slot in found for use in read):
                found.update(range(slot, slot + count))
            slot += count
        return found

    def graph(self, specs: Sequence[Spec], others: Sequence[Array], carried: int = 0) -> Graph:
        """Its primitives, for some inputs known by their `specs` and then `others`.

        The first `carried` outputs update the first inputs. Of the `others`, one that is a constant
        number is also built in, so that `x ** 2` still becomes `x * x`.
        """
        with Tracer() as tracer, recorded_by(tracer.trace.record), switched(recording=False):
            trace = tracer.trace
            inputs = [*map(trace.input, specs), *[trace.input(spec_of(x)) for x in others]]
            given: list[Array] = [*inputs]
            for i, x in enumerate(others, len(specs)):
                if isinstance(x, Value) and x.primitive is CONSTANT and x.size == 1:
                    given[i] = x.settings["array"]
            outputs = [trace.lift(y.held) for y in self.forward(*map(Tensor.wrap, given))]
        updates = dict(zip(inputs[:carried], outputs))
        return Graph(inputs, outputs[carried:], updates, [*tracer.effects])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<body {self.name}>"


def _at(use: Use, slots: Sequence[Tensor]) -> Tensor:
    x = slots[use.slot]
    return x if use.passes_gradient or x.edge is None else Tensor.wrap(x.array)


@dataclass(frozen=True)
class Primitives(Builtin):
    """What was computed on arrays, outside any operator's call, as a random draw is."""

    __slots__ = ("_subgraph",)  # No field, so that the operator's settings stay plain.
    name: str

    @classmethod
    def of(cls, subgraph: Subgraph) -> Primitives:
        op = cls(repr(subgraph))
        object.__setattr__(op, "_subgraph", subgraph)
        return op

    def forward(self, *arrays: Array) -> Array:
        return self._subgraph(arrays)[0]  # type: ignore[attr-defined, no-any-return]


@dataclass(frozen=True)
class AllOutputs(Builtin):
    """`op`, which also shows its `saved_outputs`, since each value that is saved needs a slot."""

    op: Operator
    keeps = ("ys", "xs")

    @property
    def materializes_gradients(self) -> bool:  # type: ignore[override]
        return self.op.materializes_gradients

    def forward(self, *xs: Array | None) -> tuple[Array, ...]:
        return tuple(self.op.compute(xs))

    def backward(self, dys: Grads, ys: Sequence[Tensor], *xs: Tensor | None) -> Grads:
        shown = len(ys) - self.op.saved_outputs
        if all(dy is None for dy in dys[:shown]):
            return [None] * len(xs)
        ys = *ys[:shown], *[Tensor.wrap(y.array) for y in ys[shown:]]
        return self.op.backward(dys[0] if shown == 1 else dys[:shown], ys, *xs)  # type: ignore[no-any-return]
