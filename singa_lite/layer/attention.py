"""Multi-head attention and transformer blocks, on (batch, length, features)."""

from collections.abc import Callable

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.layer.base import Layer
from singa_lite.layer.linear import Linear
from singa_lite.layer.normalization import LayerNorm
from singa_lite.ops.attention import restricted

__all__ = ["MultiHeadAttention", "TransformerDecoderLayer", "TransformerEncoderLayer"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": autograd.relu,
    "gelu": autograd.gelu,
    "silu": autograd.silu,
}


class MultiHeadAttention(Layer):
    """Queries (N, L, ...) attend to keys and values (N, S, ...), giving (N, L, embed_dim).

    `key` defaults to `query`, and `value` to `key`. `mask` is (L, S), (N, L, S) or
    (N, heads, L, S): bools that are true where a query may look, or floats to add to the scores.
    `key_padding_mask` (N, S) is true at padding. `kv_heads` below `num_heads` shares the keys.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        kv_heads: int | None = None,
    ) -> None:
        self.embed_dim, self.num_heads, self.kv_heads = embed_dim, num_heads, kv_heads or num_heads
        self.dropout, self.bias = dropout, bias
        if num_heads < 1 or embed_dim % num_heads or num_heads % self.kv_heads:
            raise ArgumentError(
                f"embed_dim must be a multiple of num_heads, and that of kv_heads, but got "
                f"{embed_dim}, {num_heads} and {self.kv_heads}."
            )
        shared = embed_dim // num_heads * self.kv_heads
        self.query, self.key, self.value, self.output = (
            Linear(embed_dim, width, bias) for width in (embed_dim, shared, shared, embed_dim)
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        key = query if key is None else key
        q = autograd.split_heads(self.query(query), self.num_heads)
        k = autograd.split_heads(self.key(key), self.kv_heads)
        v = autograd.split_heads(self.value(key if value is None else value), self.kv_heads)
        if mask is not None and mask.ndim == 3:
            mask = mask.unsqueeze(1)
        if key_padding_mask is not None:
            if key_padding_mask.shape != key.shape[:2]:
                raise ShapeError(
                    f"key_padding_mask must be {key.shape[:2]}, but got {key_padding_mask.shape}."
                )
            mask = restricted(mask, ~key_padding_mask.astype(bool).unsqueeze((1, 2)))
        op = autograd.Attention(is_causal, dropout=self.dropout if self.training else 0.0)
        return self.output(autograd.merge_heads(op(q, k, v, mask)))


class TransformerBlock(Layer):
    """What encoder and decoder layers share."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        epsilon: float = 1e-5,
        norm_first: bool = False,
    ) -> None:
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ArgumentError(f"activation must be a function, or one of {list(_ACTIVATIONS)}.")
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]
        self.dropout = self.feedforward_dropout = dropout
        self.d_model, self.nhead, self.norm_first = d_model, nhead, norm_first
        self.attention = MultiHeadAttention(d_model, nhead, dropout)
        self.attention_norm = LayerNorm(d_model, epsilon)
        self.linear1 = Linear(d_model, dim_feedforward)
        self.linear2 = Linear(dim_feedforward, d_model)
        self.feedforward_norm = LayerNorm(d_model, epsilon)

    def _residual(
        self, x: Tensor, norm: LayerNorm, branch: Callable[..., Tensor], **inputs: object
    ) -> Tensor:
        change = branch(norm(x) if self.norm_first else x, **inputs)
        y = x + autograd.dropout(change, self.dropout)
        return y if self.norm_first else norm(y)

    def _feedforward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.linear1(x))
        return self.linear2(autograd.dropout(hidden, self.feedforward_dropout))


class TransformerEncoderLayer(TransformerBlock):
    """Self-attention with its masks, then a feed-forward network, on (N, L, d_model).

    `activation` is "relu", "gelu", "silu" or a function. `norm_first` normalises each branch's
    input, as GPT does, rather than the sum after it, as BERT does.
    """

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = {"mask": mask, "key_padding_mask": key_padding_mask, "is_causal": is_causal}
        x = self._residual(x, self.attention_norm, self.attention, **masks)
        return self._residual(x, self.feedforward_norm, self._feedforward)


class TransformerDecoderLayer(TransformerBlock):
    """An encoder layer that also attends to `memory` (N, S, ...), with the same arguments.

    Its self-attention is causal only with `is_causal`, or a `mask`.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        epsilon: float = 1e-5,
        norm_first: bool = False,
    ) -> None:
        super().__init__(d_model, nhead, dim_feedforward, dropout, activation, epsilon, norm_first)
        self.cross_attention = MultiHeadAttention(d_model, nhead, self.dropout)
        self.cross_attention_norm = LayerNorm(d_model, epsilon)

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = {"mask": mask, "key_padding_mask": key_padding_mask, "is_causal": is_causal}
        x = self._residual(x, self.attention_norm, self.attention, **masks)
        cross = {"key": memory, "mask": memory_mask, "key_padding_mask": memory_key_padding_mask}
        x = self._residual(x, self.cross_attention_norm, self.cross_attention, **cross)
        return self._residual(x, self.feedforward_norm, self._feedforward)
