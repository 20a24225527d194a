"""Losses. Each gives a 0-d tensor unless its `reduction` is "none"."""

from dataclasses import dataclass
from typing import Any, Literal

from singa_lite import dtypes
from singa_lite.autograd.activations import LogSoftmax
from singa_lite.autograd.indexing import CheckBounds, Gather
from singa_lite.autograd.logic import where
from singa_lite.autograd.operator import Composite
from singa_lite.autograd.sizes import Arange
from singa_lite.autograd.tensor import Tensor, as_tensor
from singa_lite.errors import ArgumentError, DTypeError, ShapeError

__all__ = [
    "MeanSquareError", "NegativeLogLikelihood", "SoftmaxCrossEntropy", "mse_loss",
    "softmax_cross_entropy",
]  # fmt: skip

Reduction = Literal["mean", "sum", "none"]


def reduced(losses: Tensor, reduction: Reduction, weights: Tensor | None = None) -> Tensor:
    """Apply `reduction`. A mean divides by the total of `weights` where there are any."""
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    if reduction not in ("sum", "none"):
        raise ArgumentError(f"needs a reduction of 'mean', 'sum' or 'none', not {reduction!r}.")
    return losses.sum() if reduction == "sum" else losses


def matching_target(x: Tensor, t: Tensor) -> Tensor:
    """The target in x's dtype. (N, 1) against (N,) would broadcast to a loss that trains badly."""
    if x.shape != t.shape:
        raise ShapeError(
            f"needs a target shaped like the prediction {x.shape}, but got {t.shape}. "
            "Reshape one of them."
        )
    return t.astype(x.dtype) if dtypes.is_float(x.dtype) else t


@dataclass(frozen=True)
class MeanSquareError(Composite):
    """(x - t) squared, averaged over all elements."""

    reduction: Reduction = "mean"

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        error = x - matching_target(x, t)
        return reduced(error * error, self.reduction)


@dataclass(frozen=True)
class NegativeLogLikelihood(Composite):
    """-x[label] * weight[label], for log-probabilities x (N, C, ...) and labels (N, ...).

    Labels equal to `ignore_index` count for nothing, in the mean's divisor too.
    """

    reduction: Reduction = "mean"
    ignore_index: int | None = None

    def log_probabilities(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        self._check(x, labels, weight)
        weights = None
        if self.ignore_index is not None:
            counted = labels.astype(dtypes.int64) != self.ignore_index
            labels, weights = where(counted, labels, 0), counted.astype(x.dtype)
        labels = CheckBounds(0, x.shape[1], f"{type(self).__name__} needs labels")(labels)
        classes = Arange(0, x.shape[1])().reshape(x.shape[1], *[1] * (x.ndim - 2))
        losses = -where(labels.unsqueeze(1) == classes, self.log_probabilities(x), 0).sum(1)
        if weights is not None:
            losses = where(weights > 0, losses, 0)
        if weight is not None:
            chosen = Gather()(weight.astype(x.dtype), labels)
            losses, weights = losses * chosen, chosen if weights is None else chosen * weights
        return reduced(losses, self.reduction, weights)

    @staticmethod
    def _check(x: Tensor, labels: Tensor, weight: Tensor | None) -> None:
        if x.ndim < 2:
            raise ShapeError(f"needs scores of shape (batch, classes, ...), but got {x.shape}.")
        if labels.shape != (wanted := (x.shape[0], *x.shape[2:])):
            raise ShapeError(f"needs labels {wanted} for scores {x.shape}, but got {labels.shape}.")
        if not dtypes.is_float(x.dtype):
            raise DTypeError(f"needs float scores, but got {x.dtype}.")
        if not dtypes.is_integer(labels.dtype):
            raise DTypeError(f"needs integer labels, but got {labels.dtype}.")
        if weight is not None and weight.shape != x.shape[1:2]:
            raise ShapeError(f"needs {x.shape[1]} class weights, but got {weight.shape}.")


class SoftmaxCrossEntropy(NegativeLogLikelihood):
    """The negative log-likelihood of softmax(x) along axis 1."""

    def log_probabilities(self, x: Tensor) -> Tensor:
        return LogSoftmax(1)(x)


def softmax_cross_entropy(
    x: Any,
    t: Any,
    weight: Any = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The cross-entropy of logits x (N, C, ...) against a target t.

    t holds integer labels, (N, ...) or (N, 1, ...); or it has x's shape, and its rows are
    rescaled to sum to 1.
    """
    scores, target = as_tensor(x), as_tensor(t)
    if scores.ndim > 1 and target.ndim == scores.ndim:
        if target.shape[1] == 1 and not dtypes.is_float(target.dtype):
            target = target.squeeze(1)
        elif target.shape == scores.shape:
            return _dense_cross_entropy(scores, target, weight, reduction)
    return SoftmaxCrossEntropy(reduction, ignore_index)(scores, target, weight)


def _dense_cross_entropy(x: Tensor, t: Tensor, weight: Any, reduction: Reduction) -> Tensor:
    t = t.astype(x.dtype)
    total = t.sum(1, keepdims=True)
    t = t / where(total == 0, 1, total)
    if weight is not None:
        t = t * as_tensor(weight).astype(x.dtype).reshape(x.shape[1], *[1] * (x.ndim - 2))
    # A class with no probability may have a logit of -inf.
    return reduced(-(t * where(t == 0, 0, LogSoftmax(1)(x))).sum(1), reduction)


def mse_loss(x: Any, t: Any, reduction: Reduction = "mean") -> Tensor:
    return MeanSquareError(reduction)(x, t)
