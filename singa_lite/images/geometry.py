"""Transforms that move pixels: resizing, cropping, flipping, rotating and erasing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from singa_lite.backend import NumpyArray
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.images.transform import Range, Transform, around, happens
from singa_lite.ops.window_arguments import Sizes, per_axis
from singa_lite.samplers import random_stream

__all__ = [
    "CenterCrop", "RandomCrop", "RandomErasing", "RandomHorizontalFlip", "RandomResizedCrop",
    "RandomRotation", "RandomVerticalFlip", "Resize",
]  # fmt: skip

Interpolation = Literal["nearest", "bilinear", "bicubic"]

_ATTEMPTS = 10
"""How many random boxes are tried, until one fits into the image."""


def _resampling(name: Interpolation) -> Image.Resampling:
    if name not in ("nearest", "bilinear", "bicubic"):
        raise ArgumentError(f"interpolation is 'nearest', 'bilinear' or 'bicubic', not {name!r}.")
    return Image.Resampling[name.upper()]


def _by_channel(image: NumpyArray, function: Callable[[Image.Image], Image.Image]) -> NumpyArray:
    """Pillow holds floats only as images of one channel."""
    return np.stack([np.asarray(function(Image.fromarray(plane))) for plane in image])


def _resized(image: NumpyArray, size: Sequence[int], interpolation: Interpolation) -> NumpyArray:
    (height, width), resampling = size, _resampling(interpolation)
    return _by_channel(image, lambda plane: plane.resize((width, height), resampling))


def _centre(image: NumpyArray, height: int, width: int) -> NumpyArray:
    top, left = round((image.shape[1] - height) / 2), round((image.shape[2] - width) / 2)
    return image[:, top : top + height, left : left + width]


def _anywhere(image: NumpyArray, height: int, width: int) -> NumpyArray:
    """A view of that size, at a random place."""
    top, left = random_stream().integers([image.shape[1] - height + 1, image.shape[2] - width + 1])
    return image[:, top : top + height, left : left + width]


def _random_box(image: NumpyArray, scale: Range, ratio: Range) -> tuple[int, int] | None:
    """A height and width, with a share of the area in `scale` and width / height in `ratio`."""
    stream, (_, rows, columns) = random_stream(), image.shape
    for _ in range(_ATTEMPTS):
        area = rows * columns * stream.uniform(*scale)
        aspect = math.exp(stream.uniform(*np.log(ratio)))
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            return height, width
    return None


@dataclass(frozen=True)
class Resize(Transform):
    """To `size` (height, width). One number is for the shorter side, and keeps the proportions."""

    size: Sizes
    interpolation: Interpolation = "bilinear"

    def apply(self, image: NumpyArray) -> NumpyArray:
        size = per_axis("size", self.size, 2)
        if np.size(self.size) == 1:
            size = tuple(size[0] * n // min(image.shape[1:]) for n in image.shape[1:])
        return _resized(image, size, self.interpolation)


@dataclass(frozen=True)
class CenterCrop(Transform):
    """The middle `size` (height, width), or a square. A smaller image is padded with zeros."""

    size: Sizes

    def apply(self, image: NumpyArray) -> NumpyArray:
        size = per_axis("size", self.size, 2)
        lacking = [max(wanted - n, 0) for wanted, n in zip(size, image.shape[1:])]
        if any(lacking):
            image = np.pad(image, [(0, 0), *[(n // 2, n - n // 2) for n in lacking]])
        return _centre(image, *size)


@dataclass(frozen=True)
class RandomCrop(Transform):
    """A part of `size` from a random place, after `padding` each side by a mode of `np.pad`."""

    size: Sizes
    padding: int = 0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"

    def apply(self, image: NumpyArray) -> NumpyArray:
        height, width = per_axis("size", self.size, 2)
        if self.padding:
            image = np.pad(image, [(0, 0), *[(self.padding, self.padding)] * 2], self.padding_mode)
        if height > image.shape[1] or width > image.shape[2]:
            raise ShapeError(
                f"RandomCrop cannot take {self.size} from {image.shape}. Resize first."
            )
        return _anywhere(image, height, width)


@dataclass(frozen=True)
class RandomResizedCrop(Transform):
    """A random part, resized to `size`. `scale` bounds its share of the area, `ratio` its shape."""

    size: Sizes
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"

    def apply(self, image: NumpyArray) -> NumpyArray:
        if box := _random_box(image, self.scale, self.ratio):
            part = _anywhere(image, *box)
        else:  # The largest part of an allowed shape.
            (_, rows, columns), (narrowest, widest) = image.shape, self.ratio
            height, width = (
                min(rows, round(columns / narrowest)),
                min(columns, round(rows * widest)),
            )
            part = _centre(image, max(height, 1), max(width, 1))
        return _resized(part, per_axis("size", self.size, 2), self.interpolation)


@dataclass(frozen=True)
class RandomHorizontalFlip(Transform):
    """Swaps left and right, with probability `p`."""

    p: float = 0.5

    def apply(self, image: NumpyArray) -> NumpyArray:
        return image[:, :, ::-1] if happens(self.p) else image


@dataclass(frozen=True)
class RandomVerticalFlip(Transform):
    """Swaps top and bottom, with probability `p`."""

    p: float = 0.5

    def apply(self, image: NumpyArray) -> NumpyArray:
        return image[:, ::-1] if happens(self.p) else image


@dataclass(frozen=True)
class RandomRotation(Transform):
    """By up to `degrees` either way, or anticlockwise within a range. The corners get `fill`."""

    degrees: float | Range
    interpolation: Interpolation = "nearest"
    fill: float = 0.0

    def apply(self, image: NumpyArray) -> NumpyArray:
        angle = random_stream().uniform(*around(0, self.degrees))
        resampling = _resampling(self.interpolation)
        return _by_channel(image, lambda x: x.rotate(angle, resampling, fillcolor=self.fill))


@dataclass(frozen=True)
class RandomErasing(Transform):
    """With probability `p`, sets a box to `value`. See RandomResizedCrop for the other two."""

    p: float = 0.5
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: float = 0.0

    def apply(self, image: NumpyArray) -> NumpyArray:
        if happens(self.p) and (box := _random_box(image, self.scale, self.ratio)):
            image = image.copy()
            _anywhere(image, *box)[...] = self.value
        return image
