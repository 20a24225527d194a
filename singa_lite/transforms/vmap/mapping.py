"""The interpreter under which a function of one sample runs on a whole batch.

Inside it, a mapped tensor holds a `Sample`: an array with the shape of one sample, which stands for
a tensor outside, the `batch`. A call on such tensors is made twice over:

    y = x @ W    # Inside: (3,) @ (3, 2). Only a node on the tape, for gradients taken inside.
                 # Outside: MatMul on (B, 3) and W, which computes, and has a node of its own.

So there are two tapes. Walking the inner one makes more calls inside, and gives each sample its own
gradient, even for a shared W. The outer one is for gradients through the whole `vmap`. A call that
has no mapped input is only made outside, and its node serves both.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from singa_lite.backend import Array, Shape
from singa_lite.core.backward_rules import input_gradients
from singa_lite.core.cell import Cell
from singa_lite.core.composite import CompositeCall
from singa_lite.core.context import Stacked, context, enable_grad, no_grad, switched
from singa_lite.core.gradient_flow import forbid_second_derivative
from singa_lite.core.operator import (
    Edges,
    Grads,
    Inputs,
    Operator,
    Outputs,
    arrays_of,
    edges_of,
    outputs_of,
    wrapped,
)
from singa_lite.core.tape import Call, Edge
from singa_lite.core.tensor import FromArray, Tensor
from singa_lite.core.traced import TracedCall
from singa_lite.core.tracer import Impure
from singa_lite.errors import GradientError, StateError
from singa_lite.ops.axes import filled
from singa_lite.ops.random import Draw, Hashed, RandomUniform, generator
from singa_lite.ops.shapes import stack
from singa_lite.ops.sizes import ShapeOf
from singa_lite.transforms.vmap.batching import for_each_sample
from singa_lite.transforms.vmap.operators import InPlaceOf, Repeated, SplitDraw, gradients_of_traced
from singa_lite.transforms.vmap.primitive_rules import Operand
from singa_lite.transforms.vmap.sample import MappedValueError, Sample
from singa_lite.transforms.vmap.shared_weights import with_shared_weights

if TYPE_CHECKING:
    from singa_lite.core.context import Rule

_next_map_number = itertools.count(1).__next__


class Mapping(Stacked):
    """Maps over as many samples as `like` has rows."""

    def __init__(self, like: Tensor) -> None:
        self.like, self.map_number, self.keeps_all_values = like, _next_map_number(), True
        self._random_state: Array | None = None
        self._batch_at: dict[Edge | None, Tensor] = {}
        """For an edge of the inner tape, the batch that has the same place on the outer one."""
        self._own_edges: list[Edge] = []

    def __enter__(self) -> Self:
        self._observers, context.observers = context.observers, ()  # They see the batches.
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        context.observers = self._observers
        if error[0] is None:
            for edge in self._own_edges:
                _pass_on_hooks(edge, self._batch_at[edge])

    def outside(self) -> switched:
        return switched(interpreter=self.outer, observers=self._observers)

    # Crossing between samples and batches.

    def maps(self, array: object) -> bool:
        return type(array) is Sample and array.map_number == self.map_number

    def sample_of(self, batch: Tensor) -> Sample:
        return Sample(batch, self.outer.shape(batch)[1:], self.map_number)

    def argument(self, batch: Tensor) -> Tensor:
        """One sample as a leaf. It counts as outside state, since the caller has the batch."""
        sample = self.sample_of(batch)
        x = (FromArray if type(batch) is FromArray else Tensor).wrap(sample)
        x.requires_grad, x.map_number = batch.requires_grad, 0
        if x.edge:
            self._link(sample, x.edge)
        return x

    def operand(self, x: Tensor) -> Tensor:
        """What stands for x outside: its batch, or x itself if the samples share it."""
        sample = x.held
        if not (isinstance(sample, Sample) and self.maps(sample)):
            return x
        place = self._batch_at.get(x.edge)
        if place is sample.batch or (place is None and sample.batch.edge is None):
            return sample.batch
        with self.outside():  # It has been detached, or its values have been overwritten.
            values = Tensor.wrap(sample.batch.array)
            return values if place is None else InPlaceOf()(values, place)

    def stacked(self, x: Tensor) -> Tensor:
        """x for all the samples, as a tensor outside."""
        if self.maps(x.held):
            return self.operand(x)
        with self.outside():
            return Repeated()(x, Tensor.wrap(self.like.array) if self.like.edge else self.like)

    def inner_call(self, op: Operator, edges: Edges, inputs: Inputs, batches: Outputs) -> Call:
        """The node for a call inside, all of whose outputs have been computed as `batches`."""
        samples = [*map(self.sample_of, batches)]
        call = Call(op, edges, arrays_of(inputs), samples)
        for position, sample in enumerate(samples):
            self._link(sample, (call, position))
        return call

    def _link(self, sample: Sample, edge: Edge) -> None:
        if sample.batch.edge:
            self._batch_at[edge] = sample.batch
            self._own_edges.append(edge)

    # Calls.

    def apply(self, op: Operator, inputs: Inputs) -> Outputs:
        if op.has_parts or (isinstance(op, Draw) and op.seed is None):
            return op.run(inputs)
        if isinstance(op, RandomUniform) and op.seed is None:
            return self.apply(Hashed(tuple(op.shape)), [Tensor.wrap(generator.draw())])
        mapped = tuple([x is not None and self.maps(x.held) for x in inputs])
        operands = [x if x is None else self.operand(x) for x in inputs]
        with self.outside():
            if not any(mapped):
                return self._as_own(_called(op, operands))
            if isinstance(op, ShapeOf):
                return self._as_own((op(operands[0])[1:],))
            batches = with_shared_weights(op, operands, mapped)
            batches = batches or _called(Mapped.of(op, mapped), operands)
        if any(edges := edges_of(inputs)):
            call = self.inner_call(op, edges, inputs, batches)
            return outputs_of(call, call.outputs)
        shown = batches[: len(batches) - op.saved_outputs]
        return tuple([Tensor.wrap(self.sample_of(batch)) for batch in shown])

    def _as_own(self, results: Outputs) -> Outputs:
        for y in results:
            y.map_number = self.map_number
        return results

    def pull_back(self, rule: Rule, call: Call, arrived: Grads, wanted: Edges) -> Grads:
        has_returned = call.run not in (None, self.tracer)  # It is a compiled function's.
        is_mapped = any(dy is not None and self.maps(dy.held) for dy in arrived)
        if not (is_mapped or any(map(self.maps, call.outputs))):
            resumes = has_returned and not self.outer.map_number
            with self.outside(), call.run.resumed() if resumes else nullcontext():
                return context.interpreter.pull_back(rule, call, arrived, wanted)
        if isinstance(call, CompositeCall) and not call.is_whole:
            return arrived
        if has_returned:
            return self._pull_back_in_turn(rule, call, arrived, wanted)
        if isinstance(call, TracedCall):
            arrays = call.traced.values_in if call.entry else call.inputs[: len(call.traced.inputs)]
            inputs = [x if x is None else Tensor.wrap(x, e) for x, e in zip(arrays, call.edges)]
            return gradients_of_traced(call.traced, inputs, arrived, [*map(bool, wanted)], {})
        try:
            return rule(call, arrived, wanted)
        except MappedValueError:
            if call.op.traceable:
                raise
        return self._pull_back_in_turn(rule, call, arrived, wanted)

    def _pull_back_in_turn(self, rule: Rule, call: Call, arrived: Grads, wanted: Edges) -> Grads:
        """A rule in NumPy, or in a plan of its own, runs once for each sample."""
        rows = []
        with no_grad():
            for i in range(len(self.like)):
                one = call
                if any(map(self.maps, call.outputs)):
                    xs, ys = (
                        self._row(wrapped(arrays), i) for arrays in (call.inputs, call.outputs)
                    )
                    one = Call(
                        call.op, call.edges, arrays_of(xs), [y.array for y in ys if y is not None]
                    )
                rows.append(self.pull_back(rule, one, self._row(arrived, i), wanted))
            with self.outside():
                batches = [_stacked([row[k] for row in rows]) for k in range(len(wanted))]
        found = [g if g is None else Tensor.wrap(self.sample_of(g)) for g in batches]
        if not context.recording:
            return found
        sources = [Tensor.wrap(np.zeros(()), edge) for edge in call.edges if edge]
        return forbid_second_derivative(call.op, found, [*arrived, *sources])

    def _row(self, tensors: Inputs, index: int) -> Inputs:
        """What they are for one sample."""
        with self.outside():
            return [
                self.operand(x)[index] if x is not None and self.maps(x.held) else x
                for x in tensors
            ]

    # Reading and writing.

    def shape(self, tensor: Tensor) -> Shape:
        return tensor.held.shape if self.maps(tensor.held) else self.outer.shape(tensor)

    def length(self, tensor: Tensor) -> int:
        return int(tensor.held.shape[0]) if self.maps(tensor.held) else self.outer.length(tensor)

    def read(self, cell: Cell) -> Array:
        if cell is generator.state:
            return self._own_random_state()
        return cell.held if self.maps(cell.held) else self.outer.read(cell)

    def _own_random_state(self) -> Array:
        """Each sample has a generator of its own, so that it draws other numbers."""
        if self._random_state is None:
            with self.outside(), no_grad():
                states = SplitDraw()(Draw(None)(), self.like)
            self._random_state = self.sample_of(states)
        return self._random_state

    def write(self, cell: Cell, array: Array) -> None:
        if cell is generator.state:
            self._random_state = array
        elif not (self.maps(array) or self.maps(cell.held)):
            self.outer.write(cell, array)
        elif cell.map_number >= self.map_number:
            self._write_own(cell, array)
        else:
            raise StateError(
                "The function under vmap writes to its argument, or to a tensor from outside it, "
                "and the samples would each leave another value there. Write to a copy, and return "
                "that. For BatchNorm's statistics, call eval() first or use layer.call_with."
            )

    def _write_own(self, cell: Cell, array: Array) -> None:
        """An unrecorded write leaves a result its edge, which must still lead to a batch."""
        if isinstance(cell, Tensor) and not (context.recording or cell.is_leaf):
            if not self.maps(cell.held) and cell.edge not in self._batch_at:
                with enable_grad():
                    self._batch_at[cell.edge] = self.stacked(cell)
            if not self.maps(array):
                array = self.sample_of(self.stacked(Tensor.wrap(array)))
        cell.held = array

    def notice_read(self, tensor: Tensor) -> None:
        if isinstance(tensor.held, Sample):
            tensor.held.refuse()
        self.outer.notice_read(tensor)

    def integers(self, tensor: Tensor) -> Shape:
        if isinstance(tensor.held, Sample):
            tensor.held.refuse()
        with self.outside():
            return self.outer.integers(tensor)

    def notice_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        if tensor.map_number < self.map_number and not self.maps(tensor.held):
            raise GradientError(
                "Under vmap each sample has a gradient of its own, which the .grad of a tensor "
                "from outside cannot hold. Return autograd.grad(loss, parameters) instead."
            )


@dataclass(frozen=True)
class Mapped(Operator):
    """`op` for each row of the inputs that are `mapped`. All its outputs show, stacked."""

    op: Operator
    mapped: tuple[bool, ...]
    key: str
    """Caches know an operator by the repr of its fields, and that of `op` may leave things out."""

    materializes_gradients = False

    @classmethod
    def of(cls, op: Operator, mapped: tuple[bool, ...]) -> Mapped:
        return cls(op, mapped, f"{id(type(op))} {vars(op)}" if op.cached else "")

    if not TYPE_CHECKING:  # Other operators have these as class attributes.
        traceable = property(lambda self: self.op.traceable)
        cached = property(lambda self: self.op.cached)
        non_differentiable = property(lambda self: self.op.non_differentiable)

    def forward(self, *xs: Array | None) -> tuple[Array, ...]:
        if not self.traceable:
            return self._forward_in_turn(xs)

        def one_sample(arrays: Sequence[Array]) -> Sequence[Array]:
            remaining = iter(arrays)
            return self.op.compute([None if x is None else next(remaining) for x in xs])

        operands = [Operand(x, flag) for x, flag in zip(xs, self.mapped) if x is not None]
        try:
            return tuple(for_each_sample(one_sample, operands))
        except Impure:
            raise MappedValueError(f"vmap cannot map {self.op!r}, which reads values.") from None

    def _forward_in_turn(self, xs: Sequence[Any]) -> tuple[Array, ...]:
        size = len(xs[self.mapped.index(True)])
        rows = [
            self.op.compute([x[i, ...] if flag else x for x, flag in zip(xs, self.mapped)])
            for i in range(size)
        ]
        if len({tuple([y.shape for y in row]) for row in rows}) != 1:
            raise MappedValueError(
                f"vmap needs {self.op!r} to give the same shapes for all samples, and needs a "
                "sample to find them."
            )
        return tuple([np.stack(column) for column in zip(*rows)])

    def backward(self, dy: Tensor | Grads, y: Tensor | Outputs, *xs: Tensor | None) -> Grads:
        """The backward rule of `op`, mapped. A shared input's gradients are then summed."""
        ys = (y,) if isinstance(y, Tensor) else y
        dys = [dy] if isinstance(dy, Tensor) else dy
        with Mapping(ys[0]) as mapping:
            inputs = [
                mapping.argument(x) if x is not None and flag else x
                for x, flag in zip(xs, self.mapped)
            ]
            edges = [None if x is None else x.edge for x in inputs]
            call = mapping.inner_call(self.op, edges, inputs, ys)
            arrived = [g if g is None else mapping.argument(g) for g in dys]
            found = input_gradients(call, arrived, edges)
            return [g if g is None else mapping.stacked(g) for g in found]

    def __repr__(self) -> str:
        return f"vmap({self.op!r})"


def _called(op: Operator, inputs: Inputs) -> Outputs:
    """`apply` would name the operator in an error a second time, so only observers get that."""
    return op.apply(*inputs) if context.observers else context.interpreter.apply(op, inputs)


def _stacked(gradients: Grads) -> Tensor | None:
    """With zeros for a sample that got none, unless no sample did."""
    like = next((g for g in gradients if g is not None), None)
    if like is None:
        return None
    return stack([filled(0, like, like.shape) if g is None else g for g in gradients])


def _pass_on_hooks(edge: Edge, batch: Tensor) -> None:
    """A hook that the function left on a sample also acts on gradients through the whole `vmap`."""
    node, position = edge
    if not node.hooks:
        return
    for hook in node.hooks_at(position):
        batch.register_hook(partial(_mapped_hook, hook))
    if node.hooks_at("pre") or node.hooks_at("post"):
        batch.register_hook(_refuse_node_hook)


def _mapped_hook(hook: Callable[[Tensor], Tensor | None], gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    with Mapping(gradient) as mapping:
        replacement = hook(mapping.argument(gradient))
        return None if replacement is None else mapping.stacked(replacement)


def _refuse_node_hook(gradient: Tensor) -> None:
    raise GradientError(
        "A hook on the creator of a tensor under vmap cannot act on a gradient from outside it. "
        "Register it on the tensor instead."
    )
