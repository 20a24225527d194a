"""Tools that watch operators run. They are told what happens, and have no say in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

from singa_lite.core.context import context

if TYPE_CHECKING:
    from singa_lite.core.operator import Grads, Operator
    from singa_lite.core.tape import Call
    from singa_lite.core.tensor import Tensor

Results = TypeVar("Results", bound="Sequence[Tensor | None]")


class Event(NamedTuple):
    """A call of `op` on `inputs` or, with a `call`, its backward rule on those gradients."""

    op: Operator
    inputs: Grads
    call: Call | None = None


class Observer(ContextDecorator):
    """Sees its own thread inside a `with`. Events nest, as when one operator calls others."""

    needs_values = False
    """Whether it looks at the values of every result, which a compiled step does not keep."""

    def started(self, event: Event) -> None: ...

    def finished(self, event: Event, results: Grads | None) -> None:
        """`results` is None if it raised."""

    def value_read(self, tensor: Tensor) -> None:
        """The tensor's values went to NumPy or Python, where no gradient can follow."""

    def kernel_ran(self, name: str, seconds: float) -> None:
        """A step of a compiled function's plan."""

    def __enter__(self) -> Self:
        self._outer = context.observers
        context.observers = (*self._outer, self)
        return self

    def __exit__(self, *error: object) -> None:
        context.observers = self._outer


def observed(event: Event, run: Callable[[], Results]) -> Results:
    observers, results = context.observers, None
    for observer in observers:
        observer.started(event)
    try:
        results = run()
    finally:
        for observer in reversed(observers):
            observer.finished(event, results)
    return results
