"""The Model class: a layer that knows how to take a training step."""

from collections.abc import Sequence
from typing import Any

from singa_lite.autograd.modes import mode, switched
from singa_lite.errors import StateError
from singa_lite.graph.trace import Trace, untraced, watch
from singa_lite.layer import Layer
from singa_lite.opt import Optimizer

__all__ = ["Model"]


class Model(Layer):
    """Calling a model runs `train_one_batch` if it is training and defines one, else `forward`.

    Inside another layer, or its own `train_one_batch`, it always runs `forward`.
    """

    _optimizer: Optimizer | None = None

    def train_one_batch(self, *args: Any, **kwargs: Any) -> Any:
        """One step: compute a loss with `forward`, and hand it to `self.optimizer`."""
        raise NotImplementedError(f"{type(self).__name__} defines no train_one_batch.")

    @property
    def optimizer(self) -> Optimizer:
        if self._optimizer is None:
            raise StateError(f"{type(self).__name__} has no optimizer. Call set_optimizer first.")
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def set_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def compile(
        self,
        inputs: Sequence[Any],
        is_train: bool = True,
        use_graph: bool = False,
        sequential: bool = False,
    ) -> None:
        """Create the parameters from example `inputs` to `forward`, then set the modes.

        Nothing is computed, so statistics and random state stay as they were. `sequential` is
        SINGA's, and changes nothing: a step always runs in order.
        """
        self.train(is_train)
        with Trace().recording(), switched(layer=self):
            self.forward(*[self._symbolic(x) for x in inputs])
        for name, state in self.get_states().items():
            state.name = name
        self.graph(use_graph)

    def _symbolic(self, value: Any) -> Any:
        with untraced():
            return self.adapt(value)

    def graph(self, mode: bool = True, sequential: bool = False) -> None:
        """Switch graph mode on or off."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if mode.layer is not None:
            return super().__call__(*args, **kwargs)
        return self._run(*map(self.adapt, args), **{k: self.adapt(v) for k, v in kwargs.items()})

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        watch(self)
        if not self.training or type(self).train_one_batch is Model.train_one_batch:
            return super().__call__(*args, **kwargs)
        with switched(layer=self):
            return self.train_one_batch(*args, **kwargs)
