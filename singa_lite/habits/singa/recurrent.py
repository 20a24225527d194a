"""SINGA's two forms of recurrent layer, on top of ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

from singa_lite import autograd, tensor
from singa_lite.autograd import Tensor
from singa_lite.errors import ArgumentError
from singa_lite.layer import GRU, LSTM, RNN, Layer
from singa_lite.layer.recurrent import Recurrent


class OnLists:
    def __call__(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        """A list of steps (N, features), with states (N, hidden), gives `(outputs, *states)`."""
        if isinstance(x, list) and x and isinstance(x[0], Tensor):
            return _on_steps(self, x, *args, **kwargs)
        return self.forward(x, *args, **kwargs)


def _on_steps(
    layer: Recurrent, steps: list[Tensor], state: Tensor | tuple[Tensor, ...]
) -> tuple[list[Tensor] | Tensor, ...]:
    shape = (1, steps[0].shape[0], layer.hidden_size)
    initial = [s.broadcast_to(shape) for s in ([state] if isinstance(state, Tensor) else state)]
    outputs, final = layer.forward(autograd.stack(steps, int(layer.batch_first)), initial)
    finals = [s[0] for s in ([final] if isinstance(final, Tensor) else final)]
    return list(outputs.swapaxes(0, 1) if layer.batch_first else outputs), *finals


class CudnnRNN(Layer):
    """An RNN, GRU or LSTM that gives its outputs alone: all of them, or those of the last step."""

    def __init__(
        self,
        hidden_size: int,
        activation: str = "tanh",
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        bidirectional: bool = False,
        rnn_mode: str = "lstm",
        use_mask: bool = False,
        return_sequences: bool = True,
    ) -> None:
        """`rnn_mode` settles the activation, and lengths count whenever they are given."""
        kinds: dict[str, Callable[..., Recurrent]] = {
            "lstm": LSTM,
            "gru": GRU,
            "vanilla": RNN,
            "tanh": RNN,
            "relu": partial(RNN, nonlinearity="relu"),
        }
        if rnn_mode not in kinds:
            raise ArgumentError(f"rnn_mode must be one of {list(kinds)}, not {rnn_mode!r}.")
        self.hidden_size, self.return_sequences = hidden_size, return_sequences
        self.rnn: Recurrent = kinds[rnn_mode](
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bool(bidirectional),
        )

    def forward(
        self,
        x: Tensor,
        hx: Tensor | None = None,
        cx: Tensor | None = None,
        seq_lengths: Tensor | None = None,
    ) -> Tensor:
        state = None
        if (given := cx if hx is None else hx) is not None:
            pair = [tensor.zeros_like(given) if s is None else s for s in (hx, cx)]
            state = pair[: self.rnn.operator.states]
        outputs, _ = self.rnn.forward(x, state, seq_lengths)
        if self.return_sequences:
            return outputs
        by_sample = outputs if self.rnn.batch_first else outputs.swapaxes(0, 1)
        if seq_lengths is None:
            return by_sample[:, -1]
        return by_sample[tensor.arange(by_sample.shape[0]), seq_lengths - 1]
