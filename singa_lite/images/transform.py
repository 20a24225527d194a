"""What the transforms of an image share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from singa_lite.backend import NumpyArray
from singa_lite.errors import ArgumentError, DTypeError, ShapeError
from singa_lite.samplers import random_stream

__all__ = ["Compose"]

Range = tuple[float, float]


class Transform:
    """A function of one image. It never writes to that, and draws only from `random_stream`."""

    def __call__(self, image: ArrayLike) -> NumpyArray:
        image, name = np.asarray(image), type(self).__name__
        if image.dtype.kind != "f":
            raise DTypeError(
                f"{name} needs floats (channels, height, width) from 0 to 1, but got {image.dtype} "
                f"{image.shape}. Use images.read_image, or divide by 255."
            )
        if image.ndim != 3 or not image.size:
            raise ShapeError(f"{name} needs (channels, height, width), but got {image.shape}.")
        return self.apply(image.astype(np.float32, copy=False))

    def apply(self, image: NumpyArray) -> NumpyArray:
        raise NotImplementedError


@dataclass(frozen=True)
class Compose:
    """Each of `transforms` in turn."""

    transforms: Sequence[Callable[[NumpyArray], NumpyArray]]

    def __call__(self, image: NumpyArray) -> NumpyArray:
        for transform in self.transforms:
            image = transform(image)
        return image


def happens(chance: float) -> bool:
    if not 0 <= chance <= 1:
        raise ArgumentError(f"A probability must be from 0 to 1, but got {chance}.")
    return random_stream().random() < chance


def around(centre: float, spread: float | Range) -> Range:
    """A range, given as one or as the distance to its ends."""
    return (
        (spread[0], spread[1])
        if isinstance(spread, Sequence)
        else (centre - spread, centre + spread)
    )
