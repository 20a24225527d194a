"""Recurrent layers, which take a whole sequence."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from singa_lite import autograd, initializer
from singa_lite.autograd import Tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.layer.weighted import Weight, Weighted, Weights
from singa_lite.ops.recurrent import Recurrence

__all__ = ["GRU", "LSTM", "RNN"]

State = Tensor | Sequence[Tensor]


class Recurrent(Weighted):
    """What RNN, GRU and LSTM share. LSTM describes the arguments."""

    operator: ClassVar[type[Recurrence]]
    W: list[Tensor]
    R: list[Tensor]
    B: list[Tensor | None]

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if hidden_size is None:
            input_size, hidden_size = None, input_size
        if hidden_size is None or hidden_size < 1 or num_layers < 1:
            name = type(self).__name__
            raise ArgumentError(f"{name} needs a positive hidden_size and num_layers.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.bidirectional, self.directions = bidirectional, 2 if bidirectional else 1
        if input_size is not None:
            self._create_now()

    def settings(self) -> dict[str, Any]:
        """The operator's keywords."""
        return {}

    def _settle_sizes(self, x: Tensor) -> None:
        self.input_size = self._time_first(x).shape[2]

    def _declared_weights(self) -> Weights:
        rows, bound = self.operator.gates * self.hidden_size, self.hidden_size**-0.5
        draw = partial(initializer.uniform, low=-bound, high=bound)
        later_widths = [self.directions * self.hidden_size] * (self.num_layers - 1)
        widths = [self.input_size or 0, *later_widths]
        return {
            "W": [Weight((self.directions, rows, width), draw) for width in widths],
            "R": [Weight((self.directions, rows, self.hidden_size), draw) for _ in widths],
            "B": [Weight((self.directions, 2 * rows), draw) if self.bias else None for _ in widths],
        }

    def forward(
        self, x: Tensor, state: State | None = None, lengths: ArrayLike | None = None
    ) -> tuple[Tensor, State]:
        op = self.operator("bidirectional" if self.directions > 1 else "forward", **self.settings())
        x, finals = self._time_first(x), []
        for i, initial in enumerate(self._by_layer(state)):
            x = autograd.dropout(x, self.dropout) if i and self.dropout else x
            ys, *last = op.apply(x, self.W[i], self.R[i], self.B[i], lengths, *initial)
            x = ys.swapaxes(1, 2).reshape(*x.shape[:2], self.directions * self.hidden_size)
            finals.append(last)
        states = tuple(map(autograd.cat, zip(*finals)))
        return x.swapaxes(0, 1) if self.batch_first else x, states if op.states > 1 else states[0]

    def _time_first(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim != 3:
            raise ShapeError(
                f"{type(self).__name__} needs the whole sequence as one tensor with three axes, "
                f"but got {getattr(x, 'shape', type(x).__name__)}."
            )
        return x.swapaxes(0, 1) if self.batch_first else x

    def _by_layer(self, state: State | None) -> list[tuple[Tensor, ...]]:
        if state is None:
            return [()] * self.num_layers
        parts = [self.adapt(s) for s in (state if isinstance(state, tuple | list) else [state])]
        rows, shapes = self.num_layers * self.directions, [part.shape for part in parts]
        if [(len(shape), *shape[:1]) for shape in shapes] != [(3, rows)] * self.operator.states:
            raise ShapeError(
                f"{type(self).__name__} needs {self.operator.states} initial states of shape "
                f"({rows}, batch, {self.hidden_size}), but got {shapes}."
            )
        return list(zip(*[part.split(self.num_layers) for part in parts]))


class RNN(Recurrent):
    """h = f(x W + h R + b), where `nonlinearity` is "tanh" or "relu". Otherwise like LSTM."""

    operator = autograd.RNN

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        *,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
        )
        self.nonlinearity = nonlinearity

    def settings(self) -> dict[str, Any]:
        return {"activations": (self.nonlinearity.capitalize(),) * self.directions}


class GRU(Recurrent):
    """Gated recurrent units, as PyTorch has them. Like LSTM, but the state is one tensor."""

    operator = autograd.GRU

    def settings(self) -> dict[str, Any]:
        return {"linear_before_reset": True}


class LSTM(Recurrent):
    """Long short-term memory. The state is a pair `(h, c)`.

    `layer(x, state=None, lengths=None)` gives `(outputs, state)`.

    x is (T, N, features), or (N, T, features) with `batch_first`, and the outputs likewise, with
    directions * hidden_size features. A state is (num_layers * directions, N, hidden_size). With
    `lengths` (N,), each sequence stops at its length, and its outputs beyond are zeros.

    `input_size` may be left out, as in `LSTM(hidden_size)`. `dropout` acts
    between layers. Layer i has the weights `W.i`, `R.i` and `B.i` of ONNX's operator.
    """

    operator = autograd.LSTM
