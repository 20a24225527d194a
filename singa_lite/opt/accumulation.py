"""Adding up the gradients of several batches, to give what one batch of them all would give.

In a sum of losses, each mean over labels must be divided by all the batches' count of its own
labels, which is known only at the end. So one term stays in the main sum, and the gradient of each
other mean is found by a backward pass of its own, and summed apart.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import numpy as np

from singa_lite import dtypes, tensor
from singa_lite.autograd import Parameter, Tensor, where
from singa_lite.core.backward import Pass
from singa_lite.core.context import context
from singa_lite.core.tape import Leaf, Node
from singa_lite.core.tracer import untraced
from singa_lite.ops.label_counts import Means
from singa_lite.opt.norms import widened
from singa_lite.opt.state import Memory

ByParameter = Mapping[Tensor, Tensor]

TOTAL = "accumulated"
"""The slot that holds a parameter's sum of gradients."""
_APART = [f"{TOTAL}_term_{number}" for number in range(1, 8)]
"""The slots for the terms that are summed apart. Each costs a pass, so there are only a few."""

batch_rows: ContextVar[int | None] = ContextVar("batch_rows", default=None)
"""In `fit`, how many examples the present batch has."""


def rows_in_batch() -> Tensor | None:
    """`batch_rows`, as a tensor that graph mode takes for an input and never for a constant."""
    if (rows := batch_rows.get()) is None:
        return None
    with untraced():
        return Tensor(rows, dtypes.float64)


def summed_apart(means: Means) -> dict[Node, Tensor]:
    """The means that cannot share the main sum, which is the other terms' or else the first's."""
    apart = list(means.counts.items())[0 if means.has_other_terms else 1 :]
    return dict(apart) if len(apart) <= len(_APART) else {}


def gradients_through(
    loss: Tensor, mean: Node, params: Sequence[Tensor] | None
) -> dict[Tensor, Tensor]:
    """The part of the loss's gradient that passes through one of its means. The tape is kept."""
    assert loss.edge is not None
    edge, one = (mean, 0), tensor.ones_like(loss)
    slope = dict(Pass([(loss.edge, one)], retain_graph=True, targets={edge})).get(edge)
    targets = None if params is None else {p.edge for p in params if p.edge is not None}
    gradients = {}
    for (node, _), gradient in Pass([] if slope is None else [(edge, slope)], True, False, targets):
        leaf = node.tensor() if isinstance(node, Leaf) else None
        if leaf is not None and gradient is not None and (params or isinstance(leaf, Parameter)):
            gradients[leaf] = gradient
    return gradients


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
        """Counts the changes to that list and to the terms, which graph mode must record anew."""
        with untraced():
            self.calls = Tensor(0, dtypes.int64)
            self.unit, self.shares = Tensor(0, dtypes.float64), Tensor(0, dtypes.float64)
            self.labels_apart = tensor.zeros(len(_APART), dtypes.float64)

    def counters(self) -> dict[str, Tensor]:
        """By their names in a checkpoint."""
        return {
            "calls_since_update": self.calls,
            "accumulation_unit": self.unit,
            "accumulation_shares": self.shares,
            "accumulation_labels": self.labels_apart,
        }

    def add_apart(self, position: int, gradients: ByParameter, labels: Tensor) -> None:
        """The gradients of one mean over that many labels. `add` follows with the rest."""
        self._set_parameters(tuple(dict.fromkeys([*self.parameters, *gradients])))
        self.labels_apart += labels * Tensor(np.arange(len(_APART)) == position)
        for parameter, gradient in gradients.items():
            self.version += _APART[position] not in self.memory[parameter].tensors
            total = self.memory[parameter].get(_APART[position], widened(parameter))
            total += widened(gradient) * labels.astype(total.dtype)
            arrivals = self._slots(parameter)[1]
            arrivals += labels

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
        held = {slot for parameter in self.parameters for slot in self.memory[parameter].tensors}
        apart = {slot: self.labels_apart[i] for i, slot in enumerate(_APART) if slot in held}
        counts, means, moves = due & (sum(apart.values(), self.shares) > 0), {}, {}
        divisors = {slot: where(labels > 0, labels, 1) for slot, labels in apart.items()}
        cleared = [self.calls, self.unit, self.shares, self.labels_apart]
        for parameter in self.parameters:
            total, arrivals = self._slots(parameter)
            slots = self.memory[parameter].tensors
            terms = [(slots[slot], divisor) for slot, divisor in divisors.items() if slot in slots]
            cleared += total, arrivals, *[term for term, _ in terms]
            if parameter.requires_grad:
                parts = [x / n.astype(x.dtype) for x, n in [(total, shares), *terms]]
                means[parameter] = sum(parts[1:], parts[0])
                moves[parameter] = due & (arrivals > 0)
        for each in cleared:
            each.assign(where(due, 0, each))
        return Update(means, moves, counts)

    def restore(self, parameters: tuple[Tensor, ...]) -> None:
        """Take the list of a checkpoint, in a way that a transaction can undo."""
        if (journal := context.journal) is not None:
            journal.on_undo(self, partial(self._set_parameters, self.parameters))
        self._set_parameters(parameters)
        self.version += any(_APART[0] in self.memory[p].tensors for p in parameters)

    def _set_parameters(self, parameters: tuple[Tensor, ...]) -> None:
        if [*map(id, parameters)] != [*map(id, self.parameters)]:
            self.parameters, self.version = parameters, self.version + 1

    def _slots(self, parameter: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.memory[parameter]
        return slots.get(TOTAL, widened(parameter)), slots.counter("arrivals")
