"""What callbacks see of one call of `fit`."""

from collections.abc import Mapping

from singa_lite.backend import NumpyArray
from singa_lite.distributed.world import ALONE
from singa_lite.training.history import History
from singa_lite.training.trainable import Path, Trainable


class Run:
    """The `model`, the `history` of finished epochs, and `stop`."""

    def __init__(
        self, model: Trainable, metrics: Mapping[str, object], checkpoint: Path | None
    ) -> None:
        self.model, self.metrics, self.checkpoint = model, metrics, checkpoint
        self.world = getattr(model._optimizer, "world", ALONE)
        self.history = History()
        self.stopped = False
        self.best_states: dict[str, NumpyArray] = {}
        self.saves: list[Path] = []

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history.get("loss", ()))

    def stop(self) -> None:
        """End the present epoch before its next batch, and start no other."""
        self.stopped = True

    def save_after_epoch(self, path: Path) -> None:
        """Write a checkpoint that `fit` can resume from, once every callback has had its turn."""
        self.saves.append(path)
