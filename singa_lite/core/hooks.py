"""Running users' hooks during a backward pass."""

from collections.abc import Callable
from typing import Any

from singa_lite.backend import Array, spec_of
from singa_lite.core.context import no_grad, switched
from singa_lite.core.operator import Grads, arrays_of, call_on_host, wrapped
from singa_lite.core.tape import Node
from singa_lite.core.tensor import Tensor
from singa_lite.errors import GradientError
from singa_lite.ir.trace import active, obstruct


def run_users_code(function: Callable[..., Grads], tensors: Grads) -> Grads:
    """`function(*tensors)`, which a compiled step must call again on every replay."""
    if active.trace is None:
        return function(*tensors)
    if any(x is not None and x.requires_grad for x in tensors):
        obstruct("differentiates through a hook or a NumPy operator's backward")
        return function(*tensors)

    def on_arrays(*arrays: Array | None) -> list[Array | None]:
        with switched(recording=False):
            results = function(*wrapped(arrays))
        return arrays_of(results)

    return wrapped(call_on_host(on_arrays, arrays_of(tensors)))


def private(gradient: Tensor | None) -> Any:
    """One gradient may serve several inputs, so users' code, which may write, gets its own."""
    return None if gradient is None else Tensor.wrap(gradient.array, gradient.edge)


def run_tensor_hooks(node: Node, position: int, gradient: Tensor | None) -> Tensor | None:
    hooks = node.hooks_at(position)

    def chain(gradient: Tensor | None) -> Grads:
        gradient = private(gradient)
        for hook in hooks:
            if (replacement := hook(gradient)) is not None:
                gradient = _checked(hook, gradient, replacement)
        return [gradient]

    return run_users_code(chain, [gradient])[0] if hooks else gradient


def run_node_hooks(node: Node, when: str, gradients: Grads, *context: Grads) -> Grads:
    """Each hook gets `gradients`, then the `context`, and may replace the former."""
    hooks, count, has_context = node.hooks_at(when), len(gradients), bool(context)

    def chain(*tensors: Tensor | None) -> Grads:
        current = tuple(map(private, tensors[:count]))
        for hook in hooks:
            replacements = hook(current, *[tuple(map(private, tensors[count:]))] * has_context)
            if replacements is None:
                continue
            if not isinstance(replacements, tuple):
                raise TypeError(f"{_name(hook)} must return None or a tuple of gradients.")
            if len(replacements) != count:
                raise GradientError(
                    f"{_name(hook)} must return {count} gradients, but gave {len(replacements)}."
                )
            current = tuple(
                None if new is None else _checked(hook, old, new)
                for old, new in zip(current, replacements)
            )
        return current

    everything = [*gradients, *[g for group in context for g in group]]
    return run_users_code(chain, everything) if hooks else gradients


def run_accumulated_hooks(node: Node, leaf: Tensor) -> None:
    hooks = node.hooks_at("accumulated")

    def chain(gradient: Tensor | None) -> Grads:
        before, leaf.grad = leaf.grad, gradient
        for hook in hooks:
            with no_grad():
                result = hook(leaf)
            if result is not None and result is not leaf:
                raise GradientError(f"{_name(hook)} must return None; it may change the tensor.")
        after, leaf.grad = leaf.grad, before
        return [after]

    if hooks:
        (leaf.grad,) = run_users_code(chain, [leaf.grad])


def _checked(hook: Callable[..., Any], old: Tensor | None, new: object) -> Tensor:
    if not isinstance(new, Tensor):
        raise TypeError(f"{_name(hook)} must give a Tensor or None, but gave {type(new).__name__}.")
    if old is None:
        raise GradientError(f"{_name(hook)} cannot replace a gradient that is absent.")
    if spec_of(new.held) != spec_of(old.held):
        raise GradientError(
            f"{_name(hook)} must keep the gradient's shape {old.shape} and dtype {old.dtype}, "
            f"but gave {new.shape} and {new.dtype}."
        )
    return new


def _name(hook: Callable[..., Any]) -> str:
    return f"The hook {getattr(hook, '__name__', hook)!r}"
