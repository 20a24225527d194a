"""Which layers act as in training during `fit`, `evaluate` and `predict`."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Self

from singa_lite.core.context import evaluating
from singa_lite.layer import Layer
from singa_lite.layer.modes import evaluation_modes
from singa_lite.training.trainable import layers_of

_lock = threading.RLock()
_evaluations: Counter[int] = Counter()
"""How many are under way, by the id of each model that overrides `train`."""

stays_eager = ContextVar("stays_eager", default=False)
"""Set by `use_graph=False`, for a layer that would otherwise compile calls that repeat."""


@contextmanager
def graph_mode_allowed(is_allowed: bool) -> Iterator[None]:
    token = stays_eager.set(not is_allowed)
    try:
        yield
    finally:
        stays_eager.reset(token)


@contextmanager
def training(model: Layer) -> Iterator[None]:
    """Training mode, except in a part that is frozen and in eval mode. Then all is as it was.

    A layer whose parts are no layers, as an imported model's, sees to them in `resting_if_frozen`.
    """
    layers = layers_of(model).values()
    before = {id(layer): layer.training for layer in layers}
    resting = [layer for layer in layers if not layer.training and layer.is_frozen()]

    def put_back(part: Layer) -> None:
        part.train(before[id(part)])  # For its override, and for layers that were made meanwhile.
        for layer in layers_of(part).values():
            layer.training = before.get(id(layer), layer.training)

    with ExitStack() as stack:
        for layer in layers:
            if not layer.training and (keep_resting := getattr(layer, "resting_if_frozen", None)):
                stack.enter_context(keep_resting())
        model.train(True)
        stack.callback(put_back, model)
        for part in resting:
            put_back(part)
        yield


class Evaluation:
    """The modes that `model.eval()` would set, kept apart from the model and from other threads.

    `with Evaluation(model) as evaluation` finds them, and `evaluation.active()` applies them. Only
    a model that overrides `train`, as one with Monte Carlo dropout does, has any but eval mode.
    """

    def __init__(self, model: Layer) -> None:
        self.model, layers = model, layers_of(model).values()
        self.overriding = [x for x in layers if getattr(x.train, "__func__", 0) is not Layer.train]
        self.modes = {id(layer): layer.training for layer in layers} if self.overriding else {}

    def active(self) -> "_Diverted":
        return _Diverted(self.modes)

    def __enter__(self) -> Self:
        if self.overriding:
            with _lock, self.active():
                self.model.train(False)
                _evaluations[id(self.model)] += 1
        return self

    def __exit__(self, *error: object) -> None:
        """An override may have set other attributes too, which the last one out has it undo."""
        if not self.overriding:
            return
        with _lock:
            _evaluations[id(self.model)] -= 1
            if _evaluations[id(self.model)] == 0:
                del _evaluations[id(self.model)]
                for layer in self.overriding:
                    was = layer.training
                    with self.active():
                        layer.train(was)


class _Diverted:
    """`evaluating`, in which this thread reads and writes `training` in `modes`."""

    def __init__(self, modes: dict[int, bool]) -> None:
        self.modes, self.evaluating = modes, evaluating()

    def __enter__(self) -> None:
        self.token = evaluation_modes.set(self.modes)
        self.evaluating.__enter__()

    def __exit__(self, *error: object) -> None:
        self.evaluating.__exit__()
        evaluation_modes.reset(self.token)
