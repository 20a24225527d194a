"""Reading images between their pixels."""

import math
from dataclasses import asdict

from onnx_io.builder import Builder
from onnx_io.operators.convolution import window_of
from onnx_io.table import Node, reads, writes
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.ops.axes import positions
from singa_lite.ops.normalization import widened
from singa_lite.ops.rearranging import moveaxis
from singa_lite.ops.sampling import linear_taps, sampled, zero_outside

_MODES = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_MODES_BEFORE_20 = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}


@reads("GridSample")
def read_grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    mode = (_MODES | _MODES_BEFORE_20)[node["mode"]]
    return ag.GridSample(mode, node["padding_mode"], bool(node["align_corners"]))(x, grid)


@writes(ag.GridSample, since=16)
def write_grid_sample(builder: Builder, op: ag.GridSample, x: str, grid: str) -> str | None:
    has_volumes = builder.opset >= 20 and op.mode != "cubic"
    if builder.rank(x) != 4 and not (builder.rank(x) == 5 and has_volumes):
        return None  # onnxruntime has no others.
    names = _MODES if builder.opset >= 20 else _MODES_BEFORE_20
    mode = next(name for name, ours in names.items() if ours == op.mode)
    return builder.node("GridSample", x, grid, **{**asdict(op), "mode": mode})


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
        taps.append(zero_outside(linear_taps(moved), length))
    columns = moveaxis(sampled(images, positions(len(images), 0, points), taps), -1, 1)
    if mask is not None:
        columns = columns * mask.reshape(len(images), 1, *window.kernel, *size)
    depth = channels // groups * math.prod(window.kernel)
    y = w.reshape(groups, -1, depth) @ columns.reshape(batch, groups, depth, math.prod(size))
    y = y.reshape(batch, len(w), *size)
    return y if b is None else y + b.reshape(-1, *[1] * rank)
