"""Running users' hooks during a backward pass."""

from collections.abc import Callable
from typing import Any

from singa_lite.core.context import context, no_grad
from singa_lite.core.operator import Grads
from singa_lite.core.tape import Node
from singa_lite.core.tensor import Tensor
from singa_lite.errors import GradientError


def private(gradient: Tensor | None) -> Any:
    """A Tensor of its own on the same array. One gradient may serve several inputs, and a write to
    it by the user's code must not reach the others."""
    return None if gradient is None else Tensor.wrap(gradient.array, gradient.edge)


def run_tensor_hooks(node: Node, position: int, gradient: Tensor | None) -> Tensor | None:
    context.interpreter.enter_users_code()
    gradient = private(gradient)
    for hook in node.hooks_at(position):
        if (replacement := hook(gradient)) is not None:
            gradient = _checked(hook, gradient, replacement)
    return gradient


def run_node_hooks(node: Node, when: str, gradients: Grads, *others: Grads) -> Grads:
    """Each hook gets `gradients`, then the `others`, and may replace the former."""
    context.interpreter.enter_users_code()
    current = tuple(map(private, gradients))
    for hook in node.hooks_at(when):
        replacements = hook(current, *[tuple(map(private, group)) for group in others])
        if replacements is None:
            continue
        if not isinstance(replacements, tuple):
            raise TypeError(f"{_name(hook)} must return None or a tuple of gradients.")
        if len(replacements) != len(current):
            raise GradientError(
                f"{_name(hook)} must return {len(current)} gradients, but gave {len(replacements)}."
            )
        current = tuple(
            None if new is None else _checked(hook, old, new)
            for old, new in zip(current, replacements)
        )
    return current


def run_accumulated_hooks(node: Node, leaf: Tensor) -> None:
    context.interpreter.enter_users_code()
    for hook in node.hooks_at("accumulated"):
        with no_grad():
            result = hook(leaf)
        if result is not None and result is not leaf:
            raise GradientError(f"{_name(hook)} must return None; it may change the tensor.")


def _checked(hook: Callable[..., Any], old: Tensor | None, new: object) -> Tensor:
    if not isinstance(new, Tensor):
        raise TypeError(f"{_name(hook)} must give a Tensor or None, but gave {type(new).__name__}.")
    if old is None:
        raise GradientError(f"{_name(hook)} cannot replace a gradient that is absent.")
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise GradientError(
            f"{_name(hook)} must keep the gradient's shape {old.shape} and dtype {old.dtype}, "
            f"but gave {new.shape} and {new.dtype}."
        )
    return new


def _name(hook: Callable[..., Any]) -> str:
    return f"The hook {getattr(hook, '__name__', hook)!r}"
