"""A choice between two bodies as an operator, so that one plan holds both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from singa_lite.backend import Array, Spec, spec_of
from singa_lite.core.bodies import Body
from singa_lite.core.capture import Capture, Closure
from singa_lite.core.context import context, enable_grad
from singa_lite.core.operator import Builtin, Grads
from singa_lite.core.tensor import Tensor
from singa_lite.ir import control
from singa_lite.ops.loops import gradients_of, remembered, zeros_like


@dataclass(frozen=True)
class Branch(Builtin):
    """`then` or `otherwise` on the other inputs, as the first one, a 0-d bool, says.

    Its gradient is another branch, which first computes again what it needs of the chosen body.
    """

    then: Body
    otherwise: Body

    keeps = ("holds", "xs")
    materializes_gradients = False

    def forward(self, holds: Array, *xs: Array) -> tuple[Array, ...]:
        return tuple(
            control.branch(holds, self.then.graph((), xs), self.otherwise.graph((), xs), xs)
        )

    def backward(self, dy: Tensor | Grads, y: object, holds: Tensor, *xs: Tensor) -> Grads:
        dys = [dy] if isinstance(dy, Tensor) else dy
        specs, wanted = (
            tuple(Spec(x.shape, x.dtype) for x in xs),
            tuple(x.requires_grad for x in xs),
        )
        arrived = tuple(g is not None for g in dys)
        closures, gives = _gradients(self, specs, wanted, arrived, context.recording)
        if not gives:
            return [None] * (1 + len(xs))
        found = dict(
            zip(gives, either(holds, *closures, [*xs, *[g for g in dys if g is not None]]))
        )
        return None, *map(found.get, range(len(xs)))

    def __repr__(self) -> str:
        return "Branch"


def either(
    holds: Tensor, then: Closure, otherwise: Closure, xs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """One closure or the other on `xs`. Each body is also handed what the other has closed over."""
    closed = {id(x): x for x in (*then.closed, *otherwise.closed)}
    slots = {key: slot for slot, key in enumerate(closed, len(xs))}

    def widened(closure: Closure) -> Body:
        own = [*range(len(xs)), *[slots[id(x)] for x in closure.closed]]
        return closure.body.with_inputs(len(xs) + len(closed), own)

    tensors = Closure(then.body, [*closed.values()]).tensors()
    return Branch(widened(then), widened(otherwise)).apply(holds, *xs, *tensors)


@remembered
def _gradients(
    op: Branch,
    specs: Sequence[Spec],
    wanted: Sequence[bool],
    arrived: Sequence[bool],
    recording: bool,
) -> tuple[tuple[Closure, Closure], list[int]]:
    """Each body's gradient, from the inputs and then the seeds; and the inputs that get one."""
    with Capture() as capture:
        xs = [*map(capture.placeholder, specs, wanted)]
        with enable_grad():
            results = [body.forward(*xs) for body in (op.then, op.otherwise)]
        seeded = [i for i, has_seed in enumerate(arrived) if has_seed]
        seeds = {i: capture.placeholder(spec_of(results[0][i].held)) for i in seeded}
        found = [gradients_of([(ys[i], seeds[i]) for i in seeded], xs) for ys in results]
        gives = sorted(found[0].keys() | found[1].keys())
        inputs = [capture.operand(x)[0] for x in (*xs, *seeds.values())]

        def closure(own: dict[int, Tensor]) -> Closure:
            outputs = [own[i] if i in own else zeros_like(xs[i]) for i in gives]
            return capture.closure(inputs, [*map(capture.operand, outputs)], with_checks=False)

        return (closure(found[0]), closure(found[1])), gives
