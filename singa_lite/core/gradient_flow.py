"""Operators that pass values through unchanged and act on the gradient alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from singa_lite.backend import Array
from singa_lite.core.context import no_grad
from singa_lite.core.operator import Builtin, Grads, Operator
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import GradientError

__all__ = [
    "DelayedError", "Identity", "UndefinedGrad", "delayed_error", "identity", "once_differentiable",
    "undefined_grad",
]  # fmt: skip


class Identity(Builtin):
    """x itself, as a new tensor."""

    def forward(self, x: Array) -> Array:
        return x

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy,)


class UndefinedGrad(Builtin):
    """Sends back "no gradient", which unlike zeros leaves `.grad` as None."""

    def forward(self, x: Array) -> Array:
        return x

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (None,)


@dataclass(frozen=True)
class DelayedError(Builtin):
    """Returns x, and raises `message` if backward needs the path to x or to any of `sources`."""

    message: str

    def forward(self, x: Array, *sources: Array | None) -> Array:
        return x

    def backward(self, dy: Tensor, y: Tensor, *xs: Tensor) -> Grads:
        raise GradientError(self.message)


identity, undefined_grad = Identity(), UndefinedGrad()


def delayed_error(x: Tensor, message: str) -> Tensor:
    """x, with `message` raised if a gradient is ever sent back through it."""
    return DelayedError(message)(x)


def forbid_second_derivative(op: Operator, gradients: Grads, sources: Grads) -> Grads:
    """Tie `gradients` to all they depend on, so that no request can miss the error."""
    error = DelayedError(
        f"{op!r} is differentiable only once: its backward is not recorded on the tape."
    )
    return [None if gradient is None else error(gradient, *sources) for gradient in gradients]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Grads]:
    """Decorate a `backward` that runs unrecorded. A second derivative through it then raises."""

    @wraps(backward)
    def guarded(op: Operator, dy: Any, y: Any, *xs: Tensor | None) -> Grads:
        with no_grad():
            result = backward(op, dy, y, *xs)
        results = result if isinstance(result, tuple | list) else [result]
        gradients = [None if gradient is None else as_tensor(gradient) for gradient in results]
        dys = dy if isinstance(dy, tuple) else (dy,)
        return forbid_second_derivative(op, gradients, [*dys, *xs])

    return guarded
