"""Layers that rearrange, pad or join tensors."""

from collections.abc import Sequence

from singa_lite import autograd
from singa_lite.autograd import Tensor
from singa_lite.layer.base import Layer
from singa_lite.ops.padding import PadMode

__all__ = ["Add", "Cat", "Flatten", "Identity", "Pad", "PixelShuffle", "Reshape", "Upsample"]


class Flatten(Layer):
    """To 2-D: the axes before `axis` become the rows, and the rest the columns."""

    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.flatten(x, self.axis)


class Reshape(Layer):
    """Called with `(x, shape)`, where 0 keeps a size and -1 infers one."""

    def forward(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return autograd.reshape(x, shape)


class Cat(Layer):
    """Joins a list of tensors along `axis`."""

    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, xs: Sequence[Tensor]) -> Tensor:
        return autograd.cat(xs, self.axis)


class Add(Layer):
    """a + b."""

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


class Upsample(Layer):
    """Resize the spatial axes of (N, C, *size). See `autograd.interpolate`."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, align_corners

    def forward(self, x: Tensor) -> Tensor:
        return autograd.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class PixelShuffle(Layer):
    """(N, C * factor * factor, H, W) to (N, C, H * factor, W * factor)."""

    def __init__(self, factor: int) -> None:
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return autograd.depth_to_space(x, self.factor, "CRD")


class Identity(Layer):
    """Gives its input back, which is a way to take a layer out of a model."""

    def forward(self, x: Tensor) -> Tensor:
        return x
