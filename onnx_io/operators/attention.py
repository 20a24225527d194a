"""Attention and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnx_io.table import Mapping, Node, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.ops import attention_formula as formula
from singa_lite.ops.attention import restricted
from singa_lite.ops.normalization import widened

if TYPE_CHECKING:
    from onnx_io.builder import Builder

writes(ag.RotaryEmbedding, since=23)(Mapping(ag.RotaryEmbedding, "RotaryEmbedding").write)


@reads("RotaryEmbedding", since=23)
def read_rotary_embedding(node: Node, x: Tensor, *angles: Tensor | None) -> Tensor:
    op = ag.RotaryEmbedding(node["interleaved"], node["rotary_embedding_dim"])
    if x.ndim == 3:
        return ag.merge_heads(op(ag.split_heads(x, node["num_heads"]), *angles))
    return op(x, *angles)


@reads("Attention", since=23)
def read_attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Sequence[Tensor]:
    merged = q.ndim == 3
    if merged:
        q = ag.split_heads(q, node["q_num_heads"])
        k, v = (ag.split_heads(x, node["kv_num_heads"]) for x in (k, v))
    offset = None if lengths is None else lengths.reshape(-1, 1, 1, 1) - q.shape[2]
    if past_k is not None and past_v is not None:
        k, v = ag.cat([past_k, k], 2), ag.cat([past_v, v], 2)
        offset = ag.as_tensor(past_k.shape[2])
    mask = _full_mask(node, mask, q.shape[2], k.shape[2], offset, lengths)
    op = ag.Attention(bool(node["is_causal"]) and offset is None, node["scale"], node["softcap"])
    y = op(q, k, v, mask)
    outputs = ag.merge_heads(y) if merged else y, k, v
    if node.output_count < 4:
        return outputs
    return *outputs, _scores(op, q, k, mask, node["qk_matmul_output_mode"]).astype(q.dtype)


def _full_mask(
    node: Node,
    mask: Tensor | None,
    query_count: int,
    key_count: int,
    offset: Tensor | None,
    lengths: Tensor | None,
) -> Tensor | None:
    """The mask over all keys, with the windows. The queries start `offset` keys in."""
    if mask is not None and mask.dtype != dtypes.bool_ and not dtypes.is_float(mask.dtype):
        mask = mask.astype(dtypes.float32)
    if mask is not None and mask.ndim and mask.shape[-1] < key_count:
        widths = (0,) * (2 * mask.ndim - 1) + (key_count - mask.shape[-1],)
        mask = ag.Pad(widths, value=0 if mask.dtype == dtypes.bool_ else -math.inf)(mask)
    keys, queries = ag.Arange(0, key_count)(), ag.Arange(0, query_count)().unsqueeze(1)
    queries = queries if offset is None else queries + offset
    if lengths is not None:
        mask = restricted(mask, keys < lengths.reshape(-1, 1, 1, 1))
    if node["is_causal"] and offset is not None:
        mask = restricted(mask, keys <= queries)
    for side, direction in ("left_window_size", -1), ("right_window_size", 1):
        if node[side] is not None and node[side] >= 0:
            mask = restricted(mask, keys * direction <= queries * direction + node[side])
    return mask


def _scores(op: ag.Attention, q: Tensor, k: Tensor, mask: Tensor | None, stage: int) -> Tensor:
    """The scores as they are raw, then capped, then masked, and then as probabilities."""
    scores = formula.scores_of(widened(q), k, op.scale_for(q), op.softcap if stage else 0.0)
    if stage == 3:
        weights, sees_any = formula.weights_of(scores, mask, op.is_causal)
        return weights if sees_any is None else ag.where(sees_any, weights, 0)
    bias = formula.bias_of(scores, mask, op.is_causal) if stage == 2 else None
    return scores if bias is None else scores + bias


@writes(ag.Attention, since=23)
def write_attention(builder: Builder, op: ag.Attention, *names: str) -> str | None:
    if op.dropout:
        return None
    q, k = builder.inputs[:2]
    if any(names[3:]):  # onnxruntime broadcasts only the batch and the heads.
        mask = builder.inputs[3]
        mask = mask if mask.dtype == dtypes.bool_ else mask.astype(q.dtype)
        whole = mask.broadcast_to(*mask.shape[:-2], q.shape[2], k.shape[2])
        names = (*names[:3], builder.name_of(whole))
    attributes = {"is_causal": op.is_causal, "scale": op.scale, "softcap": op.softcap}
    return builder.node("Attention", *names, **attributes)
