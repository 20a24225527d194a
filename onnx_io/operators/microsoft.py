"""The fused operators that onnxruntime's optimizer writes, spelled out so that they train."""

from collections.abc import Sequence
from typing import Any

from onnx_io.operators.axes import moved_axis, positions
from onnx_io.operators.convolution import read_conv, read_gemm
from onnx_io.table import READERS, Node, at_opset, reads
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.autograd.attention import restricted

DOMAIN = "com.microsoft"


def _plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), x)


def _first(count: int, values: Sequence[Any]) -> list[Any]:
    return [*values, *[None] * count][:count]


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


@reads("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN)
def read_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ag.Gelu("tanh" if node.op_type == "FastGelu" else "none")(_plus(x, bias))


@reads("QuickGelu", domain=DOMAIN)
def read_quick_gelu(node: Node, x: Tensor) -> Tensor:
    return x * ag.sigmoid(x * _or(node["alpha"], 1.702))


@reads("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def read_fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        x = moved_axis(x, 0, -2) if node[f"transBatch{side}"] else x
        return x.swapaxes(-1, -2) if node[f"trans{side}"] and x.ndim > 1 else x

    return arranged(a, "A") @ arranged(b, "B") * _or(node["alpha"], 1.0)


def _activated(node: Node, x: Tensor, alpha: float | None, beta: float | None) -> Tensor:
    """The standard operator that the node's `activation` names."""
    if node["activation"] is None:
        return x
    reader = at_opset(READERS.get(node["activation"], {}), 6)
    if reader is None:
        raise NotImplementedError
    attributes = {"alpha": alpha, "beta": beta, "min": alpha, "max": beta}
    y = reader(
        Node(node["activation"], attributes | {"gamma": node["activation_gamma"]}, 6, (True,)), x
    )
    return y if isinstance(y, Tensor) else y[0]


@reads("FusedGemm", domain=DOMAIN)
def read_fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    y = read_gemm(node, a, b, c)
    return _activated(node, y, node["activation_alpha"], node["activation_beta"])


@reads("FusedConv", domain=DOMAIN)
def read_fused_conv(
    node: Node, x: Tensor, w: Tensor, b: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    alpha, beta = _first(2, node["activation_params"] or ())
    return _activated(node, _plus(read_conv(node, x, w, b), residual), alpha, beta)


@reads("SimplifiedLayerNormalization")
def read_simplified_layer_norm(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    if any(node.wanted[1:]):
        raise NotImplementedError
    op = ag.RMSNorm(int(_or(node["axis"], -1)), _or(node["epsilon"], 1e-5))
    return op(x, scale).astype(scale.dtype)


@reads("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=DOMAIN)
def read_skip_layer_norm(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, *biases: Tensor | None
) -> Sequence[Tensor | None]:
    if any(
        node.wanted[1:3]
    ):  # The mean and the inverse deviation, which only training kernels fill.
        raise NotImplementedError
    simplified = "Simplified" in node.op_type
    beta, bias = _first(2, (None, *biases) if simplified else biases)
    total = _plus(x, skip, bias)
    op = (ag.RMSNorm if simplified else ag.LayerNorm)(-1, _or(node["epsilon"], 1e-12))
    return op(total, scale, beta), None, None, total


@reads("EmbedLayerNormalization", domain=DOMAIN)
def read_embed_layer_norm(
    node: Node,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    places: Tensor | None = None,
) -> Sequence[Tensor]:
    batch, length = tokens.shape
    total = token_table[tokens] + position_table[positions(length) if places is None else places]
    if segments is not None and segment_table is not None:
        total = total + segment_table[segments]
    lengths = ag.as_tensor(0).broadcast_to(batch) if mask is None else (mask == 1).sum(1)
    y = ag.LayerNorm(-1, _or(node["epsilon"], 1e-12))(total, scale, bias)
    return y, lengths.astype(dtypes.int32), total


@reads("Attention", domain=DOMAIN)
def read_attention(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    extra: Tensor | None = None,
    past_length: Tensor | None = None,
) -> Sequence[Tensor]:
    if node["do_rotary"] or node["past_present_share_buffer"]:
        raise NotImplementedError
    projections = _plus(x @ w, bias).split(node["qkv_hidden_sizes"] or 3, axis=2)
    q, k, v = (ag.split_heads(t, node["num_heads"]) for t in projections)
    if past is not None:
        k, v = ag.cat([past[0], k], 2), ag.cat([past[1], v], 2)
    y = _attend(node, q, k, v, mask, extra)
    return (y, ag.stack([k, v])) if any(node.wanted[1:]) else (y,)


@reads("MultiHeadAttention", domain=DOMAIN)
def read_multi_head_attention(node: Node, *inputs: Tensor | None) -> Sequence[Tensor]:
    q, k, v, bias, mask, extra, past_k, past_v, *shared_buffer = _first(10, inputs)
    if q is None or k is None or v is None or k.ndim != 3 or any(node.wanted[3:]):
        raise NotImplementedError  # Packed inputs, a ready cache, or the raw scores.
    if any(x is not None for x in shared_buffer):
        raise NotImplementedError
    biases = [None] * 3 if bias is None else bias.split([t.shape[2] for t in (q, k, v)])
    q, k, v = (ag.split_heads(_plus(t, b), node["num_heads"]) for t, b in zip((q, k, v), biases))
    if past_k is not None:
        k, v = ag.cat([past_k, k], 2), ag.cat([past_v, v], 2)
    return _attend(node, q, k, v, mask, extra), k, v


def _attend(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, extra: Tensor | None
) -> Tensor:
    keys, queries = positions(k.shape[2], 3, 4), positions(q.shape[2], 2, 4)
    bias = extra
    if mask is not None:
        penalty = ag.where(_visible(mask, keys, len(q)), 0.0, _or(node["mask_filter_value"], -1e4))
        bias = _plus(penalty, extra)
    if node["unidirectional"]:
        bias = restricted(bias, keys <= queries + (k.shape[2] - q.shape[2]))
    return ag.merge_heads(ag.Attention(scale=node["scale"] or None)(q, k, v, bias))


def _visible(mask: Tensor, keys: Tensor, batch: int) -> Tensor:
    """A mask holds each sample's end, or all ends and then all starts, or a flag for each key."""
    if mask.ndim in (2, 3):
        return mask.reshape(len(mask), 1, -1, mask.shape[-1]) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise NotImplementedError
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
    return (keys < ends) & (keys >= (starts[0] if starts else 0))
