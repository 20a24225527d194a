"""Pooling over regions of interest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor, sizes_of
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.arithmetic import maximum
from singa_lite.ops.axes import filled, positions
from singa_lite.ops.checks import CheckBounds
from singa_lite.ops.logic import where
from singa_lite.ops.normalization import widened
from singa_lite.ops.rearranging import moveaxis
from singa_lite.ops.sampling import clamped, linear_taps, sampled, weighted_pixels
from singa_lite.ops.shapes import cat, stack

__all__ = ["RoiAlign", "roi_align"]


@dataclass(frozen=True)
class RoiAlign(Composite, cached=True):
    """Each box of an image, cut into bins that pool a few samples each. See `roi_align`."""

    output_size: tuple[int, int]
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    aligned: bool = False
    mode: str = "avg"

    def forward(self, x: Tensor, boxes: Tensor, batch_indices: Tensor) -> Tensor:
        if self.mode not in ("avg", "max") or self.sampling_ratio < 0:
            raise ArgumentError("needs a mode of 'avg' or 'max', and a sampling_ratio from 0 up.")
        if x.ndim != 4 or batch_indices.ndim != 1 or boxes.held.shape != (batch_indices.size, 4):
            raise ShapeError(
                "needs images (N, C, H, W), boxes (R, 4) and batch indices (R,), but got "
                f"{x.shape}, {boxes.shape} and {batch_indices.shape}."
            )
        if not boxes.held.size:
            return filled(0, x, (0, x.shape[1], *self.output_size))
        corners = widened(boxes) * self.spatial_scale - (0.5 if self.aligned else 0)
        starts, ends = corners[:, 1::-1], corners[:, :1:-1]  # Down first, and then across.
        extents = ends - starts if self.aligned else maximum(ends - starts, 1)
        steps = extents / Tensor(list(self.output_size))
        images = CheckBounds(0, x.shape[0], "RoiAlign needs batch indices")(batch_indices)
        if self.sampling_ratio:
            return self._pooled(x, [self.sampling_ratio] * 2, images, starts, steps)
        # A bin takes about one sample for each pixel. Boxes that agree on how many go together.
        counts, kinds = np.unique(np.ceil(steps.numpy()).astype(int), axis=0, return_inverse=True)
        members = [np.flatnonzero(kinds == kind) for kind in range(len(counts))]
        parts = [
            self._pooled(x, count, images[chosen], starts[chosen], steps[chosen])
            for count, chosen in zip(counts.tolist(), members)
        ]
        return cat(parts)[np.argsort(np.concatenate(members))]

    def _pooled(
        self, x: Tensor, counts: Sequence[int], images: Tensor, starts: Tensor, steps: Tensor
    ) -> Tensor:
        """The boxes whose bins take `counts` samples down and across. `steps` are bins' sizes."""
        bins = self.output_size
        if min(counts) < 1:
            return filled(0, x, (images.shape[0], x.shape[1], *bins))
        each = (images.shape[0], 1, 1, 1, 1)  # The box, its bin's two axes and the sample's two.
        taps = []
        for a, (length, count) in enumerate(zip(x.shape[2:], counts)):
            within = (positions(count, 3 + a, 5).astype(steps.dtype) + 0.5) / count
            offsets = positions(bins[a], 1 + a, 5) + within
            at = starts[:, a].reshape(each) + offsets * steps[:, a].reshape(each)
            near = (at >= -1) & (at <= length)
            inside = linear_taps(clamped(at, 0, length - 1))
            taps.append([(pixel, where(near, weight, 0)) for pixel, weight in inside])
        if self.mode == "max":
            y = stack(weighted_pixels(x, images.reshape(each), taps)).max((0, 4, 5))
        else:
            y = sampled(x, images.reshape(each), taps).mean((3, 4))
        return moveaxis(y.astype(x.dtype), -1, 1)


def roi_align(
    x: ArrayLike,
    boxes: ArrayLike,
    batch_indices: ArrayLike,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
    mode: str = "avg",
) -> Tensor:
    """Pool boxes (R, 4) of the images x[batch_indices] to (R, C, *output_size), as Mask R-CNN does.

    A box is (left, top, right, bottom), and times `spatial_scale` it is in pixels. `aligned` puts
    a pixel's centre at 0.5. A bin averages `sampling_ratio` samples each way. For 0 it takes about
    one per pixel, and then reads the boxes' values, which graph mode cannot compile. As in ONNX,
    `mode="max"` takes the largest weighted pixel of any sample.
    """
    sizes = sizes_of([output_size])
    if len(sizes) not in (1, 2):
        raise ArgumentError(f"roi_align needs one output size or two, but got {output_size}.")
    op = RoiAlign((sizes[0], sizes[-1]), spatial_scale, sampling_ratio, aligned, mode)
    return op(x, boxes, batch_indices)
