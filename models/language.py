"""What language models share, and the one made of LSTMs."""

from numpy.typing import ArrayLike

from singa_lite import Tensor, autograd, layer, model, tensor
from singa_lite.core.context import evaluating
from singa_lite.errors import ArgumentError, ShapeError


class LanguageModel(model.Model):
    """A model whose `forward` takes ids (N, L) to the next token's logits (N, L, vocab_size).

    A step takes (ids, next ids) and gives (logits, loss). A next id of -100 is left out.
    """

    max_length: int | None = None

    def train_one_batch(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.forward(ids)
        rows = autograd.flatten(logits, -1)
        loss = autograd.softmax_cross_entropy(rows, targets.flatten(), ignore_index=-100)
        self.optimizer(loss)
        return logits, loss

    def next_logits(self, ids: Tensor) -> Tensor:
        """The logits (N, vocab_size) of the token after ids (N, L)."""
        logits: Tensor = self.forward(ids)
        return logits[:, -1]

    def generate(
        self, ids: ArrayLike, count: int, temperature: float = 1.0, top_k: int | None = None
    ) -> Tensor:
        """ids (N, L) with `count` sampled tokens added. A temperature of 0 takes the likeliest."""
        tokens = Tensor(ids, tensor.int64)
        if tokens.ndim != 2 or not tokens.shape[1]:
            raise ShapeError(f"generate needs ids (batch, 1 or more), but got {tokens.shape}.")
        if temperature < 0 or (top_k is not None and top_k < 1):
            raise ArgumentError("generate needs a temperature from 0 up, and a top_k from 1 up.")
        with evaluating(), autograd.no_grad():
            for _ in range(count):
                logits = self.next_logits(tokens[:, -(self.max_length or 0) :])
                tokens = autograd.cat([tokens, _sample(logits, temperature, top_k)], 1)
        return tokens


def _sample(logits: Tensor, temperature: float, top_k: int | None) -> Tensor:
    if top_k is not None:
        least = logits.topk(min(top_k, logits.shape[1]))[0][:, -1:]
        logits = autograd.where(logits < least, -float("inf"), logits)
    if temperature:  # The largest logit after adding Gumbel noise is a draw from their softmax.
        logits = logits / temperature - (-tensor.rand(logits.shape).log()).log()
    return logits.argmax(1, keepdims=True)


class LSTMLanguageModel(LanguageModel):
    """Ids (N, L) to logits (N, L, vocab_size), through `depth` LSTM layers of `hidden` units."""

    def __init__(
        self,
        vocab_size: int,
        width: int = 128,
        hidden: int = 256,
        depth: int = 2,
        dropout: float = 0.0,
    ) -> None:
        self.embedding = layer.Embedding(vocab_size, width)
        self.lstm = layer.LSTM(width, hidden, depth, batch_first=True, dropout=dropout)
        self.head = layer.Linear(hidden, vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(ids))[0])
