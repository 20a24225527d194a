"""Pooling over regions of interest."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from onnx_io.operators.axes import filled, moved_axis, positions
from onnx_io.operators.sampling import clamped, linear_taps, sampled, weighted_pixels
from onnx_io.table import Node, reads
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.ops.normalization import widened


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
        inside = linear_taps(clamped(at, 0, length - 1))
        taps.append([(pixel, ag.where(near, weight, 0)) for pixel, weight in inside])
    if node["mode"] == "max":  # ONNX takes the largest weighted pixel, not the largest sample.
        y = ag.stack(weighted_pixels(x, images.reshape(each), taps)).max((0, 4, 5))
    else:
        y = sampled(x, images.reshape(each), taps).mean((3, 4))
    return moved_axis(y.astype(x.dtype), -1, 1)


@reads("MaxRoiPool")
def read_max_roi_pool(node: Node, x: Tensor, rois: Tensor) -> Tensor:
    regions, (rows, columns) = rois.numpy(), node["pooled_shape"]
    zeros = filled(0, x, (len(regions), x.shape[1], rows, columns))
    scaled = regions[:, 1:] * np.float32(node["spatial_scale"])
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).tolist()
    cells = []
    for image, (left, top, right, bottom) in zip(regions[:, 0].astype(int), corners):
        downs, acrosses = _bins(top, bottom, rows), _bins(left, right, columns)
        for down, across in itertools.product(downs, acrosses):
            cell = x[image, :, down, across]
            cells.append(cell.max((1, 2)) if cell.size else zeros[0, :, 0, 0])
    if not cells:
        return zeros
    return moved_axis(ag.stack(cells).reshape(len(zeros), rows, columns, -1), -1, 1)


def _bins(first: int, last: int, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
    bounds = np.maximum(first + np.array([np.floor(edges[:-1]), np.ceil(edges[1:])], int), 0)
    return [slice(start, end) for start, end in bounds.T.tolist()]
