"""An attribute that is a view of a parameter, as after `head.W = table.W.T`.

The view itself would keep the values of the moment when it was taken. So the layer stores how it
was taken, and takes it again each time that the attribute is read.
"""

from collections.abc import Callable
from dataclasses import dataclass

from singa_lite.autograd import Cast, Flatten, Parameter, Reshape, Slice, Tensor, Transpose
from singa_lite.core.tape import Call, Leaf

Step = Callable[[Tensor], Tensor]
_REARRANGING = (Cast, Flatten, Reshape, Slice, Transpose)


@dataclass(frozen=True)
class Tie:
    parameter: Parameter
    steps: tuple[Step, ...]

    def view_of(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x


def tie_behind(value: object) -> Tie | None:
    """How `value` comes from a parameter, if it is one transposed, reshaped, sliced or cast."""
    if not isinstance(value, Tensor) or isinstance(value, Parameter):
        return None
    source, steps = _undo_views(value)
    if not isinstance(source, Parameter):
        source, earlier = _undo_calls(source)
        steps = earlier + steps
    return Tie(source, steps) if isinstance(source, Parameter) and steps else None


def _undo_views(x: Tensor) -> tuple[Tensor, tuple[Step, ...]]:
    """It stops at a `detach()`, which is how one keeps the values of a moment."""
    steps: tuple[Step, ...] = ()
    while (origin := x.origin) and not origin.detaches:
        if (base := origin.base()) is None:
            break
        x, steps = base, (origin.read, *steps)
    return x, steps


def _undo_calls(x: Tensor) -> tuple[Tensor, tuple[Step, ...]]:
    """`autograd.transpose` and `astype` make no views, but the tape remembers such calls."""
    steps: tuple[Step, ...] = ()
    node = x.node
    while isinstance(node, Call) and isinstance(node.op, _REARRANGING) and node.edges[0]:
        steps = (node.op, *steps)
        node = node.edges[0][0]
    source = node.tensor() if isinstance(node, Leaf) else None
    return (x, ()) if source is None else (source, steps)
