"""What one of a model's methods leaves for another."""

from typing import Any

from singa_lite.training.checkpoint import SavedOptimizer
from singa_lite.training.steps import Loss, Metrics


class Remembered:
    """The loss and metrics of the last `fit`, and loaded state that waits for an optimizer.

    Inside this object a loss layer is no part of the model, and graph mode does not guard it.
    """

    __slots__ = ("loss", "metrics", "optimizer")

    def __init__(self) -> None:
        self.loss: Loss | None = None
        self.metrics: Metrics = ()
        self.optimizer: SavedOptimizer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, so that a lambda given to `fit` does not stop a model's pickling."""
        return Remembered, ()
