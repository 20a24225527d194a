"""Reading images between their pixels. The gradient reaches both the image and the coordinates."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onnx_io.errors import ModelError
from onnx_io.operators.axes import filled, moved_axis, positions
from onnx_io.operators.convolution import window_of
from onnx_io.table import Node, reads
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.autograd.normalization import widened

Taps = list[tuple[Tensor, Tensor]]
"""Along one axis, the pixels that each point reads, and their weights."""


def _clamped(x: Tensor, low: float, high: float) -> Tensor:
    """Unlike max and min, it turns NaN into a number that is safe as an index."""
    return ag.where(x > low, ag.where(x < high, x, high), low)


def _nearest(at: Tensor) -> Taps:
    return [(ag.rounde(at), filled(1, at, ()))]


def _linear(at: Tensor) -> Taps:
    below = ag.floor(at.detach())
    return [(below, 1 - (at - below)), (below + 1, at - below)]


def _cubic(at: Tensor) -> Taps:
    """Keys's kernel with a = -0.75."""
    (below, rest), (_, part) = _linear(at)
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (part, rest)]
    weights = (-0.75 * part * rest * rest, *near, -0.75 * rest * part * part)
    return [(below + offset, weight) for offset, weight in enumerate(weights, -1)]


def _zero_outside(taps: Taps, length: int) -> Taps:
    return [(at, ag.where((at >= 0) & (at < length), weight, 0)) for at, weight in taps]


def _terms(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """Weighted pixels (*points, C) of x (N, C, *size), one tensor for each choice of taps.

    `images` says which image each point reads. A tap outside the image reads its edge.
    """
    pixels = moved_axis(x, 1, -1).reshape(len(x) * math.prod(x.shape[2:]), x.shape[1])
    terms = []
    for choice in itertools.product(*taps):
        rows, weight = images, filled(1, x, ())
        for length, (at, factor) in zip(x.shape[2:], choice, strict=True):
            rows = rows * length + _clamped(at.detach(), 0, length - 1).astype(dtypes.int64)
            weight = weight * factor
        terms.append(ag.Gather()(pixels, rows) * weight.unsqueeze(-1))
    return terms


def _sampled(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    first, *rest = _terms(x, images, taps)
    return sum(rest, first).astype(x.dtype)


def _reflected(at: Tensor, low: float, high: float) -> Tensor:
    span = high - low
    return high - abs((at - low) % (2 * span) - span) if span else at * 0


_KERNELS: dict[str, Callable[[Tensor], Taps]] = {
    "nearest": _nearest,
    "linear": _linear,
    "cubic": _cubic,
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
    return moved_axis(_sampled(x, positions(len(x), 0, grid.ndim - 1), taps), -1, 1)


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
        taps.append(_zero_outside(_linear(moved), length))
    columns = moved_axis(_sampled(images, positions(len(images), 0, points), taps), -1, 1)
    if mask is not None:
        columns = columns * mask.reshape(len(images), 1, *window.kernel, *size)
    depth = channels // groups * math.prod(window.kernel)
    y = w.reshape(groups, -1, depth) @ columns.reshape(batch, groups, depth, math.prod(size))
    y = y.reshape(batch, len(w), *size)
    return y if b is None else y + b.reshape(-1, *[1] * rank)


@reads("RoiAlign")
def read_roi_align(node: Node, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
    bins = node["output_height"], node["output_width"]
    if not len(rois):
        return filled(0, x, (0, x.shape[1], *bins))
    centred = node["coordinate_transformation_mode"] == "half_pixel"
    corners = widened(rois) * node["spatial_scale"] - (0.5 if centred else 0)
    starts, extents = corners[:, 1::-1], corners[:, :1:-1] - corners[:, 1::-1]
    steps = (extents if centred else ag.maximum(extents, 1)) / Tensor(list(bins))
    images = ag.CheckBounds(0, len(x), "RoiAlign needs batch indices")(images)
    pooled = partial(_aligned_bins, node, x, bins)
    if node["sampling_ratio"]:
        return pooled([node["sampling_ratio"]] * 2, images, starts, steps)
    # A bin takes about one sample for each pixel. Regions that agree on how many go together.
    counts, kinds = np.unique(np.ceil(steps.numpy()).astype(int), axis=0, return_inverse=True)
    members = [np.flatnonzero(kinds == kind) for kind in range(len(counts))]
    parts = [pooled(n, images[i], starts[i], steps[i]) for n, i in zip(counts.tolist(), members)]
    return ag.cat(parts)[np.argsort(np.concatenate(members))]


def _aligned_bins(
    node: Node,
    x: Tensor,
    bins: tuple[int, int],
    counts: Sequence[int],
    images: Tensor,
    starts: Tensor,
    steps: Tensor,
) -> Tensor:
    if min(counts) < 1:
        return filled(0, x, (len(images), x.shape[1], *bins))
    each = (len(images), 1, 1, 1, 1)  # The other axes are the bin's two and the sample's two.
    taps = []
    for a, (length, count) in enumerate(zip(x.shape[2:], counts)):
        within = (positions(count, 3 + a, 5).astype(steps.dtype) + 0.5) / count
        offsets = positions(bins[a], 1 + a, 5) + within
        at = starts[:, a].reshape(each) + offsets * steps[:, a].reshape(each)
        near = (at >= -1) & (at <= length)
        taps.append([(i, ag.where(near, w, 0)) for i, w in _linear(_clamped(at, 0, length - 1))])
    if node["mode"] == "max":  # ONNX takes the largest weighted pixel, not the largest sample.
        y = ag.stack(_terms(x, images.reshape(each), taps)).max((0, 4, 5))
    else:
        y = _sampled(x, images.reshape(each), taps).mean((3, 4))
    return moved_axis(y.astype(x.dtype), -1, 1)


@reads("MaxRoiPool")
def read_max_roi_pool(node: Node, x: Tensor, rois: Tensor) -> Tensor:
    regions, (rows, columns) = rois.numpy(), node["pooled_shape"]
    zeros = filled(0, x, (len(regions), x.shape[1], rows, columns))
    scaled = regions[:, 1:] * np.float32(node["spatial_scale"])
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).tolist()
    cells = []
    for image, (left, top, right, bottom) in zip(regions[:, 0].astype(int), corners):
        for down, across in itertools.product(
            _bins(top, bottom, rows), _bins(left, right, columns)
        ):
            cell = x[image, :, down, across]
            cells.append(cell.max((1, 2)) if cell.size else zeros[0, :, 0, 0])
    return (
        moved_axis(ag.stack(cells).reshape(len(zeros), rows, columns, -1), -1, 1)
        if cells
        else zeros
    )


def _bins(first: int, last: int, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
    bounds = np.maximum(first + np.array([np.floor(edges[:-1]), np.ceil(edges[1:])], int), 0)
    return [slice(start, end) for start, end in bounds.T.tolist()]
