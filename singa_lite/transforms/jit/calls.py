"""A matched call's node on the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from singa_lite.backend import Array
from singa_lite.core.composite import CompositeCall
from singa_lite.core.context import context
from singa_lite.core.operator import Edges, Grads
from singa_lite.core.tape import Call, Handle, next_number
from singa_lite.transforms.jit.recording import Entry

if TYPE_CHECKING:
    from singa_lite.transforms.jit.run import Run


class RecordedCall(CompositeCall):
    """It saves nothing, since its run can compute any value again. The run also knows whether it
    has been released, so that a matched backward pass can release a whole tape at once."""

    __slots__ = ("entry",)
    run: Run
    entry: Entry

    def __init__(self, run: Run, entry: Entry, edges: Edges) -> None:
        self.run = run
        self.entry = entry
        self.edges = edges
        self.number = next_number()
        self.hooks = ()

    if not TYPE_CHECKING:  # These are attributes of other calls, which cost time to set.
        refill = None
        traced = property(lambda self: self.entry.traced)
        op = property(lambda self: self.entry.traced.op)
        outputs = property(lambda self: self.entry.traced.unkept)
        released = property(lambda self: bool(self.run.released & self.entry.bit))
        is_whole = property(lambda self: not self.run.taken_apart & self.entry.bit)

    def release(self) -> None:
        if self.is_whole and self.traced.keeps_any:
            self.run.released |= self.entry.bit

    def saved(self) -> Sequence[Array | None]:
        if not (self.is_whole and self.traced.keeps_any):
            return ()
        return [*self.traced.values_in, *self.traced.residuals]

    def add_hook(self, when: int | str, function: Callable[..., Any]) -> Handle:
        self.run.hooked |= self.entry.bit
        return super().add_hook(when, function)

    def maker_of(self, position: int) -> Call:
        is_open = self.run is context.interpreter.tracer
        can_run_again = self.entry.is_composite and self.entry.state is None
        if self.is_whole and not (is_open and can_run_again):
            return self
        return super().maker_of(position)

    def take_apart(self) -> None:
        self.run.leave_region()
        self.link_to_parts(self.traced.values_in)
        self.run.taken_apart |= self.entry.bit
        self.run.has_unrecorded_calls = True

    def apply_rule(self, arrived: Grads, wanted: Edges) -> Grads:
        if not self.is_whole:
            return arrived
        run: Any = context.interpreter.tracer  # Its own, or the one that resumes that.
        return run.differentiate(self, arrived, wanted)  # type: ignore[no-any-return]
