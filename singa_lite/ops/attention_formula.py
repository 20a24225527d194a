"""Attention spelled out in operators, with all its scores: for export and second derivatives."""

import math

from singa_lite import backend
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.dtypes import bool_
from singa_lite.ops.logic import where
from singa_lite.ops.sizes import Arange
from singa_lite.ops.softmax import Softmax


def restricted(mask: Tensor | None, allowed: Tensor) -> Tensor:
    """An attention mask that also hides whatever is not `allowed`."""
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == bool_ else where(allowed, mask, -math.inf)


def per_head(x: Tensor, heads: int) -> Tensor:
    """Keys or values, each head repeated for those of the queries' `heads` that share it."""
    batch, own, *rest = x.shape
    if own in (1, heads):
        return x
    repeated = x.unsqueeze(2).broadcast_to(batch, own, heads // own, *rest)
    return repeated.reshape(batch, heads, *rest)


def scores_of(q: Tensor, k: Tensor, scale: Tensor | float, softcap: float = 0.0) -> Tensor:
    scores = q @ per_head(k, q.shape[1]).swapaxes(-1, -2) * scale
    return (scores / softcap).tanh() * softcap if softcap else scores


def bias_of(scores: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor | None:
    """What to add to the scores."""
    if mask is not None:
        backend.broadcast_to.rule(mask.held, shape=scores.held.shape)
    if is_causal:
        queries, keys = (Arange(0, n)() for n in scores.shape[2:])
        mask = restricted(mask, keys <= queries.unsqueeze(1))
    if mask is not None and mask.dtype == bool_:
        return where(mask, as_tensor(0, like=scores.dtype), -math.inf)
    return mask if mask is None else mask.astype(scores.dtype)


def weights_of(
    scores: Tensor, mask: Tensor | None, is_causal: bool
) -> tuple[Tensor, Tensor | None]:
    """The softmax, and which queries see a key, if not all do. The others' weights are finite."""
    bias = bias_of(scores, mask, is_causal)
    if bias is None or mask is None:
        return Softmax(-1)(scores if bias is None else scores + bias), None
    sees_any = bias.detach().max(-1 if bias.ndim else None, keepdims=True) != -math.inf
    return Softmax(-1)(scores + where(sees_any, bias, 0)), sees_any


def attended(weights: Tensor, v: Tensor, sees_any: Tensor | None) -> Tensor:
    y = weights @ per_head(v, weights.shape[1])
    return y if sees_any is None else where(sees_any, y, 0)
