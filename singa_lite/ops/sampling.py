"""Reading images between their pixels. The gradient reaches both the image and the coordinates.

Along one axis, a point reads a few pixels, its taps. With linear weights, the point 2.25 has the
taps (2, 0.75) and (3, 0.25). In an image, it reads every combination of its axes' taps.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from singa_lite import dtypes
from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.axes import filled, positions
from singa_lite.ops.indexing import Gather
from singa_lite.ops.logic import where
from singa_lite.ops.normalization import widened
from singa_lite.ops.rearranging import moveaxis
from singa_lite.ops.unary import floor, rounde

__all__ = ["GridSample", "grid_sample"]

Taps = list[tuple[Tensor, Tensor]]
"""Along one axis, the pixels that each point reads, and their weights."""


def clamped(x: Tensor, low: float, high: float) -> Tensor:
    """Unlike max and min, it turns NaN into a number that is safe as an index."""
    return where(x > low, where(x < high, x, high), low)


def _nearest_taps(at: Tensor) -> Taps:
    return [(rounde(at), filled(1, at, ()))]


def linear_taps(at: Tensor) -> Taps:
    below = floor(at.detach())
    return [(below, 1 - (at - below)), (below + 1, at - below)]


def _cubic_taps(at: Tensor) -> Taps:
    """Keys's kernel with a = -0.75."""
    (below, rest), (_, part) = linear_taps(at)
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (part, rest)]
    weights = (-0.75 * part * rest * rest, *near, -0.75 * rest * part * part)
    return [(below + offset, weight) for offset, weight in enumerate(weights, -1)]


def zero_outside(taps: Taps, length: int) -> Taps:
    return [(at, where((at >= 0) & (at < length), weight, 0)) for at, weight in taps]


def weighted_pixels(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """Weighted pixels (*points, C) of x (N, C, *size), one tensor for each choice of taps.

    `images` says which image each point reads. A tap outside the image reads its edge.
    """
    pixels = moveaxis(x, 1, -1).reshape(x.shape[0] * math.prod(x.shape[2:]), x.shape[1])
    terms = []
    for choice in itertools.product(*taps):
        rows, weight = images, filled(1, x, ())
        for length, (at, factor) in zip(x.shape[2:], choice, strict=True):
            rows = rows * length + clamped(at.detach(), 0, length - 1).astype(dtypes.int64)
            weight = weight * factor
        terms.append(Gather()(pixels, rows) * weight.unsqueeze(-1))
    return terms


def sampled(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    first, *rest = weighted_pixels(x, images, taps)
    return sum(rest, first).astype(x.dtype)


def _reflected(at: Tensor, low: float, span: int) -> Tensor:
    return span - abs((at - low) % (2 * span) - span) + low if span else at * 0


_KERNELS: dict[str, Callable[[Tensor], Taps]] = {
    "nearest": _nearest_taps,
    "linear": linear_taps,
    "cubic": _cubic_taps,
}


@dataclass(frozen=True)
class GridSample(Composite, cached=True):
    """Images (N, C, *size) read at the points of a grid (N, *points, rank). See `grid_sample`."""

    mode: str = "linear"
    padding_mode: str = "zeros"
    align_corners: bool = False

    def forward(self, x: Tensor, grid: Tensor) -> Tensor:
        if self.mode not in _KERNELS or self.padding_mode not in ("zeros", "border", "reflection"):
            raise ArgumentError(
                "needs a mode of 'nearest', 'linear' or 'cubic', and a padding_mode of 'zeros', "
                "'border' or 'reflection'."
            )
        if not (x.ndim == grid.ndim > 2 and grid.shape[-1] == x.ndim - 2):
            raise ShapeError(f"needs a grid (N, *points, rank) for {x.shape}, not {grid.shape}.")
        if x.held.shape[0] != grid.held.shape[0]:
            raise ShapeError(f"needs a grid for each image of {x.shape}, but got {grid.shape}.")
        # The grid lists the last axis first.
        taps = [self._taps(widened(grid)[..., -1 - a], n) for a, n in enumerate(x.shape[2:])]
        return moveaxis(sampled(x, positions(x.shape[0], 0, grid.ndim - 1), taps), -1, 1)

    def _taps(self, coordinates: Tensor, length: int) -> Taps:
        margin = 0 if self.align_corners else 0.5
        span = length - 1 if self.align_corners else length
        taps = _KERNELS[self.mode]((coordinates + 1) / 2 * span - margin)
        if self.padding_mode == "reflection":
            return [(_reflected(at, -margin, span), weight) for at, weight in taps]
        return zero_outside(taps, length) if self.padding_mode == "zeros" else taps


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Read images x (N, C, H, W) at grid (N, h, w, 2) to give (N, C, h, w), as PyTorch does.

    A point is (across, down), each from -1 to 1 over the image. Other ranks work alike. `mode` is
    "nearest", "linear" ("bilinear") or "cubic" ("bicubic"). Outside the image, `padding_mode` gives
    "zeros", the "border" or a "reflection".
    """
    return GridSample(mode.removeprefix("bi"), padding_mode, align_corners)(x, grid)
