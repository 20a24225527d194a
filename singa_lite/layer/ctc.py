"""The CTC loss as a layer."""

from numpy.typing import ArrayLike

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.layer.base import Layer
from singa_lite.ops.regression_losses import Reduction

__all__ = ["CTCLoss"]


class CTCLoss(Layer):
    """See `autograd.ctc_loss`."""

    def __init__(
        self, blank: int = 0, reduction: Reduction = "mean", zero_infinity: bool = False
    ) -> None:
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(
        self,
        log_probs: Tensor,
        targets: ArrayLike,
        input_lengths: ArrayLike,
        target_lengths: ArrayLike,
    ) -> Tensor:
        settings = self.blank, self.reduction, self.zero_infinity
        return autograd.ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)
