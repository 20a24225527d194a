"""Recurrent operators on whole sequences, with ONNX's layout of weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias

from singa_lite.core.composite import Composite
from singa_lite.core.context import context
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops import activations
from singa_lite.ops.checks import CheckBounds
from singa_lite.ops.logic import where
from singa_lite.ops.shapes import cat, stack
from singa_lite.ops.sizes import Arange

__all__ = ["GRU", "LSTM", "RNN"]

State: TypeAlias = tuple[Tensor, ...]
Step: TypeAlias = Callable[[Tensor, State], State]
Activation: TypeAlias = Callable[[Tensor], Tensor]

_REPLAYED_STEPS = 32, 8, 2, 1

# Each with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (activations.elu, (1.0,)),
    "hardsigmoid": (activations.hardsigmoid, (0.2, 0.5)),
    "leakyrelu": (activations.leakyrelu, (0.01,)),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), (1.0, 1.0)),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (Tensor.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: where(x > alpha, x, 0), (1.0,)),
}


@dataclass(frozen=True)
class Recurrence(Composite):
    """What RNN, GRU and LSTM share. LSTM describes the inputs."""

    direction: str = "forward"
    activations: tuple[str, ...] | None = None
    activation_alpha: tuple[float, ...] | None = None
    activation_beta: tuple[float, ...] | None = None
    clip: float | None = None

    gates: ClassVar[int]
    states: ClassVar[int] = 1
    default_activations: ClassVar[tuple[str, ...]]

    def cell(
        self, functions: list[Activation], R: Tensor, B: Tensor | None, P: Tensor | None
    ) -> tuple[Step, Tensor | None]:
        """One direction's step, and the bias to add to its projected input. R is (H, G * H)."""
        raise NotImplementedError

    def forward(self, x: Tensor, W: Tensor, R: Tensor, *optional: Tensor | None) -> State:
        B, lengths, h, c, P = optional + (None,) * (5 - len(optional))
        self._check(x, W, R, B, lengths, h, c, P)
        active, results = None, []
        if lengths is not None:
            lengths = CheckBounds(0, x.shape[0] + 1, "A recurrent layer needs lengths")(lengths)
            active = (Arange(0, x.shape[0])().unsqueeze(1) < lengths).unsqueeze(2)
            x = where(active, x, 0)  # Padding may hold NaN, which would reach the gradients.
        zeros = as_tensor(0, like=x.dtype).broadcast_to(x.shape[1], R.shape[2])
        (length, batch, features), stretches = x.shape, _stretches(len(x))
        gates = None if active is None else active.reshape(length * batch, 1)
        parts = _parts(x.reshape(length * batch, features), gates, [n * batch for n in stretches])
        for d in range(len(self.functions())):
            weights, outputs = [t if t is None else t[d] for t in (W, R, B, P)], []
            state = [zeros if s is None else s[d] for s in (h, c)[: self.states]]
            for steps, part in [*zip(stretches, parts)][:: self.order(d)]:
                output, *state = _Stretch(self, d, steps).apply(*part, *weights, *state)
                outputs.append(output)
            ys = cat(outputs[:: self.order(d)]).reshape(length, *zeros.shape)
            results.append((ys if active is None else where(active, ys, 0), state))
        finals = [stack(states) for states in zip(*[state for _, state in results])]
        if lengths is not None:  # As in onnxruntime, an empty sequence ends in zeros.
            finals = [where(lengths.unsqueeze(1) > 0, state, 0) for state in finals]
        return stack([ys for ys, _ in results], 1), *finals

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else activations.clip(x, -self.clip, self.clip)

    @property
    def directions(self) -> int:
        if self.direction not in ("forward", "reverse", "bidirectional"):
            raise ArgumentError("needs a direction of 'forward', 'reverse' or 'bidirectional'.")
        return 2 if self.direction == "bidirectional" else 1

    def order(self, index: int) -> int:
        """1 if direction `index` goes forward in time, and else -1."""
        return -1 if index == 1 or self.direction == "reverse" else 1

    def functions(self) -> list[list[Activation]]:
        """Each direction's activations."""
        names = self.activations or self.default_activations * self.directions
        if len(names) < (count := len(self.default_activations) * self.directions):
            raise ArgumentError(f"needs {count} activations.")
        given = iter(self.activation_alpha or ()), iter(self.activation_beta or ())
        found = []
        for name in names:
            if name.lower() not in _ACTIVATIONS:
                raise ArgumentError(f"needs activations among {', '.join(_ACTIVATIONS)}.")
            function, defaults = _ACTIVATIONS[name.lower()]
            found.append(_bound(function, *map(next, given, defaults)))
        each = len(self.default_activations)
        return [found[start : start + each] for start in range(0, count, each)]

    def _check(self, x: Tensor, W: Tensor, R: Tensor, *optional: Tensor | None) -> None:
        if x.ndim != 3 or R.ndim != 3 or not x.shape[0]:
            raise ShapeError(
                "needs (steps, batch, features) with at least one step, and weights with three "
                f"axes, but got {x.shape} and {R.shape}."
            )
        d, (_, batch, features), hidden = self.directions, x.shape, R.shape[2]
        wanted = {
            "input weights": (d, self.gates * hidden, features),
            "recurrent weights": (d, self.gates * hidden, hidden),
            "a bias": (d, 2 * self.gates * hidden),
            "lengths": (batch,),
            "a hidden state": (d, batch, hidden),
            "a cell state": (d, batch, hidden),
            "peepholes": (d, 3 * hidden),
        }
        for (name, shape), t in zip(wanted.items(), (W, R, *optional)):
            if t is not None and t.shape != shape:
                raise ShapeError(f"needs {name} {shape} for input {x.shape}, but got {t.shape}.")


@dataclass(frozen=True)
class _Stretch(Composite, cached=True):
    """Consecutive steps of one direction: their outputs, and the state after them.

    Sequences are (steps * batch, ...). Where `active` is false, the state stays as it is.
    """

    recurrence: Recurrence
    index: int
    steps: int

    def forward(self, x: Tensor, active: Tensor | None, *weights_and_state: Any) -> State:
        (W, R, B, P), state = weights_and_state[:4], weights_and_state[4:]
        step, bias = self.recurrence.cell(self.recurrence.functions()[self.index], R.T, B, P)
        projected, outputs = x @ W.T if bias is None else x @ W.T + bias, []
        order = self.recurrence.order(self.index)
        for row, gate in _parts(projected, active, [state[0].shape[0]] * self.steps)[::order]:
            new = step(row, state)
            state = new if gate is None else tuple(map(partial(where, gate), new, state))
            outputs.append(state[0])
        return cat(outputs[::order]), *state


def _parts(x: Tensor, active: Tensor | None, rows: list[int]) -> list[tuple[Tensor, Tensor | None]]:
    # One Split has one Concat for its gradient. Indexing would cost a whole sequence per part.
    return [*zip(x.split(rows), [None] * len(rows) if active is None else active.split(rows))]


def _stretches(length: int) -> list[int]:
    """Eager mode makes every length out of a few, whose traces it can replay."""
    found: list[int] = []
    for steps in [length] if context.interpreter.sees_parts else _REPLAYED_STEPS:
        found += [steps] * ((length - sum(found)) // steps)
    return found


def _bound(function: Callable[..., Tensor], *settings: float) -> Activation:
    return lambda x: function(x, *settings)


def _both_biases(B: Tensor | None) -> Tensor | None:
    return B if B is None else B.reshape(2, -1).sum(0)


class RNN(Recurrence):
    """h = tanh(x W + h R + b). See LSTM for the shapes."""

    gates, default_activations = 1, ("Tanh",)

    def cell(
        self, functions: list[Activation], R: Tensor, B: Tensor | None, P: Tensor | None
    ) -> tuple[Step, Tensor | None]:
        return lambda x, state: (functions[0](self.clipped(x + state[0] @ R)),), _both_biases(B)


@dataclass(frozen=True)
class GRU(Recurrence):
    """The gates are update, reset and candidate. See LSTM for the shapes.

    With `linear_before_reset`, as in PyTorch, the reset gate scales h R + b, and otherwise h.
    """

    linear_before_reset: bool = False
    gates, default_activations = 3, ("Sigmoid", "Tanh")

    def cell(
        self, functions: list[Activation], R: Tensor, B: Tensor | None, P: Tensor | None
    ) -> tuple[Step, Tensor | None]:
        (gate, squash), hidden = functions, R.shape[0]
        input_bias, state_bias = (None, None) if B is None else B.split(2)
        R_gates, R_candidate = R.split([2 * hidden, hidden], 1)

        def step(x: Tensor, state: State) -> State:
            (h,), (x_update, x_reset, x_candidate) = state, x.split(3, 1)
            if self.linear_before_reset:
                product = h @ R if state_bias is None else h @ R + state_bias
                h_update, h_reset, h_candidate = product.split(3, 1)
            else:
                h_update, h_reset = (h @ R_gates).split(2, 1)
            update = gate(self.clipped(x_update + h_update))
            reset = gate(self.clipped(x_reset + h_reset))
            recalled = (
                reset * h_candidate if self.linear_before_reset else (reset * h) @ R_candidate
            )
            candidate = squash(self.clipped(x_candidate + recalled))
            return (candidate + update * (h - candidate),)

        return step, input_bias if self.linear_before_reset else _both_biases(B)


@dataclass(frozen=True)
class LSTM(Recurrence):
    """The gates are input, output, forget and cell, and the states h and c. A last input
    (D, 3 * H) lets the first three gates see c, and `input_forget` sets forget to 1 - input.

    With D directions, G gates and H hidden units, the inputs are:

    x (T, N, I), W (D, G * H, I), R (D, G * H, H), and optionally B (D, 2 * G * H) with the input's
    bias before the state's, lengths (N,), and initial states (D, N, H). The outputs are all hidden
    states (T, D, N, H), zero past each length, and the final states (D, N, H).

    `direction` is "forward", "reverse" or "bidirectional". `clip` bounds the gates' inputs.
    """

    input_forget: bool = False
    gates, states, default_activations = 4, 2, ("Sigmoid", "Tanh", "Tanh")

    def cell(
        self, functions: list[Activation], R: Tensor, B: Tensor | None, P: Tensor | None
    ) -> tuple[Step, Tensor | None]:
        gate, squash_input, squash_output = functions
        peep_i, peep_o, peep_f = [None] * 3 if P is None else P.split(3)

        def opened(x: Tensor, peephole: Tensor | None, c: Tensor) -> Tensor:
            return gate(self.clipped(x if peephole is None else x + peephole * c))

        def step(x: Tensor, state: State) -> State:
            h, c = state
            i, o, f, g = (x + h @ R).split(4, 1)
            i = opened(i, peep_i, c)
            f = 1 - i if self.input_forget else opened(f, peep_f, c)
            c = f * c + i * squash_input(self.clipped(g))
            return opened(o, peep_o, c) * squash_output(c), c

        return step, _both_biases(B)
