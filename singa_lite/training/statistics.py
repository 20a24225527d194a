"""The states that a model learns without a gradient, such as BatchNorm's running statistics."""

from collections.abc import Callable, Iterable

import numpy as np

from singa_lite import dtypes
from singa_lite.autograd import Parameter, Tensor
from singa_lite.core.revision import revision
from singa_lite.core.transaction import Journal
from singa_lite.distributed.world import World
from singa_lite.layer import Layer
from singa_lite.layer.first_call import awaited_in
from singa_lite.training.figures import Measured


class Statistics:
    """Those of one model, during one `fit`."""

    def __init__(self, model: Layer) -> None:
        self.model = model
        self._tensors: list[Tensor] = []
        self._revision: int | None = None
        self._is_first_step = True
        self._counts_labels = False
        """Whether the loss has been seen to be a mean over labels."""

    def tensors(self) -> list[Tensor]:
        if self._revision != revision.count:
            states = self.model.get_states().values()
            self._tensors = [
                x for x in states if not isinstance(x, Parameter) and dtypes.is_float(x.dtype)
            ]
            self._revision = revision.count
        return self._tensors

    def kept_if_void(self, step: Callable[[], Measured]) -> Measured:
        """Run `step`. If its batch turns out to have no real label, put the statistics back."""
        if self._is_first_step and any(True for _ in awaited_in(self.model)):
            measured = self._kept_by_journal(step)
        elif self._is_first_step or self._counts_labels:
            measured = self._kept_by_snapshot(step)
        else:
            measured = step()
        self._is_first_step = False
        self._counts_labels |= bool(measured.terms)
        return measured

    def _kept_by_snapshot(self, step: Callable[[], Measured]) -> Measured:
        before = [(tensor, tensor.array) for tensor in self.tensors()]
        measured = step()
        if measured.is_void:
            for tensor, array in before:
                tensor.array = array
        return measured

    def _kept_by_journal(self, step: Callable[[], Measured]) -> Measured:
        """For a step that creates them. Not for all, since no weight is then updated in place."""
        with _PartialUndo() as journal:
            measured = step()
        if measured.is_void:
            journal.put_back(self.tensors())
        return measured

    def average_over(self, world: World) -> None:
        """Each rank has seen only its own examples."""
        if world.size > 1:
            own = self.tensors()
            for tensor, arrays in zip(own, zip(*world.gather([x.numpy() for x in own]))):
                tensor.data = np.mean(arrays, 0, np.float64)


class _PartialUndo(Journal):
    def put_back(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if undo := self._undo.get(id(tensor)):
                undo()
