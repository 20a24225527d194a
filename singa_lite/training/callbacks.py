"""Code that `fit` calls as it goes."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Literal

from singa_lite.errors import ArgumentError

if TYPE_CHECKING:
    from singa_lite.training.run import Run

__all__ = ["Callback", "EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau"]

Logs = dict[str, float]
Mode = Literal["auto", "min", "max"]

_SCORES = re.compile("acc|auc|auroc|f1|precision|recall|iou(?!s)|dice(?!s)|r2", re.IGNORECASE)
_LOSSES = re.compile("loss|error", re.IGNORECASE)


class Callback:
    """Override any of these methods. Epochs and batches count from 0.

    `fit` sets `self.model`, and `self.run`, which has the `history` so far and `stop()`.
    """

    run: Run

    def set_run(self, run: Run) -> None:
        self.run, self.model = run, run.model

    def on_train_begin(self) -> None:
        """After any resumption, with the model in training mode."""

    def on_epoch_begin(self, epoch: int) -> None:
        """Before the epoch's first batch."""

    def on_batch_end(self, batch: int, logs: Logs) -> None:
        """`logs` holds this batch's loss and metrics."""

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        """`logs` holds the epoch's means. A number that you add to it joins the history."""

    def on_train_end(self) -> None:
        """After the last epoch or a stop, but not after an error."""


class Monitor(Callback):
    """Watches one figure of the history: by default "val_loss", or "loss" if there is none.

    With the `mode` "auto", higher is better for an accuracy, AUC, F1, precision, recall, IoU, Dice
    or R2, going by the name, and lower otherwise.
    It keeps no count of its own, so it carries on rightly in a resumed run.
    """

    def __init__(self, monitor: str | None = None, min_delta: float = 0.0, mode: Mode = "auto"):
        if mode not in ("auto", "min", "max"):
            raise ArgumentError(f"mode must be 'auto', 'min' or 'max', but got {mode!r}.")
        self.monitor, self.min_delta, self.mode = monitor, min_delta, mode

    def epochs_since_best(self, logs: Logs | None = None) -> int:
        """0 if the last epoch is the best so far. `logs` is an epoch not yet in the history."""
        known = logs or self.run.history
        name = self.monitor or ("val_loss" if "val_loss" in known else "loss")
        if known and name not in known:
            raise ArgumentError(
                f"{type(self).__name__} monitors {name!r}, but fit measures only {list(known)}."
            )
        rises = _SCORES.search(name) and not _LOSSES.search(name)
        sign = -1 if self.mode == "max" or (self.mode == "auto" and rises) else 1
        best, since = float("inf"), 0
        for value in [*self.run.history.get(name, ()), *([logs[name]] if logs else ())]:
            improved = sign * value < best - self.min_delta
            best, since = (sign * value, 0) if improved else (best, since + 1)
        return since


class EarlyStopping(Monitor):
    """Stop after `patience` epochs with no improvement, and by default go back to the best."""

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Mode = "auto",
        restore_best_weights: bool = True,
    ) -> None:
        super().__init__(monitor, min_delta, mode)
        self.patience, self.restore_best_weights = max(patience, 1), restore_best_weights

    def on_train_begin(self) -> None:
        if self.epochs_since_best() >= self.patience:
            self.run.stop()  # It resumed from the checkpoint of a run that had stopped.

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        since = self.epochs_since_best(logs)
        if since == 0 and self.restore_best_weights:
            self.run.best_states = {name: t.numpy() for name, t in self.model.get_states().items()}
        if since >= self.patience:
            self.run.stop()

    def on_train_end(self) -> None:
        if self.restore_best_weights and self.run.best_states:
            self.model.set_states(self.run.best_states)


class ReduceLROnPlateau(Monitor):
    """Multiply the learning rates by `factor` after each `patience` epochs with no improvement."""

    def __init__(
        self,
        monitor: str | None = None,
        factor: float = 0.1,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Mode = "auto",
    ) -> None:
        super().__init__(monitor, min_delta, mode)
        if not 0 < factor < 1:
            raise ArgumentError(f"factor must be between 0 and 1, but got {factor}.")
        self.factor, self.patience = factor, max(patience, 1)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        since = self.epochs_since_best(logs)
        if since and since % self.patience == 0:
            self.model.optimizer.scale_lr(self.factor)


class ModelCheckpoint(Monitor):
    """Call `save_states` after each epoch, or each best one.

    "{epoch}" in `path`, or a form such as "{epoch:03d}", becomes the epoch's number, from 1.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        monitor: str | None = None,
        save_best_only: bool = False,
        mode: Mode = "auto",
    ) -> None:
        super().__init__(monitor, mode=mode)
        self.path, self.save_best_only = os.fspath(path), save_best_only

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self.save_best_only or self.epochs_since_best(logs) == 0:
            path = re.sub(r"{epoch(:\w*)?}", lambda m: m[0].format(epoch=epoch + 1), self.path)
            self.run.save_after_epoch(path)
