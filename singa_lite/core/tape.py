"""The record of operator calls that `backward` walks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from singa_lite.backend import Array
from singa_lite.core.context import context
from singa_lite.core.signature import Signature

if TYPE_CHECKING:
    from singa_lite.core.operator import Operator
    from singa_lite.core.tensor import Tensor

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
    run: Any = None
    """In graph mode, the run that can compute what the node saved."""
    entry: Any = None
    """In graph mode, the recorded call that made the node."""

    def __init__(self, edges: list[Edge | None]) -> None:
        self.edges = edges
        self.number: float = next_number()
        self.hooks: tuple[Hook, ...] = ()

    def add_hook(self, when: int | str, function: Callable[..., Any]) -> Handle:
        hook = Hook(when, function, next_number())
        self.hooks += (hook,)
        return Handle(weakref.ref(self), hook)

    def hooks_at(self, when: int | str) -> list[Callable[..., Any]]:
        return [hook.function for hook in self.hooks if hook.when == when]


class Leaf(Node):
    """The end of the line: a tensor that no operator made."""

    __slots__ = ("maker", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        super().__init__([])
        self.tensor = weakref.ref(tensor)
        self.maker: str | None = None
        """For a Parameter, the class of the layer that was running when it was created."""


class Call(Node):
    """One call of `op`, with what its `backward` needs. It is what `Tensor.creator` gives."""

    __slots__ = ("inputs", "op", "outputs", "refill", "released", "run", "signature")

    def __init__(
        self,
        op: Operator,
        edges: list[Edge | None],
        inputs: Sequence[Array | None],
        outputs: Sequence[Array],
        signature: Signature | None = None,
    ) -> None:
        Node.__init__(self, edges)
        self.run = None
        self.op, self.signature = op, signature or Signature()
        if not self.signature.is_outlined:
            self.signature.outline(op, inputs, outputs)
        self.save(inputs, outputs)

    def save(self, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> None:
        """Hold on to the values that the operator `keeps`, or while exporting to all."""
        signature, self.inputs, self.released = self.signature, [*inputs], False
        self.refill: Callable[[], None] | None = None
        """Brings back the saved values, if `checkpoint` dropped them."""
        keeps_all = context.interpreter.keeps_all_values
        self.outputs = [*outputs] if signature.keeps_outputs or keeps_all else signature.outputs
        if not keeps_all:
            for position, unkept in signature.dropped:
                self.inputs[position] = unkept

    @property
    def keeps_any(self) -> bool:
        return self.signature.keeps_any

    def saved(self) -> Sequence[Array | None]:
        return [*self.inputs, *self.outputs]

    def release(self) -> None:
        """Drop the saved values. A call that saved none can be walked again."""
        if (signature := self.signature).keeps_any:
            self.inputs, self.outputs, self.released = [*signature.inputs], signature.outputs, True

    def maker_of(self, position: int) -> Call:
        """The call that users know as the `creator` of this output."""
        return self

    apply_rule: ClassVar[Callable[..., Any] | None] = None
    """For a subclass that finds its gradients by other means than its operator's `backward`."""

    def register_prehook(self, function: Callable[..., Any]) -> Handle:
        """Call `function(output_gradients)` before `backward`. It may return a new tuple."""
        return self.add_hook("pre", function)

    def register_hook(self, function: Callable[..., Any]) -> Handle:
        """Call `function(input_gradients, output_gradients)` after it. It may replace the first."""
        return self.add_hook("post", function)

    def __repr__(self) -> str:
        return f"<call of {self.op!r}>"


def nodes_behind(roots: Sequence[Edge | None], stop: Collection[Edge | None] = ()) -> list[Node]:
    """The nodes that `roots` lead to without crossing an edge in `stop`, oldest first."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        edge = pending.pop()
        if edge and edge[0] not in seen and edge not in stop:
            seen.add(edge[0])
            pending += edge[0].edges
    return sorted(seen, key=attrgetter("number"))
