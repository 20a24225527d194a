"""A running average of a model's weights, which often does better than the last ones."""

import copy

from singa_lite import autograd, dtypes
from singa_lite.autograd import Parameter, Tensor, no_grad
from singa_lite.core.context import steps_are_skipped
from singa_lite.core.tracer import untraced
from singa_lite.core.tree import Tree
from singa_lite.errors import ArgumentError, StateError
from singa_lite.layer.base import Layer

__all__ = ["AveragedModel"]


class AveragedModel(Layer):
    """A frozen copy of `net`, as `model`, whose weights are an average over calls of `update`.

    With `decay` the average is exponential, and old weights fade by that factor at each update.
    Without, all count the same. Other state, such as BatchNorm's statistics, is copied, or with
    `average_states` averaged too. Half precision is averaged in float32, where small steps count.
    """

    def __init__(
        self, net: Layer, decay: float | None = None, average_states: bool = False
    ) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise ArgumentError(f"decay must be from 0 to 1, or None, but got {decay}.")
        self.decay, self.average_states = decay, average_states
        net.get_params()  # Raises if they have yet to be created.
        with untraced():
            # The copy is never trained, so it goes without a Model's optimizer and its moments.
            without_optimizer = {id(getattr(net, "_optimizer", None)): None}
            self.model = copy.deepcopy(net, without_optimizer).freeze()
            for state in self.model.get_states().values():
                if dtypes.is_half(state.dtype):
                    state.array = state.astype(dtypes.float32).array
            self.count = Tensor(0, dtypes.int64)

    def forward(self, *args: Tree, **kwargs: Tree) -> Tree:
        return self.model(*args, **kwargs)

    def update(self, net: Layer) -> None:
        """Take in the present weights of `net`. The first update copies them."""
        if steps_are_skipped():
            return
        averages, present = self.model.get_states(), net.get_states()
        if _shapes(averages) != _shapes(present):
            odd = sorted({name for name, _ in _shapes(averages) ^ _shapes(present)})
            raise StateError(f"update needs the net that was copied, but {odd[:5]} differ.")
        with no_grad():
            self.count += 1
            share = 1 / self.count.astype(dtypes.float64)
            if self.decay is not None:
                share = autograd.where(self.count == 1, share, 1 - self.decay)
            for name, average in averages.items():
                new = present[name].astype(average.dtype)
                if self._is_averaged(average):
                    new = _between(average, new, share.astype(average.dtype))
                average.assign(new)

    def _is_averaged(self, state: Tensor) -> bool:
        return isinstance(state, Parameter) or (
            self.average_states and dtypes.is_float(state.dtype)
        )


def _shapes(states: dict[str, Tensor]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, state.shape) for name, state in states.items()}


def _between(old: Tensor, new: Tensor, share: Tensor) -> Tensor:
    """Exactly `new` for a share of 1, and where both are equal, as the -inf of a mask are."""
    return autograd.where((share == 1) | (old == new), new, old + share * (new - old))
