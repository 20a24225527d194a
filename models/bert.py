"""A BERT-style encoder (Devlin et al., 2018)."""

from typing import Self

from numpy.typing import ArrayLike

from singa_lite import Tensor, autograd, layer, model, tensor

from . import pretrained
from .blocks import position_rows, small_embedding, transformer
from .classifier import Classifier

_RENAMES = {
    r"^bert\.": "",
    r"embeddings\.word_embeddings\.weight": "tokens.W",
    r"embeddings\.position_embeddings\.weight": "positions.W",
    r"embeddings\.token_type_embeddings\.weight": "types.W",
    r"embeddings\.LayerNorm": "norm",
    r"encoder\.layer": "blocks",
    r"attention\.self": "attention",
    r"attention\.output\.dense": "attention.output",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "linear1",
    r"output\.dense": "linear2",
    r"output\.LayerNorm": "feedforward_norm",
    r"norm\.gamma": "norm.scale",
    r"norm\.beta": "norm.bias",
}


class BERT(model.Model):
    """Ids (N, L) to one vector for each token, (N, L, width). The default sizes are MiniLM's.

    `attention_mask` (N, L) is 0 at padding, and `token_type_ids` (N, L) tells sentences apart.
    """

    def __init__(
        self,
        vocab_size: int = 30522,
        width: int = 384,
        depth: int = 6,
        heads: int = 12,
        hidden: int = 1536,
        max_length: int = 512,
        token_types: int = 2,
        dropout: float = 0.1,
        epsilon: float = 1e-12,
    ) -> None:
        self.tokens, self.positions, self.types = (
            small_embedding(count, width) for count in (vocab_size, max_length, token_types)
        )
        self.norm, self.dropout = layer.LayerNorm(width, epsilon), layer.Dropout(dropout)
        self.blocks = transformer(
            depth, width, heads, hidden, dropout, activation="gelu", epsilon=epsilon
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        types = self.types.W[0] if token_type_ids is None else self.types(token_type_ids)
        x = self.tokens(input_ids) + types + position_rows(self.positions, input_ids)
        x = self.dropout(self.norm(x))
        padding = None if attention_mask is None else attention_mask == 0
        for block in self.blocks:
            x = block(x, key_padding_mask=padding)
        return x

    def embed(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> Tensor:
        """One vector for each text, (N, width): the mean over its tokens."""
        x = self.forward(*self._adapted([input_ids, attention_mask, token_type_ids]))
        if attention_mask is None:
            return x.mean(1)
        real = (autograd.as_tensor(attention_mask) != 0).unsqueeze(2)
        return autograd.where(real, x, 0).sum(1) / autograd.maximum(real.sum(1), 1)

    @classmethod
    def from_pretrained(cls, source: pretrained.Source) -> Self:
        """A BERT encoder from the hub or a folder, in eval mode.

        One is "sentence-transformers/all-MiniLM-L6-v2". Any pooler or task head is left out.
        """
        config, arrays = pretrained.read(source)
        pretrained.require(
            config, model_type=["bert"], hidden_act=["gelu"], is_decoder=[None, False]
        )
        pretrained.require(config, position_embedding_type=[None, "absolute"])
        sizes = """
            vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size
            max_position_embeddings type_vocab_size hidden_dropout_prob layer_norm_eps
        """
        net = cls(*[config[key] for key in sizes.split()])
        weights = pretrained.renamed(arrays, _RENAMES)
        weights |= {n: w.T for n, w in weights.items() if n.startswith("blocks") and w.ndim == 2}
        return pretrained.load(net, tensor.zeros((1, 1), tensor.int64), weights)


class BERTClassifier(Classifier):
    """The inputs of `encoder` to logits (N, num_classes), from the mean of its tokens' vectors."""

    def __init__(self, encoder: BERT, num_classes: int = 2) -> None:
        self.encoder, self.head = encoder, layer.Linear(encoder.tokens.output_dim, num_classes)
        self.train()

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        return self.head(self.encoder.embed(*inputs, **named))
