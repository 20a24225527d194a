"""The state of one call of `fit`, and its epochs."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from singa_lite import dtypes
from singa_lite.autograd import Parameter
from singa_lite.backend import NumpyArray
from singa_lite.core.context import evaluating
from singa_lite.data import DataLoader
from singa_lite.distributed.world import ALONE, World
from singa_lite.errors import (
    ArgumentError,
    DistributedError,
    NonFiniteError,
    StateError,
)
from singa_lite.opt import Optimizer
from singa_lite.opt.norms import NotFiniteStep
from singa_lite.training import checkpoint
from singa_lite.training.batches import shares_of
from singa_lite.training.callbacks import Callback
from singa_lite.training.history import History
from singa_lite.training.progress import Progress
from singa_lite.training.steps import Logs, Means, Objective

if TYPE_CHECKING:
    from singa_lite.model import Model

Path = str | os.PathLike[str]
EpochFunction = Callable[[int, Logs], object]


class Run:
    """What callbacks see of `fit`: the `model`, the `history` of finished epochs, and `stop`."""

    def __init__(self, model: Model, callbacks: Sequence[Callback | EpochFunction]) -> None:
        self.model, self.history = model, History()
        self.world: World = getattr(model._optimizer, "world", ALONE)
        self.stopped = False
        self.best_states: dict[str, NumpyArray] = {}
        self._saves: list[Path] = []
        self.callbacks = [_as_callback(callback) for callback in callbacks]
        for callback in self.callbacks:
            callback.set_run(self)

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history.get("loss", ()))

    def stop(self) -> None:
        """End the present epoch before its next batch, and start no other."""
        self.stopped = True

    def save_after_epoch(self, path: Path) -> None:
        """Write a checkpoint that `fit` can resume from, once every callback has had its turn."""
        self._saves.append(path)

    def resume(self, path: Path) -> None:
        found = self.world.gather(os.path.exists(path))
        if any(found) and not all(found):
            raise DistributedError(f"Only some ranks can see {path}. Put it on a shared disk.")
        if found[0]:
            saved = checkpoint.load_states(self.model, path)
            self.history.update(saved.pop("history", {}))
            best = {name: x for name, x in saved.items() if name.startswith("best/")}
            self.best_states = {name.removeprefix("best/"): x for name, x in best.items()}

    def notify(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*arguments)

    def train_epoch(
        self,
        step: Callable[[Any], Logs],
        batches: Iterable[Any],
        limit: int | None,
        progress: Progress,
    ) -> Means:
        means, calls = Means(), self._optimizer_calls()
        if isinstance(batches, DataLoader):
            batches.epoch = max(batches.epoch, self.epoch)  # A resumed run has a new loader.
        shares = itertools.islice(shares_of(batches, self.world), limit)
        for number, (batch, weight) in enumerate(self._in_step(shares)):
            self.world.weight = weight
            try:
                logs = step(batch)
            except NotFiniteStep as error:
                raise NonFiniteError(
                    f"{error} in batch {number + 1} of epoch "
                    f"{self.epoch + 1}. The model keeps the weights from before that batch. Look "
                    "for NaN in the data, lower the learning rate, or find the operator with "
                    "autograd.detect_anomaly()."
                ) from None
            finally:
                self.world.weight = 1.0
            means.add(logs, weight)
            progress.advance(means)
            self.notify("on_batch_end", number, logs)
        if means.count and calls is not None and calls == self._optimizer_calls():
            raise StateError(
                "A whole epoch went by without a step of the model's optimizer. Call "
                "self.optimizer(loss) in train_one_batch, or give fit a `loss`."
            )
        self._average_statistics()
        return means

    def _optimizer_calls(self) -> object:
        """Something that each use of the model's optimizer changes, or None if that is unknown."""
        optimizer = self.model._optimizer
        if not isinstance(optimizer, Optimizer) or optimizer.applied_by_hand:
            return None
        return optimizer, optimizer.count_calls()

    def _in_step(self, shares: Iterator[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
        """The shares until a stop. Ranks agree on each, since one that left would hang the rest."""
        while True:
            share = None if self.stopped else next(shares, None)
            stops, ends = zip(*self.world.gather((self.stopped, share is None)))
            self.stopped = any(stops)
            if self.stopped or all(ends):
                return
            if share is None or any(ends):
                raise DistributedError("The ranks have different numbers of batches.")
            yield share

    def _average_statistics(self) -> None:
        """Each rank's BatchNorm has seen only its own examples."""
        if self.world.size > 1:
            self.model.optimizer.average_held_back()  # type: ignore[union-attr]
            states = self.model.get_states().values()
            own = [t for t in states if not isinstance(t, Parameter) and dtypes.is_float(t.dtype)]
            for tensor, arrays in zip(own, zip(*self.world.gather([t.numpy() for t in own]))):
                tensor.data = np.mean(arrays, 0, np.float64)

    def finish_epoch(self, logs: Logs) -> None:
        self.notify("on_epoch_end", self.epoch, logs)
        self.stopped = any(self.world.gather(self.stopped))
        for name, value in logs.items():
            self.history.setdefault(name, []).append(float(value))
        saves, self._saves = self._saves, []
        for path in saves if self.world.rank == 0 else ():
            best = {f"best/{name}": array for name, array in self.best_states.items()}
            aux = {"history": self.history, **best}
            checkpoint.save_states(self.model, path, aux)
        self.world.gather(None)  # No rank goes on to read a checkpoint that is yet to be written.


def measure(objective: Objective, batches: Iterable[Any], world: World) -> Logs:
    """The loss and the metrics in eval mode."""
    means, step = Means(), objective.step(training=False)
    with evaluating():
        for batch, weight in shares_of(batches, world):
            means.add(step(batch), weight)
    return means.over(world)


def _as_callback(given: Callback | EpochFunction) -> Callback:
    if isinstance(given, Callback):
        return given
    if not callable(given) or isinstance(given, type):
        raise ArgumentError(
            f"A callback is a Callback object or a function of (epoch, logs), not {given!r}."
        )
    callback = Callback()
    callback.on_epoch_end = given  # type: ignore[method-assign, assignment]
    return callback
