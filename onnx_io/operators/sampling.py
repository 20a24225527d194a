"""Reading images between their pixels. The gradient reaches both the image and the coordinates."""

import itertools
import math
from collections.abc import Callable, Sequence

from onnx_io.errors import ModelError
from onnx_io.operators.axes import filled, moved_axis, positions
from onnx_io.operators.convolution import window_of
from onnx_io.table import Node, reads
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.normalization import widened

Taps = list[tuple[Tensor, Tensor]]
"""Along one axis, the pixels that each point reads, and their weights."""


def clamped(x: Tensor, low: float, high: float) -> Tensor:
    """Unlike max and min, it turns NaN into a number that is safe as an index."""
    return ag.where(x > low, ag.where(x < high, x, high), low)


def _nearest_taps(at: Tensor) -> Taps:
    return [(ag.rounde(at), filled(1, at, ()))]


def linear_taps(at: Tensor) -> Taps:
    below = ag.floor(at.detach())
    return [(below, 1 - (at - below)), (below + 1, at - below)]


def _cubic_taps(at: Tensor) -> Taps:
    """Keys's kernel with a = -0.75."""
    (below, rest), (_, part) = linear_taps(at)
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (part, rest)]
    weights = (-0.75 * part * rest * rest, *near, -0.75 * rest * part * part)
    return [(below + offset, weight) for offset, weight in enumerate(weights, -1)]


def _zero_outside(taps: Taps, length: int) -> Taps:
    return [(at, ag.where((at >= 0) & (at < length), weight, 0)) for at, weight in taps]


def weighted_pixels(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """Weighted pixels (*points, C) of x (N, C, *size), one tensor for each choice of taps.

    `images` says which image each point reads. A tap outside the image reads its edge.
    """
    pixels = moved_axis(x, 1, -1).reshape(len(x) * math.prod(x.shape[2:]), x.shape[1])
    terms = []
    for choice in itertools.product(*taps):
        rows, weight = images, filled(1, x, ())
        for length, (at, factor) in zip(x.shape[2:], choice, strict=True):
            rows = rows * length + clamped(at.detach(), 0, length - 1).astype(dtypes.int64)
            weight = weight * factor
        terms.append(ag.Gather()(pixels, rows) * weight.unsqueeze(-1))
    return terms


def sampled(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    first, *rest = weighted_pixels(x, images, taps)
    return sum(rest, first).astype(x.dtype)


def _reflected(at: Tensor, low: float, high: float) -> Tensor:
    span = high - low
    return high - abs((at - low) % (2 * span) - span) if span else at * 0


_KERNELS: dict[str, Callable[[Tensor], Taps]] = {
    "nearest": _nearest_taps,
    "linear": linear_taps,
    "cubic": _cubic_taps,
}


def _grid_taps(node: Node, grid: Tensor, length: int) -> Taps:
    margin = 0 if node["align_corners"] else 0.5
    low, high = -margin, length - 1 + margin
    taps = _KERNELS[node["mode"].removeprefix("bi")]((grid + 1) / 2 * (high - low) + low)
    if node["padding_mode"] == "reflection":
        return [(_reflected(at, low, high), weight) for at, weight in taps]
    return {"zeros": _zero_outside(taps, length), "border": taps}[node["padding_mode"]]


@reads("GridSample")
def read_grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    if not (x.ndim == grid.ndim == grid.shape[-1] + 2 and len(x) == len(grid)):
        raise ModelError(f"A grid of shape {grid.shape} does not fit images of shape {x.shape}.")
    # The grid lists the last axis first.
    taps = [_grid_taps(node, widened(grid)[..., -1 - a], n) for a, n in enumerate(x.shape[2:])]
    return moved_axis(sampled(x, positions(len(x), 0, grid.ndim - 1), taps), -1, 1)


@reads("DeformConv")
def read_deform_conv(
    node: Node,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    window = window_of(node, w.shape[2:], x.shape)
    rank, size = window.rank, window.output_size(x.shape[2:])
    batch, channels, groups = *x.shape[:2], node["group"]
    images = x.reshape(batch * node["offset_group"], -1, *x.shape[2:])
    offsets = widened(offsets).reshape(len(images), *window.kernel, rank, *size)
    points = 1 + 2 * rank  # The axes are the image, the kernel's and the output's.
    taps = []
    for a, length in enumerate(x.shape[2:]):
        within = positions(window.kernel[a], 1 + a, points) * window.dilations[a]
        corner = positions(size[a], 1 + rank + a, points) * window.strides[a] - window.pads[a]
        moved = corner + within + offsets[(slice(None),) * (1 + rank) + (a,)]
        taps.append(_zero_outside(linear_taps(moved), length))
    columns = moved_axis(sampled(images, positions(len(images), 0, points), taps), -1, 1)
    if mask is not None:
        columns = columns * mask.reshape(len(images), 1, *window.kernel, *size)
    depth = channels // groups * math.prod(window.kernel)
    y = w.reshape(groups, -1, depth) @ columns.reshape(batch, groups, depth, math.prod(size))
    y = y.reshape(batch, len(w), *size)
    return y if b is None else y + b.reshape(-1, *[1] * rank)
