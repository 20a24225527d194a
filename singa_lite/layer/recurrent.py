"""Recurrent layers, which take a whole sequence."""

from typing import Any, ClassVar

from singa_lite import autograd, initializer
from singa_lite.autograd import Tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.layer.base import Layer, parameter_like
from singa_lite.ops.recurrent import Recurrence

__all__ = ["GRU", "LSTM", "RNN"]


class Recurrent(Layer):
    """What RNN, GRU and LSTM share. LSTM describes the arguments."""

    operator: ClassVar[type[Recurrence]]

    def __init__(
        self,
        *sizes: int,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if len(sizes) > 1 or (sizes and hidden_size):
            input_size, *rest = sizes
            sizes = tuple(rest)
        self.input_size, self.hidden_size = input_size, hidden_size or (*sizes, 0)[0]
        self.num_layers = sizes[1] if len(sizes) > 1 else num_layers
        if self.hidden_size < 1 or self.num_layers < 1 or len(sizes) > 2:
            raise ArgumentError(
                f"{type(self).__name__} needs a positive hidden_size and num_layers, and its "
                "other settings by keyword."
            )
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.directions = 2 if bidirectional else 1

    def settings(self) -> dict[str, Any]:
        return {}

    def initialize(self, x: Tensor, state: Any = None, lengths: Any = None) -> None:
        self.input_size = self._time_first(x).shape[2]
        rows, bound = self.operator.gates * self.hidden_size, self.hidden_size**-0.5

        def drawn(*shape: int) -> Tensor:
            return parameter_like(x, initializer.uniform((self.directions, *shape), -bound, bound))

        widths = [self.input_size, *[self.directions * self.hidden_size] * (self.num_layers - 1)]
        self.W = [drawn(rows, width) for width in widths]
        self.R = [drawn(rows, self.hidden_size) for _ in widths]
        self.B = [drawn(2 * rows) if self.bias else None for _ in widths]

    def forward(self, x: Tensor, state: Any = None, lengths: Any = None) -> tuple[Tensor, Any]:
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

    def _by_layer(self, state: Any) -> list[tuple[Tensor, ...]]:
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

    def __init__(self, *sizes: int, nonlinearity: str = "tanh", **options: Any) -> None:
        super().__init__(*sizes, **options)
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

    Write `LSTM(hidden_size)` or `LSTM(input_size, hidden_size[, num_layers])`. `dropout` acts
    between layers. Layer i has the weights `W.i`, `R.i` and `B.i` of ONNX's operator.
    """

    operator = autograd.LSTM
