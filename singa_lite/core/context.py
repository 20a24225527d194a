"""Per-thread switches that change what calling an operator does."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from singa_lite.backend import Shape
    from singa_lite.core.operator import Inputs, Operator, Outputs
    from singa_lite.core.tensor import Tensor

__all__ = ["enable_grad", "is_grad_enabled", "no_grad"]

Apply: TypeAlias = "Callable[[Operator, Inputs], Outputs]"
Observer: TypeAlias = "Callable[[Apply, Operator, Inputs], Outputs]"


class _Mode(threading.local):
    recording = True
    apply: Apply | None = None
    """Stands in for running an operator while something observes."""
    differentiate: Callable[..., Any] | None = None
    """Likewise for a backward rule: given `(run, call, gradients)`, it returns `run()`."""
    profile: Any = None
    """The `Profile` that is being taken, to which compiled code adds its kernels."""
    exported_shape: Callable[[Tensor], Shape] | None = None
    """Set while exporting: gives shapes in which the sizes that may vary are `Size`s."""
    exported_read: Callable[[Tensor], bool] | None = None
    """Set while exporting: told of each tensor whose values go to Python or NumPy. It answers
    whether they depend on the shapes of the inputs."""
    layer: Any = None
    """The innermost layer that is running."""
    evaluating = False
    """Whether a training step runs only for its loss, so that its backward pass does nothing."""
    rehearsing = False
    """Whether the call only creates parameters, so that its batch may be of any size."""
    value_reads = 0
    """Counts trips from a Tensor to NumPy, which no gradient can follow."""


mode = _Mode()


class switched(ContextDecorator):
    """Not a generator, which after a Ctrl-C could put its old settings back at any later time."""

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    def _recreate_cm(self) -> switched:
        return switched(**self.settings)

    def __enter__(self) -> None:
        self.before = {name: getattr(mode, name) for name in self.settings}
        vars(mode).update(self.settings)

    def __exit__(self, *error: object) -> None:
        vars(mode).update(self.before)


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """A context manager and decorator that stops recording gradients in this thread."""
    return switched(recording=False) if function is None else no_grad()(function)


def enable_grad() -> Any:
    """A context manager and decorator that undoes an enclosing `no_grad`."""
    return switched(recording=True)


def is_grad_enabled() -> bool:
    """Whether this thread records gradients."""
    return mode.recording


def is_training() -> bool:
    """The mode of the layer that is running. Outside any it is training, unless exporting."""
    return mode.exported_shape is None and (mode.layer is None or bool(mode.layer.training))


def observing(observer: Observer) -> AbstractContextManager[None]:
    """Send each operator call to `observer(apply, op, inputs)`, which calls `apply(op, inputs)`."""
    inner = mode.apply or (lambda op, inputs: op.run(inputs))
    return switched(apply=partial(observer, inner))
