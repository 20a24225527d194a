"""Interpreters that record primitives instead of computing them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self, TypeVar

from singa_lite.backend import Array, NumpyArray, Shape, Spec
from singa_lite.core.cell import Cell
from singa_lite.core.context import Interpreter, context
from singa_lite.core.transaction import Journal
from singa_lite.ir.trace import Trace
from singa_lite.ir.value import HostFunction, Value

if TYPE_CHECKING:
    from singa_lite.core.tape import Node
    from singa_lite.core.tensor import Tensor

T = TypeVar("T")


class SharedTrace(Trace):
    """A trace that outlives its tracer, so that later ones, in any thread, can add to it."""

    def note(self, value: Value) -> None:
        if tracer := context.interpreter.tracer:
            tracer.note(value)

    def evaluate(self, value: Value) -> NumpyArray:
        tracer = context.interpreter.tracer
        return (
            tracer.evaluate(value) if tracer and tracer.trace is self else super().evaluate(value)
        )


class Impure(BaseException):
    """The function under a plain Tracer depends on more than its inputs' shapes and dtypes."""


class Tracer(Interpreter):
    """Traces a pure function. Subclasses also know what to do about state, and about values."""

    sees_parts = True

    def __init__(self, trace: Trace | None = None) -> None:
        self.trace = SharedTrace() if trace is None else trace
        self.cells: list[weakref.ref[Cell]] = []
        """Those that it owns."""
        self.effects: dict[Value, None] = {}
        """The values that must be computed even if nothing reads them, in order."""

    def __enter__(self) -> Self:
        self.tracer = self
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self.tracer = None  # Or it would be a cycle, and keep its arrays until a collection.

    def note(self, value: Value) -> None:
        if value.primitive.can_fail:
            self.effects[value] = None

    def note_gradient(self, tensor: Tensor) -> None:
        """The tensor's `.grad` is about to be read or written."""

    def note_attribute(self, owner: object, name: str) -> None:
        """Python state has been read that even a pure function follows, such as a layer's mode."""

    def note_backward(self, nodes: Sequence[Node]) -> None:
        """A backward pass is about to walk these."""

    def checkpointed(self, function: Callable[[], T]) -> T:
        """`function()`, whose inner values are better computed again than kept."""
        return function()

    def note_writes(self, journal: Journal) -> None:
        """A transaction begins, and may have to take back the writes that follow."""

    def shape(self, tensor: Tensor) -> Shape:
        return tensor.held.shape

    def real_shape(self, array: Array) -> Shape:
        """The shape of one of its values, in plain ints."""
        return array.shape

    def read(self, cell: Cell) -> Array:
        if cell.owner is not self:
            raise Impure
        return cell.held

    def write(self, cell: Cell, array: Array) -> None:
        if cell.owner is not self:
            raise Impure
        cell.held = array

    def evaluate(self, array: Array) -> NumpyArray:
        """The contents of one of its values."""
        if isinstance(array, Value):
            raise Impure
        return array  # type: ignore[return-value]

    def call_on_host(
        self, function: HostFunction, arrays: Sequence[Array], returns: Sequence[Spec]
    ) -> Sequence[Array]:
        raise Impure

    def enter_users_code(self) -> None:
        raise Impure

    def has_pending(self, cell: Cell) -> bool:
        """Whether it has read or written this cell, which is not its own."""
        return False


class untraced(Interpreter):
    """A context that computes at once, whatever is around it. Cells made here outlive a trace."""

    suspended: Tracer | None
    """The tracer around it, if any."""

    def __enter__(self) -> Self:
        outer = context.interpreter
        self.suspended = outer.suspended if isinstance(outer, untraced) else outer.tracer
        return super().__enter__()

    def read(self, cell: Cell) -> Array:
        if (tracer := self.suspended) and tracer.has_pending(cell):
            return tracer.evaluate(tracer.read(cell))
        return super().read(cell)

    def write(self, cell: Cell, array: Array) -> None:
        if (tracer := self.suspended) and tracer.has_pending(cell):
            tracer.write(cell, array)
        else:
            super().write(cell, array)
