"""Scaled dot-product attention, and rotary position embeddings."""

import math
from dataclasses import dataclass
from typing import Any

from singa_lite import backend
from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.dtypes import bool_, is_float
from singa_lite.errors import DTypeError, ShapeError
from singa_lite.ops.logic import where
from singa_lite.ops.normalization import widened
from singa_lite.ops.random import Dropout
from singa_lite.ops.shapes import cat, stack
from singa_lite.ops.sizes import Arange
from singa_lite.ops.softmax import Softmax

__all__ = [
    "Attention", "RotaryEmbedding", "merge_heads", "scaled_dot_product_attention", "split_heads",
]  # fmt: skip


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(N, length, heads * size) to (N, heads, length, size)."""
    if x.ndim != 3 or not heads or x.shape[2] % heads:
        raise ShapeError(f"{heads} heads need (batch, length, heads * size), but got {x.shape}.")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    """(N, heads, length, size) to (N, length, heads * size)."""
    batch, heads, length, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * size)


def restricted(mask: Tensor | None, allowed: Tensor) -> Tensor:
    """An attention mask that also hides whatever is not `allowed`."""
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == bool_ else where(allowed, mask, -math.inf)


@dataclass(frozen=True)
class Attention(Composite, cached=True):
    """softmax(q @ k.T * scale + mask) @ v.

    q is (N, heads, L, E), k (N, kv_heads, S, E) and v (N, kv_heads, S, V), giving (N, heads, L, V).
    `mask` broadcasts to (N, heads, L, S): bools that are true where a query may look, or floats
    to add. With `is_causal`, query i sees keys up to i. A query that sees no key gives zeros.
    `scale` defaults to 1 / sqrt(E), and `softcap` squashes the scores into that range.
    """

    is_causal: bool = False
    scale: float | None = None
    softcap: float = 0.0
    dropout: float = 0.0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if not q.ndim == k.ndim == v.ndim == 4 or not k.shape[1] or q.shape[1] % k.shape[1]:
            raise ShapeError(
                "needs (batch, heads, length, size) inputs, the queries' heads being a multiple "
                f"of the keys', but got {q.shape}, {k.shape} and {v.shape}."
            )
        scores, sees_any = self.masked(self.capped(self.scores(q, k)), mask)
        weights = Softmax(-1)(scores)
        y = (Dropout(self.dropout)(weights) if self.dropout else weights) @ _shared(v, q)
        return (y if sees_any is None else where(sees_any, y, 0)).astype(q.dtype)

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        scale = 1 / math.sqrt(q.shape[-1] or 1) if self.scale is None else self.scale
        return widened(q) @ _shared(k, q).swapaxes(-1, -2) * scale

    def capped(self, scores: Tensor) -> Tensor:
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores

    def bias(self, scores: Tensor, mask: Tensor | None) -> Tensor | None:
        """What to add to the scores."""
        if mask is not None:
            backend.broadcast_to.rule(mask.held, shape=scores.held.shape)
            if mask.dtype != bool_ and not is_float(mask.dtype):
                raise DTypeError(f"needs a bool or float mask, not {mask.dtype}. Try `mask != 0`.")
        if self.is_causal:
            queries, keys = (Arange(0, n)() for n in scores.shape[2:])
            mask = restricted(mask, keys <= queries.unsqueeze(1))
        if mask is not None and mask.dtype == bool_:
            return where(mask, as_tensor(0, like=scores.dtype), -math.inf)
        return mask if mask is None else mask.astype(scores.dtype)

    def masked(self, scores: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Scores that softmax cannot turn into NaN, and which queries see a key, if not all do."""
        bias = self.bias(scores, mask)
        if bias is None or mask is None:
            return scores if bias is None else scores + bias, None
        sees_any = bias.detach().max(-1 if bias.ndim else None, keepdims=True) != -math.inf
        return scores + where(sees_any, bias, 0), sees_any


def _shared(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values, each head repeated for the query heads that share it."""
    batch, heads, *rest = x.shape
    if heads in (1, q.shape[1]):
        return x
    repeated = x.unsqueeze(2).broadcast_to(batch, heads, q.shape[1] // heads, *rest)
    return repeated.reshape(batch, q.shape[1], *rest)


def scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`Attention` on (N, heads, length, size), or on (N, length, size) as one head."""
    op = Attention(is_causal, scale, dropout=dropout_p)
    if as_tensor(q).ndim != 3:
        return op(q, k, v, attn_mask)
    inputs = [as_tensor(x) for x in (q, k, v, attn_mask) if x is not None]
    return op(*[x.unsqueeze(1) if x.ndim == 3 else x for x in inputs]).squeeze(1)


@dataclass(frozen=True)
class RotaryEmbedding(Composite, cached=True):
    """Turn pairs of features of x (N, heads, L, size) by angles that depend on the position.

    `cos` and `sin` are (N, L, pairs), or tables (positions, pairs) that `positions` (N, L) picks
    from. A pair is a feature from each half, or neighbours if `interleaved`. Only the first
    `rotary_embedding_dim` features turn, 0 meaning all.
    """

    interleaved: bool = False
    rotary_embedding_dim: int = 0

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
    ) -> Tensor:
        if positions is not None:
            cos, sin = cos[positions], sin[positions]
        turned = self.rotary_embedding_dim or x.shape[-1]
        if x.ndim != 4 or cos.ndim != 3 or not turned == 2 * cos.shape[2] <= x.shape[3]:
            raise ShapeError(
                "needs (batch, heads, length, size), and angles (batch, length, pairs) for the "
                f"{turned} features that turn, but got {x.shape} and {cos.shape}."
            )
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        if self.interleaved:
            a, b = x[..., 0:turned:2], x[..., 1:turned:2]
        else:
            a, b = x[..., : turned // 2], x[..., turned // 2 : turned]
        pairs = stack([a * cos - b * sin, a * sin + b * cos], -1 if self.interleaved else -2)
        y = pairs.reshape(*x.shape[:3], turned)
        return y if turned == x.shape[3] else cat([y, x[..., turned:]], -1)
