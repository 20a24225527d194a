"""Shapes, indexing and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_io.table import Mapping, Node, add, reads, setting, writes
from singa_lite import Tensor, backend
from singa_lite import autograd as ag

if TYPE_CHECKING:
    from onnx_io.exporting.builder import Builder

add(
    Mapping(ag.Concat, "Concat"),
    Mapping(ag.Flatten, "Flatten"),
    Mapping(ag.Gather, "Gather"),
    Mapping(ag.NonZero, "NonZero"),
    Mapping(ag.Reshape, "Reshape", since=5, as_inputs={"shape": 1}),
    Mapping(ag.BroadcastTo, "Expand", as_inputs={"shape": 1}),
    Mapping(ag.Arange, "Range", as_inputs={"start": 0, "limit": 1, "delta": 2}),
    Mapping(ag.ShapeOf, "Shape"),
    Mapping(ag.Squeeze, "Squeeze"),
    Mapping(ag.Squeeze, "Squeeze", since=13, as_inputs={"axes": 1}),
    Mapping(ag.Unsqueeze, "Unsqueeze"),
    Mapping(ag.Unsqueeze, "Unsqueeze", since=13, as_inputs={"axes": 1}),
    Mapping(ag.Transpose, "Transpose"),
    Mapping(ag.Split, "Split", since=13, as_inputs={"sizes": 1}),
    Mapping(ag.Slice, "Slice", since=10, as_inputs={"starts": 1, "ends": 2, "axes": 3, "steps": 4}),
)


@reads("Expand")
def read_expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(backend.broadcast_shapes(x.shape, setting(shape)))


@reads("Shape")
def read_shape(node: Node, x: Tensor) -> Tensor:
    return ag.ShapeOf()(x)[node["start"] : node["end"]]


@reads("Slice", since=10)
def read_slice(node: Node, x: Tensor, *bounds: Tensor | None) -> Tensor:
    return ag.slice(x, *map(setting, bounds))


@writes(ag.Slice, since=10)
def write_slice(builder: Builder, op: ag.Slice, x: str) -> str:
    if not op.axes:
        return builder.node("Identity", x)
    return builder.node("Slice", x, *map(builder.setting, (op.starts, op.ends, op.axes, op.steps)))


@writes(ag.Transpose)
def write_transpose(builder: Builder, op: ag.Transpose, x: str) -> str:
    return builder.node("Transpose", x, perm=op.perm and [axis % len(op.perm) for axis in op.perm])


@reads("Split", since=13)
def read_split(node: Node, x: Tensor, sizes: Tensor | None = None) -> Sequence[Tensor]:
    length, count = x.shape[node["axis"]], node.output_count
    most = -(-length // count)
    return x.split(
        setting(sizes) or [*[most] * (count - 1), length - most * (count - 1)], node["axis"]
    )


@reads("Pad", since=11)
def read_pad(
    node: Node, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    widths = np.zeros((2, x.ndim), np.int64)
    widths[:, setting(axes) or slice(None)] = pads.numpy().reshape(2, -1)
    return ag.pad(x, node["mode"], widths.ravel().tolist(), 0 if value is None else value.item())


@writes(ag.Pad, since=11)
def write_pad(builder: Builder, op: ag.Pad, x: str) -> str:
    if op.mode == "constant":
        value = builder.constant(np.array(op.value, builder.dtype(x)))
        return builder.node("Pad", x, builder.setting(op.pads), value)
    if any(op.removed):  # Runtimes disagree on whether a crop comes before the padding.
        x = builder.node("Pad", x, builder.setting([-width for width in op.removed]))
    lengths = np.add(builder.inputs[0].shape * 2, np.negative(op.removed))
    if op.mode == "reflect" and any(op.added >= lengths):  # onnxruntime reflects only once.
        return builder.name_of(
            _reflected(ag.Pad(tuple(-n for n in op.removed))(builder.inputs[0]), op)
        )
    return builder.node("Pad", x, builder.setting(op.added), mode=op.mode)


def _reflected(x: Tensor, op: ag.Pad) -> Tensor:
    for axis, (before, after) in op.widened_axes():
        period = ag.maximum(2 * x.shape[axis] - 2, 1)
        positions = ag.Arange(-before, x.shape[axis] + after)() % period
        x = ag.gather(x, axis, ag.minimum(positions, period - positions))
    return x


@writes(ag.CheckBounds)
def write_check_bounds(builder: Builder, op: ag.CheckBounds, indices: str) -> Any:
    indices = builder.apply(ag.Cast(np.dtype(np.int64)), indices)
    return builder.node("Mod", indices, builder.setting(op.high)) if op.low else indices
