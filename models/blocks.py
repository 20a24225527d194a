"""Pieces that several architectures share."""

from collections.abc import Callable

from singa_lite import Tensor, autograd, initializer, layer
from singa_lite.errors import ShapeError


def conv(channels: int, size: int, stride: int = 1, group: int = 1) -> layer.Conv2d:
    """A convolution for BatchNorm to follow. With stride 1 it keeps the image's size."""
    return layer.Conv2d(channels, size, stride=stride, padding=size // 2, group=group, bias=False)


def conv_bn_relu(channels: int, size: int, stride: int = 1) -> list[layer.Layer]:
    return [conv(channels, size, stride), layer.BatchNorm2d(), layer.ReLU()]


def pooled(x: Tensor) -> Tensor:
    """(N, C, H, W) to (N, C)."""
    return autograd.flatten(autograd.globalaveragepool(x))


def small_embedding(count: int, width: int) -> layer.Embedding:
    """Transformers start their tables near zero."""
    embedding = layer.Embedding(count, width)
    initializer.normal(embedding.W, 0.02)
    return embedding


def position_rows(table: layer.Embedding, ids: Tensor) -> Tensor:
    """The first L rows of `table`, for ids (N, L)."""
    if ids.ndim != 2 or ids.held.shape[1] > table.input_dim:
        raise ShapeError(
            f"The model needs ids (batch, length) of at most {table.input_dim} tokens, but got "
            f"{ids.shape}."
        )
    return table.W[: ids.shape[1]]


def transformer(
    depth: int,
    width: int,
    heads: int,
    hidden: int,
    dropout: float,
    activation: str | Callable[[Tensor], Tensor],
    epsilon: float,
    norm_first: bool = False,
) -> list[layer.TransformerEncoderLayer]:
    """Blocks as BERT and GPT-2 have them, with no dropout inside the feed-forward network."""
    blocks = [
        layer.TransformerEncoderLayer(
            width, heads, hidden, dropout, activation, epsilon, norm_first
        )
        for _ in range(depth)
    ]
    for block in blocks:
        block.feedforward_dropout = 0.0
    return blocks
