"""Layers that rearrange, pad or join tensors."""

from collections.abc import Sequence

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.autograd.padding import PadMode
from singa_lite.layer.base import Layer

__all__ = ["Add", "Cat", "Flatten", "Pad", "Reshape"]


class Flatten(Layer):
    """To 2-D: the axes before `axis` become the rows, and the rest the columns."""

    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.flatten(x, self.axis)


class Reshape(Layer):
    def forward(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return autograd.reshape(x, shape)


class Cat(Layer):
    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, xs: Sequence[Tensor]) -> Tensor:
        return autograd.cat(xs, self.axis)


class Add(Layer):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class Pad(Layer):
    """Pad the last `len(pads) / 2` axes: all leading widths, then all trailing ones."""

    def __init__(self, pads: Sequence[int], mode: PadMode = "constant", value: float = 0.0) -> None:
        self.pads, self.mode, self.value = tuple(pads), mode, value

    def forward(self, x: Tensor) -> Tensor:
        half = len(self.pads) // 2
        untouched = (0,) * (x.ndim - half)
        pads = (*untouched, *self.pads[:half], *untouched, *self.pads[half:])
        return autograd.pad(x, self.mode, pads, self.value)
