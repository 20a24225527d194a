"""GPT-2 (Radford et al., 2019)."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from singa_lite import Tensor, autograd, layer, tensor

from . import pretrained
from .blocks import position_rows, small_embedding, transformer
from .language import LanguageModel

_RENAMES = {
    r"^transformer\.": "",
    r"^wte": "tokens",
    r"^wpe": "positions",
    r"^h\.": "blocks.",
    r"ln_f": "norm",
    r"ln_1": "attention_norm",
    r"ln_2": "feedforward_norm",
    r"attn\.c_proj": "attention.output",
    r"mlp\.c_fc": "linear1",
    r"mlp\.c_proj": "linear2",
}


class GPT2(LanguageModel):
    """Ids (N, L) to logits (N, L, vocab_size). The token table is also the output layer."""

    def __init__(
        self,
        vocab_size: int = 50257,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        max_length: int = 1024,
        dropout: float = 0.1,
        epsilon: float = 1e-5,
    ) -> None:
        self.max_length = max_length
        self.tokens, self.positions = (small_embedding(n, width) for n in (vocab_size, max_length))
        self.dropout = layer.Dropout(dropout)
        gelu = autograd.Gelu("tanh")
        self.blocks = transformer(
            depth, width, heads, 4 * width, dropout, gelu, epsilon, norm_first=True
        )
        self.norm = layer.LayerNorm(width, epsilon)

    def features(self, ids: ArrayLike) -> Tensor:
        """One vector for each token, (N, L, width)."""
        ids = autograd.as_tensor(ids)
        x = self.dropout(self.tokens(ids) + position_rows(self.positions, ids))
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.norm(x)

    def forward(self, ids: Tensor) -> Tensor:
        return self.features(ids) @ self.tokens.W.T

    def next_logits(self, ids: Tensor) -> Tensor:
        return self.features(ids)[:, -1] @ self.tokens.W.T

    @classmethod
    def from_pretrained(cls, source: pretrained.Source) -> Self:
        """A GPT-2, such as "distilbert/distilgpt2", from the hub or a folder, in eval mode."""
        config, arrays = pretrained.read(source)
        pretrained.require(
            config,
            model_type=["gpt2"],
            activation_function=["gelu_new", "gelu_pytorch_tanh"],
            tie_word_embeddings=[None, True],
            scale_attn_weights=[None, True],
            scale_attn_by_inverse_layer_idx=[None, False],
        )
        sizes = "vocab_size n_embd n_layer n_head n_positions resid_pdrop layer_norm_epsilon"
        net = cls(*[config[key] for key in sizes.split()])
        weights = pretrained.renamed(arrays, _RENAMES)
        for name in [name for name in weights if "attn.c_attn" in name]:
            for part, array in zip(("query", "key", "value"), np.split(weights[name], 3, -1)):
                weights[name.replace("attn.c_attn", f"attention.{part}")] = array
        return pretrained.load(net, tensor.zeros((1, 1), tensor.int64), weights)
