"""Transforms that change each pixel where it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from singa_lite.backend import NumpyArray
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.images.transform import Range, Transform, around, happens
from singa_lite.samplers import random_stream

__all__ = ["ColorJitter", "Normalize", "RandomGrayscale"]

_LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(3, 1, 1)
"""How bright red, green and blue look, by ITU-R BT.601."""


def _grey(image: NumpyArray) -> NumpyArray:
    if len(image) not in (1, 3):
        raise ShapeError(f"Changing colours needs 1 or 3 channels, but got {image.shape}.")
    return image if len(image) == 1 else (image * _LUMA).sum(0, keepdims=True)


def _away_from(base: NumpyArray | float, image: NumpyArray, factor: float) -> NumpyArray:
    return np.clip(base + factor * (image - base), 0, 1)


def _brightened(image: NumpyArray, factor: float) -> NumpyArray:
    return _away_from(0, image, factor)


def _contrasted(image: NumpyArray, factor: float) -> NumpyArray:
    return _away_from(_grey(image).mean(), image, factor)


def _saturated(image: NumpyArray, factor: float) -> NumpyArray:
    return _away_from(_grey(image), image, factor)


def _hue_turned(image: NumpyArray, turns: float) -> NumpyArray:
    """HSV's hue goes round in six steps: red, yellow, green, cyan, blue and magenta."""
    if _grey(image) is image:
        return image
    (red, green, blue), value = image, image.max(0)
    chroma = value - image.min(0)
    sectors = [green - blue, blue - red + 2 * chroma, red - green + 4 * chroma]
    hue = np.choose(image.argmax(0), sectors) / np.where(chroma == 0, 1, chroma) + 6 * turns
    phase = (hue + np.array([5, 3, 1], np.float32).reshape(3, 1, 1)) % 6
    turned: NumpyArray = value - chroma * np.clip(np.minimum(phase, 4 - phase), 0, 1)
    return turned


def _factors(spread: float | Range) -> Range:
    low, high = around(1, spread)
    return max(low, 0), high


@dataclass(frozen=True)
class ColorJitter(Transform):
    """Scales the first three by random factors within that distance of 1, or within a range.

    `hue` shifts by up to that share of the colour circle, at most 0.5. The order is random too.
    It needs values from 0 to 1, so it comes before Normalize.
    """

    brightness: float | Range = 0.0
    contrast: float | Range = 0.0
    saturation: float | Range = 0.0
    hue: float | Range = 0.0

    def apply(self, image: NumpyArray) -> NumpyArray:
        changes: list[tuple[Callable[[NumpyArray, float], NumpyArray], Range]] = [
            (_brightened, _factors(self.brightness)),
            (_contrasted, _factors(self.contrast)),
            (_saturated, _factors(self.saturation)),
        ]
        changes = [(change, factors) for change, factors in changes if factors != (1, 1)]
        if self.hue:
            changes.append((_hue_turned, around(0, self.hue)))
        stream = random_stream()
        for i in stream.permutation(len(changes)):
            change, (low, high) = changes[i]
            image = change(image, float(stream.uniform(low, high)))
        return image


@dataclass(frozen=True)
class RandomGrayscale(Transform):
    """With probability `p`, every channel becomes the image's grey."""

    p: float = 0.1

    def apply(self, image: NumpyArray) -> NumpyArray:
        return _grey(image).repeat(len(image), 0) if happens(self.p) else image


@dataclass(frozen=True)
class Normalize(Transform):
    """(image - mean) / std, with a number for each channel or one for all."""

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def apply(self, image: NumpyArray) -> NumpyArray:
        mean, std = (np.array(x, np.float32).reshape(-1, 1, 1) for x in (self.mean, self.std))
        if {len(mean), len(std)} - {1, len(image)}:
            raise ShapeError(f"{self} does not fit the {len(image)} channels of {image.shape}.")
        if not std.all():
            raise ArgumentError(f"{self} would divide by zero.")
        return (image - mean) / std
