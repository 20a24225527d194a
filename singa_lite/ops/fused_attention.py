"""Attention as one primitive forward and one backward, neither of which stores the scores."""

from dataclasses import dataclass

from singa_lite.backend import Array, attention, broadcast_shapes
from singa_lite.backend.attention import Operands, Weighting
from singa_lite.backend.hashing import uniform
from singa_lite.core.backward import Pass
from singa_lite.core.context import context
from singa_lite.core.operator import Builtin, Grads
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.dtypes import bool_, float32, promote
from singa_lite.errors import ArgumentError
from singa_lite.ops import attention_formula as formula
from singa_lite.ops.logic import where
from singa_lite.ops.random import Draw


def fused_attention(x: Operands[Tensor], weighting: Weighting, seed: int | None = None) -> Tensor:
    """y in float32 or wider. Batches of 1 broadcast.

    With dropout, it takes the draw that `Dropout(ratio, seed)` would.
    """
    if not 0 <= weighting.dropout <= 1:
        raise ArgumentError(f"needs a dropout ratio from 0 to 1, but got {weighting.dropout}.")
    if x.scale.requires_grad:  # The primitive gives it none.
        x = x._replace(q=x.q * x.scale, scale=as_tensor(1.0))
    dtype, heads = promote(x.q.dtype, x.k.dtype, x.v.dtype, float32), x.k.shape[1]
    (batch,) = broadcast_shapes(x.q.shape[:1], x.k.shape[:1], x.v.shape[:1])
    if x.v.shape[1] != heads:
        heads = x.q.shape[1]
        x = x._replace(k=formula.per_head(x.k, heads), v=formula.per_head(x.v, heads))

    def fitted(z: Tensor, heads: int) -> Tensor:
        shape = (batch, heads, *z.shape[2:])
        return (z if z.shape == shape else z.broadcast_to(shape)).astype(dtype)

    return FusedAttention(weighting)(
        fitted(x.q, x.q.shape[1]),
        fitted(x.k, heads),
        fitted(x.v, heads),
        x.scale.astype(dtype),
        x.mask if x.mask is None or x.mask.dtype == bool_ else x.mask.astype(dtype),
        x.scored,
        Draw(seed)() if weighting.dropout else None,
    )


@dataclass(frozen=True)
class _Uniform(Builtin):
    """The numbers of a draw, in the shape of `like`."""

    def forward(self, draw: Array, like: Array) -> Array:
        return uniform(draw, like.shape)


@dataclass(frozen=True)
class FusedAttention(Builtin):
    """Its inputs are those of `Operands`."""

    weighting: Weighting
    keeps = ("outputs", "operands")
    saved_outputs = 1

    def forward(self, *operands: Array) -> tuple[Array, ...]:
        x = Operands(*operands)
        given = x.given()
        flat = attention.attention(*given.values(), names=(*given,), weighting=self.weighting)
        return (*attention.unpacked(flat, attention.result_shapes(x)),)

    def backward(self, dy: Tensor, outputs: tuple[Tensor, Tensor], *operands: Tensor) -> Grads:
        x, (y, statistics) = Operands(*operands), outputs
        if context.recording:
            return self._differentiable_gradients(dy, x)
        of_mask = x.mask is not None and x.mask.requires_grad
        expected = (dy * y).sum(-1, keepdims=True)
        dq, dk, dv, *d_mask = _Gradient(self.weighting, of_mask).apply(dy, statistics, expected, *x)
        return dq, dk, dv, None, d_mask[0] if of_mask else None, None, None

    def _differentiable_gradients(self, dy: Tensor, x: Operands[Tensor]) -> Grads:
        # q, k and v may be one tensor, whose three gradients must stay apart.
        copies = Operands(**{name: z * 1 if z.edge else z for name, z in x.given().items()})
        edges = [None if z is None else z.edge for z in copies]
        y, ends = self._spelled_out(copies), set(filter(None, edges))
        assert y.edge
        found = dict(Pass([(y.edge, dy)], create_graph=True, targets=ends, boundary=ends))
        return [edge and found.get(edge) for edge in edges]

    def _spelled_out(self, x: Operands[Tensor]) -> Tensor:
        weighting = self.weighting
        scores = formula.scores_of(x.q, x.k, x.scale, weighting.softcap)
        if x.scored is not None:
            scores = where(x.scored, scores, 0)
        weights, sees_any = formula.weights_of(scores, x.mask, weighting.is_causal)
        if x.draw is not None:
            kept = _Uniform()(x.draw, weights.detach()) >= weighting.dropout
            weights = where(kept, weights * weighting.kept_scale, 0)
        return formula.attended(weights, x.v, sees_any)


@dataclass(frozen=True)
class _Gradient(Builtin):
    weighting: Weighting
    of_mask: bool

    def forward(
        self, dy: Array, statistics: Array, expected: Array, *operands: Array
    ) -> tuple[Array, ...]:
        x = Operands(*operands)
        given = x.given()
        flat = attention.attention_gradient(
            dy,
            statistics,
            expected,
            *given.values(),
            names=(*given,),
            weighting=self.weighting,
            of_mask=self.of_mask,
        )
        return (*attention.unpacked(flat, attention.gradient_shapes(x, self.of_mask)),)
