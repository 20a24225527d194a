"""Adding up the gradients of several batches, to give what one batch of them all would give."""

from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from singa_lite import dtypes
from singa_lite.autograd import Tensor, where
from singa_lite.core.context import context
from singa_lite.core.tracer import untraced
from singa_lite.opt.norms import widened
from singa_lite.opt.state import Memory

ByParameter = Mapping[Tensor, Tensor]

TOTAL = "accumulated"
"""The slot that holds a parameter's sum of gradients."""

batch_rows: ContextVar[int | None] = ContextVar("batch_rows", default=None)
"""In `fit`, how many examples the present batch has."""


def rows_in_batch() -> Tensor | None:
    """`batch_rows`, as a tensor that graph mode takes for an input and never for a constant."""
    if (rows := batch_rows.get()) is None:
        return None
    with untraced():
        return Tensor(rows, dtypes.float64)


class Update(NamedTuple):
    """Gradients to apply. Its conditions are 0-d bools, so that one plan serves either way."""

    gradients: ByParameter
    conditions: ByParameter
    """A parameter that is in here moves only if its condition holds."""
    counts: Tensor | bool
    """Whether it counts as a step."""


class Accumulator:
    """A weighted mean of gradients.

    The first batch's weight is the `unit`, and each batch has a share of weight / unit. So equal
    batches are just added, with no rounding from their weights.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.parameters: tuple[Tensor, ...] = ()
        """Those that have had a gradient, in the order in which their norms are added."""
        self.version = 0
        """Counts the changes to that list, each of which graph mode must record anew."""
        with untraced():
            self.calls = Tensor(0, dtypes.int64)
            self.unit, self.shares = Tensor(0, dtypes.float64), Tensor(0, dtypes.float64)

    def add(self, gradients: ByParameter, conditions: ByParameter, weight: Tensor | None) -> None:
        """`weight` is how many labels or examples the batch has. None counts as one share."""
        self._set_parameters(tuple(dict.fromkeys([*self.parameters, *gradients])))
        share = Tensor(1, dtypes.float64)
        if weight is not None:
            self.unit.assign(where(self.unit > 0, self.unit, weight))
            share = weight / where(self.unit > 0, self.unit, 1)
        self.calls += 1
        self.shares += share
        for parameter, gradient in gradients.items():
            total, arrivals = self._slots(parameter)
            total += gradient if weight is None else gradient * share.astype(total.dtype)
            arrivals += share * conditions[parameter] if parameter in conditions else share

    def take(self, after_calls: int) -> Update:
        """The mean, which is due, and is cleared, once there have been that many calls."""
        due, shares = self.calls >= after_calls, where(self.shares > 0, self.shares, 1)
        counts, means, moves = due & (self.shares > 0), {}, {}
        cleared = [self.calls, self.unit, self.shares]
        for parameter in self.parameters:
            total, arrivals = self._slots(parameter)
            cleared += total, arrivals
            if parameter.requires_grad:
                means[parameter] = total / shares.astype(total.dtype)
                moves[parameter] = due & (arrivals > 0)
        for tensor in cleared:
            tensor.assign(where(due, 0, tensor))
        return Update(means, moves, counts)

    def restore(self, parameters: tuple[Tensor, ...]) -> None:
        """Take the list of a checkpoint, in a way that a transaction can undo."""
        if (journal := context.journal) is not None:
            journal.on_undo(self, partial(self._set_parameters, self.parameters))
        self._set_parameters(parameters)

    def _set_parameters(self, parameters: tuple[Tensor, ...]) -> None:
        if [*map(id, parameters)] != [*map(id, self.parameters)]:
            self.parameters, self.version = parameters, self.version + 1

    def _slots(self, parameter: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.memory[parameter]
        return slots.get(TOTAL, widened(parameter)), slots.counter("arrivals")
