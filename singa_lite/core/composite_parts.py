"""Taking apart a composite that ran as one call, so that hooks meet its parts in every mode."""

from typing import Any

from singa_lite.core.context import switched
from singa_lite.core.eager_cache import Signature
from singa_lite.core.operator import Builtin, Grads
from singa_lite.core.tape import Call, nodes_behind
from singa_lite.core.tensor import Tensor
from singa_lite.ir.trace import untraced


class Relay(Builtin):
    """What is left of the call: it passes each gradient on to the part that made that output."""

    materializes_gradients = False

    def backward(self, dy: Any, y: Any, *xs: Tensor) -> Grads:
        return dy if isinstance(dy, tuple) else (dy,)


def maker_of(call: Call, position: int) -> Call:
    """The call that made this output, or for a composite the part that did."""
    if call.op.has_parts and not call.released:
        _take_apart(call)
    inner = call.edges[position] if isinstance(call.op, Relay) else None
    return inner[0] if inner and isinstance(inner[0], Call) else call


def _take_apart(call: Call) -> None:
    xs = [x if x is None else Tensor.wrap(x, edge) for x, edge in zip(call.inputs, call.edges)]
    with untraced(), switched(recording=True, apply=lambda op, inputs: op.run(inputs)):
        edges = [y.edge for y in call.op.run(xs)]
    parts = nodes_behind(edges, stop=call.edges)
    for i, part in enumerate(parts):  # They take the call's turn in a backward pass.
        part.number = call.number - 1 / (i + 2)
    call.op, call.edges, call.signature = Relay(), edges, Signature()
    call.signature.outline(call.op, call.outputs, call.outputs)
    call.save(call.outputs, call.outputs)
