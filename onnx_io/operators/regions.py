"""Pooling over regions of interest."""

import itertools

import numpy as np

from onnx_io.builder import Builder
from onnx_io.table import Node, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.axes import filled
from singa_lite.ops.rearranging import moveaxis


@reads("RoiAlign")
def read_roi_align(node: Node, x: Tensor, boxes: Tensor, batch_indices: Tensor) -> Tensor:
    size = node["output_height"], node["output_width"]
    aligned = node["coordinate_transformation_mode"] == "half_pixel"
    op = ag.RoiAlign(size, node["spatial_scale"], node["sampling_ratio"], aligned, node["mode"])
    return op(x, boxes, batch_indices)


@writes(ag.RoiAlign, since=10)
def write_roi_align(builder: Builder, op: ag.RoiAlign, x: str, *_: str) -> str:
    images, boxes, batch_indices = builder.inputs
    placement: str | None = "half_pixel" if op.aligned else "output_half_pixel"
    if builder.opset < 16 and not op.aligned:
        placement = None  # There is no such attribute yet, and no other placement.
    return builder.node(
        "RoiAlign",
        x,
        builder.name_of(boxes.astype(images.dtype)),
        builder.name_of(batch_indices.astype(dtypes.int64)),
        output_height=op.output_size[0],
        output_width=op.output_size[1],
        spatial_scale=op.spatial_scale,
        sampling_ratio=op.sampling_ratio,
        mode=op.mode,
        coordinate_transformation_mode=placement,
    )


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
    return moveaxis(ag.stack(cells).reshape(len(zeros), rows, columns, -1), -1, 1)


def _bins(first: int, last: int, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
    bounds = np.maximum(first + np.array([np.floor(edges[:-1]), np.ceil(edges[1:])], int), 0)
    return [slice(start, end) for start, end in bounds.T.tolist()]
