"""What an optimizer remembers between steps."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from singa_lite import dtypes, tensor
from singa_lite.autograd import Tensor
from singa_lite.ir.trace import untraced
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

    def counter(self, name: str) -> Tensor:
        """The 0-d float64 slot `name`."""
        if name not in self.tensors:
            return self.get(name, tensor.zeros((), dtypes.float64))
        return self.tensors[name]


class Memory:
    """Opaque to graph mode's guards, which would take a new slot for a changed setting."""

    __slots__ = ("model", "names", "slots")

    def __init__(self) -> None:
        self.slots: dict[Tensor, Slots] = {}
        self.model: Layer | None = None
        self.names: dict[Tensor, str] = {}

    def __getitem__(self, parameter: Tensor) -> Slots:
        return self.slots.setdefault(parameter, Slots())

    @contextmanager
    def whole_or_not_at_all(self, parameters: Collection[Tensor], count: Tensor) -> Iterator[None]:
        """On an exception, such as Ctrl-C, the parameters, their slots and the count go back."""

        def written() -> list[Tensor]:
            return [count, *parameters, *[t for p in parameters for t in self[p].tensors.values()]]

        before = {t: t.held for t in written()}  # Not `array`, which a trace would note as a read.
        try:
            yield
        except (Exception, KeyboardInterrupt):  # GeneratorExit could come long afterwards.
            for t in written():
                t.held, t.lent = before.get(t, np.zeros(t.shape, t.dtype)), True
            raise
