"""`fit`, `evaluate` and `predict`, which are methods of Model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path as FilePath
from typing import TYPE_CHECKING, Any

import numpy as np

from singa_lite.autograd import no_grad
from singa_lite.core.context import evaluating
from singa_lite.data import leaves, map_leaves
from singa_lite.distributed.world import ALONE
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.training import steps
from singa_lite.training.batches import (
    batches_of,
    columns_of,
    count_batches,
    shares_of,
    split_off,
    without_target,
)
from singa_lite.training.callbacks import Callback
from singa_lite.training.history import History
from singa_lite.training.modes import in_mode
from singa_lite.training.progress import Progress
from singa_lite.training.run import EpochFunction, Path, Run, measure
from singa_lite.training.steps import Logs, Loss, Metrics, Objective

if TYPE_CHECKING:
    from singa_lite.model import AnyOptimizer, Model

_MANY_BATCHES = 8


def fit(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    loss: Loss | None = None,
    optimizer: AnyOptimizer | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    steps_per_epoch: int | None = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
    metrics: Metrics | None = None,
    callbacks: Sequence[Callback | EpochFunction] = (),
    checkpoint: Path | None = None,
    resume: bool = False,
    use_graph: bool = True,
    verbose: bool | None = None,
) -> History:
    """Train for `epochs` passes over the data, and return each epoch's loss and metrics.

    - `x` and `y` have an example in each row. Several inputs go in a tuple, or a dict by name.
      With no `y`, `x` may be a data set or any iterable of batches `(inputs..., target)`.
    - `loss(prediction, target)` gives the batch's mean. Without one, here or in an earlier call,
      the model's `train_one_batch` takes each batch and must return the loss last.
    - `validation_data` is `(x, y)` or batches. `validation_split` takes the last rows instead.
    - `metrics` are names from `singa_lite.metrics`, or functions of arrays (prediction, target).
    - `checkpoint` is written after each epoch. With `resume`, the run carries on from it.
    - `verbose=None` shows progress on a terminal only. True also prints a line per epoch off one.

    A loss or gradient that is not finite raises NonFiniteError, and that batch changes nothing.
    """
    objective = _objective(model, loss, metrics, use_graph)
    columns, validation = columns_of(model, x, y), None
    if validation_split and validation_data is not None:
        raise ArgumentError("Give validation_data or validation_split, not both.")
    if validation_split:
        columns, held_out = split_off(columns, validation_split)
        validation = batches_of(None, held_out, batch_size)
    elif validation_data is not None:
        validation = _validation_batches(model, validation_data, batch_size)
    batches = batches_of(x, columns, batch_size, shuffle)
    if epochs > 1 and (
        isinstance(validation, Iterator) or (isinstance(batches, Iterator) and not steps_per_epoch)
    ):
        raise ArgumentError(
            "A generator is spent after one epoch. Give a list, a DataLoader or another object "
            "that can be iterated again, or for an endless generator give steps_per_epoch."
        )
    _check_checkpoint(checkpoint, resume)

    if optimizer is not None:
        model.optimizer = optimizer
    model._remembered.loss, model._remembered.metrics = objective.loss, objective.metrics
    run = Run(model, callbacks)
    if checkpoint is not None and resume:
        run.resume(checkpoint)
    verbose = verbose if run.world.rank == 0 else False
    with in_mode(model, training=True):
        run.notify("on_train_begin")
        while run.epoch < epochs and not run.stopped:
            run.notify("on_epoch_begin", run.epoch)
            title = f"Epoch {run.epoch + 1}/{epochs}"
            with Progress(title, steps_per_epoch or count_batches(batches), verbose) as progress:
                step = objective.step(training=True)
                means = run.train_epoch(step, batches, steps_per_epoch, progress)
                if run.stopped and not any(run.world.gather(means.count)):
                    break
                logs = means.over(run.world)
                if validation is not None:
                    measured = measure(objective, validation, run.world)
                    logs |= {f"val_{name}": value for name, value in measured.items()}
            progress.report(logs)
            if checkpoint is not None:
                run.save_after_epoch(checkpoint)
            run.finish_epoch(logs)
        run.notify("on_train_end")
    return run.history


def evaluate(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    loss: Loss | None = None,
    metrics: Metrics | None = None,
    batch_size: int = 32,
    use_graph: bool = True,
) -> Logs:
    """The mean loss and metrics in eval mode, by name. They default to those of the last `fit`.

    The data takes the same forms as for `fit`.
    """
    batches = batches_of(x, columns_of(model, x, y), batch_size)
    objective = _objective(model, loss, metrics, use_graph and _are_many(batches))
    return measure(objective, batches, ALONE)


def predict(model: Model, x: Any, *, batch_size: int = 32, use_graph: bool = True) -> Any:
    """The outputs of `forward` in eval mode, as NumPy arrays with a row for each example.

    `x` takes the same forms as for `fit`. The target at the end of a batch is left out.
    """
    columns = columns_of(model, x, None)
    are_inputs = isinstance(x, tuple | list) and columns is not None

    def step(batch: Any) -> Any:
        with no_grad():
            return steps.forward(model, batch if are_inputs else without_target(model, batch))

    batches = batches_of(x, columns, batch_size)
    run = steps.runner(model, step, use_graph and _are_many(batches))
    with evaluating():
        shares = shares_of(batches, ALONE)
        outputs = [(steps.to_numpy(run(batch)), count) for batch, count in shares]
        if not outputs:
            if not all(isinstance(column, np.ndarray) for column in leaves(columns)):
                raise ArgumentError("The data gave no examples.")
            return steps.to_numpy(run(columns))  # No rows, but the right shape after them.
    parts, counts = zip(*outputs)
    return map_leaves(partial(_joined, counts), *parts)


def _are_many(batches: Iterable[Any]) -> bool:
    """Whether a single pass over them can repay compiling."""
    count = count_batches(batches)
    return count is None or count >= _MANY_BATCHES


def _joined(counts: Sequence[int], *parts: Any) -> Any:
    if parts[0] is None or len(parts) == 1:
        return parts[0]
    for count, part in zip(counts, parts):
        if np.shape(part) != (wanted := (count, *np.shape(parts[0])[1:])):
            raise ShapeError(
                f"predict joins outputs by rows, so a batch of {count} must give {wanted}, but "
                f"gave {np.shape(part)}. Call the model on each batch instead. A list counts as "
                "batches, so stack single examples into one array."
            )
    return np.concatenate(parts)


def _objective(
    model: Model, loss: Loss | None, metrics: Metrics | None, use_graph: bool
) -> Objective:
    loss = model._remembered.loss if loss is None else loss
    metrics = model._remembered.metrics if metrics is None else metrics
    return Objective(model, loss, metrics, use_graph)


def _validation_batches(model: Model, data: Any, batch_size: int) -> Any:
    is_pair = isinstance(data, tuple) or (
        isinstance(data, list) and all(hasattr(item, "__array__") for item in data)
    )
    x, y = data if is_pair and len(data) == 2 else (data, None)
    return batches_of(x, columns_of(model, x, y), batch_size)


def _check_checkpoint(path: Path | None, resume: bool) -> None:
    """Before the first epoch, rather than after it."""
    if path is None and resume:
        raise ArgumentError("resume=True needs the `checkpoint` to resume from.")
    if path is not None and not (folder := FilePath(path).resolve().parent).is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {folder} does not exist.")
