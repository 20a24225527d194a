"""What an optimizer remembers between steps."""

from functools import partial

from singa_lite import dtypes, tensor
from singa_lite.autograd import Tensor, where
from singa_lite.core.context import context
from singa_lite.core.tracer import untraced
from singa_lite.layer import Layer

__all__ = ["Slots"]


class Slots:
    """One parameter's optimizer state. A slot comes into being, as zeros, when first asked for."""

    __slots__ = ("tensors",)

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def get(self, name: str, like: Tensor) -> Tensor:
        """The slot `name`, with the shape and dtype of `like`."""
        if name not in self.tensors:
            with untraced():
                self.tensors[name] = tensor.zeros_like(like)
        return self.tensors[name]

    def restore(self, name: str, value: Tensor) -> None:
        """Set a slot from a checkpoint. A transaction that fails removes one that is new."""
        if name not in self.tensors and (journal := context.journal) is not None:
            journal.on_undo((id(self), name), partial(self.tensors.pop, name))
        self.get(name, value).assign(value)

    def counter(self, name: str) -> Tensor:
        """The 0-d float64 slot `name`."""
        like = self.tensors.get(name)
        return self.get(name, tensor.zeros((), dtypes.float64) if like is None else like)


class TentativeSlots(Slots):
    """A parameter's slots, for an update that may turn out not to be due."""

    __slots__ = ("before",)

    def __init__(self, slots: Slots) -> None:
        self.tensors = slots.tensors
        self.before: dict[str, Tensor] = {}

    def get(self, name: str, like: Tensor) -> Tensor:
        slot = super().get(name, like)
        if name not in self.before:  # A new slot is read too: a plan also serves later steps.
            self.before[name] = Tensor(slot)
        return slot

    def keep_if(self, condition: Tensor) -> None:
        for name, before in self.before.items():
            self.tensors[name].assign(where(condition, self.tensors[name], before))


class Memory:
    """Each parameter's slots, and the model that its name comes from."""

    __slots__ = ("model", "slots")

    def __init__(self) -> None:
        self.slots: dict[Tensor, Slots] = {}
        self.model: Layer | None = None

    def __getitem__(self, parameter: Tensor) -> Slots:
        return self.slots.setdefault(parameter, Slots())
