"""Recurrent cells, which take one step of a sequence."""

from collections.abc import Sequence
from functools import partial

from singa_lite import autograd, initializer, tensor
from singa_lite.autograd import Tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.layer.weighted import Weight, Weighted, Weights
from singa_lite.ops.cells import RecurrentStep
from singa_lite.ops.recurrent import Recurrence

__all__ = ["GRUCell", "LSTMCell", "RNNCell"]


class RecurrentCell(Weighted):
    """What the cells share. LSTMCell describes the arguments."""

    W: Tensor
    R: Tensor
    B: Tensor | None

    def __init__(
        self, input_size: int | None = None, hidden_size: int | None = None, bias: bool = True
    ) -> None:
        if hidden_size is None:
            input_size, hidden_size = None, input_size
        if hidden_size is None or hidden_size < 1:
            raise ArgumentError(f"{type(self).__name__} needs a positive hidden_size.")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        if input_size is not None:
            self._create_now()

    def _recurrence(self) -> Recurrence:
        raise NotImplementedError

    def _settle_sizes(self, x: Tensor) -> None:
        self._check_rank(x)
        self.input_size = x.shape[-1]

    def _check_rank(self, x: Tensor) -> None:
        if x.ndim not in (1, 2):
            name = type(self).__name__
            raise ShapeError(f"{name} needs one step, (batch, features), but got {x.shape}.")

    def _declared_weights(self) -> Weights:
        rows, bound = self._recurrence().gates * self.hidden_size, self.hidden_size**-0.5
        draw = partial(initializer.uniform, low=-bound, high=bound)
        return {
            "W": Weight((rows, self.input_size or 0), draw),
            "R": Weight((rows, self.hidden_size), draw),
            "B": Weight((2 * rows,), draw) if self.bias else None,
        }

    def forward(
        self, x: Tensor, state: Tensor | Sequence[Tensor] | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        self._check_rank(x)
        recurrence, shape = self._recurrence(), (*x.shape[:-1], self.hidden_size)
        if state is None:
            state = [tensor.zeros(shape, x.dtype)] * recurrence.states
        parts = [self.adapt(s) for s in (state if isinstance(state, tuple | list) else [state])]
        if (shapes := [part.shape for part in parts]) != [shape] * recurrence.states:
            raise ShapeError(
                f"{type(self).__name__} needs {recurrence.states} states of shape {shape}, but "
                f"got {shapes}."
            )
        step = RecurrentStep(recurrence)
        if x.ndim == 2:
            new = step.apply(x, self.W, self.R, self.B, *parts)
        else:
            rows = step.apply(x[None], self.W, self.R, self.B, *[part[None] for part in parts])
            new = tuple(row.squeeze(0) for row in rows)
        return new if recurrence.states > 1 else new[0]


class RNNCell(RecurrentCell):
    """One step of RNN: `h = cell(x, h)`. `nonlinearity` is "tanh" or "relu". See LSTMCell."""

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        bias: bool = True,
        nonlinearity: str = "tanh",
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias)

    def _recurrence(self) -> Recurrence:
        return autograd.RNN(activations=(self.nonlinearity.capitalize(),))


class GRUCell(RecurrentCell):
    """One step of GRU: `h = cell(x, h)`. See LSTMCell."""

    def _recurrence(self) -> Recurrence:
        return autograd.GRU(linear_before_reset=True)


class LSTMCell(RecurrentCell):
    """One step of LSTM: `h, c = cell(x, (h, c))`. A state that is left out is zeros.

    x is (N, features) and each state (N, hidden_size), or both have no N. `input_size` may be left
    out, as in `LSTMCell(hidden_size)`. W, R and B are those of one direction of an LSTM layer.
    """

    def _recurrence(self) -> Recurrence:
        return autograd.LSTM()
