"""One batch of training, evaluation or prediction, and the means over many."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from singa_lite.autograd import Tensor
from singa_lite.core.context import no_grad, steps_are_skipped, switched
from singa_lite.core.transaction import transaction
from singa_lite.data import map_leaves
from singa_lite.distributed.world import World
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.layer import Layer
from singa_lite.opt.norms import finite_steps_only
from singa_lite.training import metrics as known_metrics
from singa_lite.training.batches import arguments_of, split_target
from singa_lite.transforms.jit.compiled import jit

if TYPE_CHECKING:
    from singa_lite.model import Model

Loss = Callable[..., Tensor]
Metric = Callable[[Any, Any], Any]
Metrics = Iterable[str | Metric] | Mapping[str, str | Metric]
Logs = dict[str, float]


def forward(model: Model, inputs: Any) -> Any:
    """The model's `forward`, with its hooks, even if it has a `train_one_batch`."""
    args, kwargs = arguments_of(inputs)
    with switched(layer=model):
        return Layer.__call__(model, *args, **kwargs)


def runner(model: Model, step: Callable[[Any], Any], use_graph: bool) -> Callable[[Any], Any]:
    """`step` as a function of a batch of arrays."""

    def adapted(value: Any) -> Any:
        return model.adapt(value) if isinstance(value, np.ndarray | Tensor) else value

    def run(batch: Any) -> Any:
        return step(map_leaves(adapted, batch))

    run.__name__ = type(model).__name__  # The subject of graph mode's warnings.
    return jit(run) if use_graph else run


def to_numpy(outputs: Any) -> Any:
    return map_outputs(Tensor.numpy, outputs)


def map_outputs(function: Callable[[Tensor], Any], outputs: Any) -> Any:
    """`function` of each Tensor among a model's outputs, whose lists become tuples."""

    def mapped(y: Any) -> Any:
        if isinstance(y, list):
            return map_outputs(function, tuple(y))
        return function(y) if isinstance(y, Tensor) else y

    return map_leaves(mapped, outputs)


class Objective:
    """A model's loss and metrics. With no `loss`, its `train_one_batch` supplies one."""

    def __init__(self, model: Model, loss: Loss | None, metrics: Metrics, use_graph: bool) -> None:
        if loss is None and not model.defines_step:
            raise ArgumentError(
                f"{type(model).__name__} has no train_one_batch, so it needs a loss, such as "
                "loss=autograd.softmax_cross_entropy."
            )
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise ArgumentError(
                "The loss must be a function of (prediction, target), such as autograd.mse_loss "
                f"or layer.MeanSquareError(), but got {loss!r}."
            )
        self.model, self.loss, self.metrics = model, loss, _by_name(metrics)
        self._steps = [runner(model, step, use_graph) for step in (self._test, self._train)]

    def step(self, training: bool) -> Callable[[Any], Logs]:
        """A function from a batch to its figures."""
        return partial(self._measured, self._steps[training])

    def _measured(self, step: Callable[[Any], Any], batch: Any) -> Logs:
        """Metrics run outside the step, so that they can be any NumPy code."""
        prediction, loss = step(batch)
        logs = {"loss": loss.item()}
        if self.metrics:
            arrays = to_numpy(prediction), split_target(batch)[1]
            logs |= {name: float(metric(*arrays)) for name, metric in self.metrics.items()}
        return logs

    def _train(self, batch: Any) -> tuple[Any, Tensor]:
        with transaction(), finite_steps_only():
            return self._step(batch)

    def _test(self, batch: Any) -> tuple[Any, Tensor]:
        with no_grad():
            return self._step(batch)

    def _step(self, batch: Any) -> tuple[Any, Tensor]:
        if self.loss is None:
            prediction, loss = self._own_step(batch)
        else:
            inputs, target = split_target(batch)
            prediction = forward(self.model, inputs)
            with switched(layer=self.model):
                loss = _one_number(self.loss(prediction, target), "The loss must give")
            if not steps_are_skipped():
                self.model.optimizer(loss)
        return map_outputs(Tensor.detach, prediction) if self.metrics else None, loss.detach()

    def _own_step(self, batch: Any) -> tuple[Any, Tensor]:
        if isinstance(batch, tuple) and len(batch) == 2 and isinstance(batch[0], tuple):
            batch = (*batch[0], batch[1])
        args, kwargs = arguments_of(batch)
        with switched(layer=self.model):
            result = self.model.train_one_batch(*args, **kwargs)
        *outputs, loss = result if isinstance(result, tuple | list) else [result]
        if self.metrics and not outputs:
            raise ArgumentError("Metrics need a train_one_batch that returns (prediction, loss).")
        loss = _one_number(loss, "The last result of train_one_batch must be the loss,")
        return outputs[0] if len(outputs) == 1 else tuple(outputs), loss


def _one_number(loss: Any, subject: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.size != 1:
        got = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ShapeError(f"{subject} a Tensor with one element, but got {got}.")
    return loss


def _by_name(metrics: Metrics) -> dict[str, Metric]:
    def function(metric: str | Metric) -> Metric:
        if not callable(metric) and metric not in known_metrics.__all__:
            raise ArgumentError(f"{metric!r} is no function and none of {known_metrics.__all__}.")
        return metric if callable(metric) else getattr(known_metrics, metric)

    if isinstance(metrics, Mapping):
        pairs = [(name, function(metric)) for name, metric in metrics.items()]
    else:
        listed = map(function, [metrics] if isinstance(metrics, str) else metrics)
        pairs = [(getattr(getattr(f, "func", f), "__name__", type(f).__name__), f) for f in listed]
    names = ["loss", *[name for name, _ in pairs]]
    if len(set(names)) < len(names):
        raise ArgumentError(f"The names in {names} repeat. Give the metrics as a dict by name.")
    return dict(pairs)


class Means:
    """Figures averaged over examples, however those are spread over batches and ranks."""

    def __init__(self) -> None:
        self.totals: Logs = {}
        self.count = 0

    def add(self, logs: Logs, count: int) -> None:
        self.count += count
        for name, value in logs.items() if count else ():
            self.totals[name] = self.totals.get(name, 0.0) + value * count

    def so_far(self) -> Logs:
        return {name: total / self.count for name, total in self.totals.items()}

    def over(self, world: World) -> Logs:
        joint = Means()
        for means, count in world.gather((self.so_far(), self.count)):
            joint.add(means, count)
        if not joint.count:
            raise ArgumentError("The data gave no examples.")
        return joint.so_far()
