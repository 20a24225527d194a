"""Losses as layers, called with `(prediction, target)`."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.layer.base import Layer

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits",
    "CrossEntropy", "CrossEntropyLoss", "HuberLoss", "KLDivLoss", "L1Loss", "MSELoss",
    "MeanSquareError", "NLLLoss", "RankingLoss", "SmoothL1Loss", "SoftMaxCrossEntropy",
]  # fmt: skip


class Loss(Layer):
    """Takes the options of its function in `autograd`."""

    function: ClassVar[Callable[..., Tensor]]

    def __init__(self, *settings: Any, **options: Any) -> None:
        self.settings, self.options = settings, options

    def adapt(self, value: Any) -> Any:
        return Tensor(value) if isinstance(value, np.ndarray) else value

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return type(self).function(x, t, *self.settings, **self.options)


class SoftMaxCrossEntropy(Loss):
    """Cross-entropy on logits. See `autograd.softmax_cross_entropy`."""

    function = autograd.softmax_cross_entropy


class CrossEntropy(Loss):
    """Cross-entropy on probabilities. See `autograd.cross_entropy`."""

    function = autograd.cross_entropy


class NLLLoss(Loss):
    """Cross-entropy on log-probabilities. See `autograd.nll_loss`."""

    function = autograd.nll_loss


class BinaryCrossEntropy(Loss):
    """Binary cross-entropy on probabilities. See `autograd.binary_cross_entropy`."""

    function = autograd.binary_cross_entropy


class BinaryCrossEntropyWithLogits(Loss):
    """Binary cross-entropy on logits. See `autograd.binary_cross_entropy_with_logits`."""

    function = autograd.binary_cross_entropy_with_logits


class MeanSquareError(Loss):
    """The squared error. See `autograd.mse_loss`."""

    function = autograd.mse_loss


class L1Loss(Loss):
    """The absolute error. See `autograd.l1_loss`."""

    function = autograd.l1_loss


class HuberLoss(Loss):
    """Squared near zero and absolute beyond. See `autograd.huber_loss`."""

    function = autograd.huber_loss


class SmoothL1Loss(Loss):
    """The Huber loss with a slope of 1. See `autograd.smooth_l1_loss`."""

    function = autograd.smooth_l1_loss


class KLDivLoss(Loss):
    """The Kullback-Leibler divergence. See `autograd.kl_div`."""

    function = autograd.kl_div


class RankingLoss(Loss):
    """A margin between positive and negative scores. See `autograd.ranking_loss`."""

    function = autograd.ranking_loss


# PyTorch's spellings.
CrossEntropyLoss, MSELoss = SoftMaxCrossEntropy, MeanSquareError
BCELoss, BCEWithLogitsLoss = BinaryCrossEntropy, BinaryCrossEntropyWithLogits
