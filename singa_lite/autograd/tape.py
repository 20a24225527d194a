"""The record of operator calls that `backward` walks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

from singa_lite.backend import Array, Spec, Symbol
from singa_lite.errors import GradientError

if TYPE_CHECKING:
    from singa_lite.autograd.operator import Operator
    from singa_lite.autograd.tensor import Tensor

Edge: TypeAlias = tuple["Node", int]
"""Where a tensor's gradient goes: the node that made it, and which of its outputs it is."""

next_number = itertools.count().__next__


class Hook(NamedTuple):
    when: int | str
    """An output's position for a tensor hook, or "pre", "post", "accumulated" or "retain"."""
    function: Callable[..., Any]
    identity: int


@dataclass(frozen=True)
class Handle:
    """Returned by everything that registers a hook."""

    node: weakref.ref[Node]
    hook: Hook

    def remove(self) -> None:
        """Unregister the hook. Doing so twice is harmless."""
        if node := self.node():
            node.hooks = tuple(hook for hook in node.hooks if hook is not self.hook)


class Node:
    """A place that gradients flow to. Every edge leads to a node with a lower `number`."""

    __slots__ = ("__weakref__", "edges", "hooks", "number")

    def __init__(self, edges: list[Edge | None]) -> None:
        self.edges, self.number = edges, next_number()
        self.hooks: tuple[Hook, ...] = ()

    def add_hook(self, when: int | str, function: Callable[..., Any]) -> Handle:
        hook = Hook(when, function, next_number())
        self.hooks += (hook,)
        return Handle(weakref.ref(self), hook)

    def hooks_at(self, when: int | str) -> list[Callable[..., Any]]:
        return [hook.function for hook in self.hooks if hook.when == when]


class Leaf(Node):
    """The end of the line: a tensor that no operator made."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__([])
        self.tensor = weakref.ref(tensor)


class Call(Node):
    """One call of `op`, with what its `backward` needs. It is what `Tensor.creator` gives."""

    __slots__ = ("inputs", "op", "outputs", "refill", "released")

    def __init__(
        self,
        op: Operator,
        edges: list[Edge | None],
        inputs: list[Array | None],
        outputs: list[Array],
    ) -> None:
        super().__init__(edges)
        self.op, self.inputs, self.outputs, self.released = op, inputs, outputs, False
        self.refill: Callable[[], None] | None = None
        """Brings back the saved values, if `checkpoint` dropped them."""

    def release(self) -> None:
        """Drop the saved values. A call that saved none can be walked again."""
        if any(x is not None and type(x) is not Unkept for x in (*self.inputs, *self.outputs)):
            self.inputs = [None if x is None else Unkept(x.shape, x.dtype) for x in self.inputs]
            self.outputs = [Unkept(y.shape, y.dtype) for y in self.outputs]
            self.released = True

    def register_prehook(self, function: Callable[..., Any]) -> Handle:
        """Call `function(output_gradients)` before `backward`. It may return a new tuple."""
        return self.add_hook("pre", function)

    def register_hook(self, function: Callable[..., Any]) -> Handle:
        """Call `function(input_gradients, output_gradients)` after it. It may replace the first."""
        return self.add_hook("post", function)

    def __repr__(self) -> str:
        return f"<call of {self.op!r}>"


class Unkept(Symbol):
    """What `backward` gets for a value that its operator did not ask to keep."""

    __slots__ = ()

    def record(self, primitive: Any, arrays: Any, settings: Any, spec: Spec) -> NoReturn:
        self.__array__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise GradientError("backward used a value that its operator does not list in `keeps`.")
