"""Shapes, indexing and padding."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from onnx_io.builder import Builder
from onnx_io.errors import ModelError
from onnx_io.limits import check_size
from onnx_io.table import (
    Mapping,
    Node,
    add,
    add_readers,
    add_writers,
    integers,
    is_constant,
    reads,
    writes,
)
from singa_lite import Tensor, backend, dtypes, tensor
from singa_lite import autograd as ag
from singa_lite.ops.axes import with_size

add(
    Mapping(ag.Concat, "Concat"),
    Mapping(ag.Flatten, "Flatten"),
    Mapping(ag.NonZero, "NonZero"),
    Mapping(ag.Squeeze, "Squeeze"),
    Mapping(ag.Unsqueeze, "Unsqueeze"),
)
add_readers(Mapping(ag.Transpose, "Transpose"))
add_writers(
    Mapping(ag.Gather, "Gather"),
    Mapping(ag.BroadcastTo, "Expand", as_inputs={"shape": 1}),
    Mapping(ag.ShapeOf, "Shape"),
    Mapping(ag.Squeeze, "Squeeze", since=13, as_inputs={"axes": 1}),
    Mapping(ag.Unsqueeze, "Unsqueeze", since=13, as_inputs={"axes": 1}),
    Mapping(ag.Split, "Split", since=13, as_inputs={"sizes": 1}),
)


@reads("Expand")
def read_expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    sizes = integers(shape)
    backend.broadcast_shapes(x.shape, sizes)  # Only to check: it may settle on a plain number.
    pairs = zip_longest(x.shape[::-1], sizes[::-1], fillvalue=1)
    return x.broadcast_to([own if asked == 1 else asked for own, asked in pairs][::-1])


@reads("Gather")
def read_gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = backend.normalize_axis(node["axis"], x.ndim)
    if dtypes.is_float(x.dtype) and not indices.ndim and is_constant(indices):
        return x[(*[slice(None)] * axis, operator.index(indices))]  # A view, not a copy.
    return ag.gather(x, axis, indices)


@reads("Shape")
def read_shape(node: Node, x: Tensor) -> Tensor:
    shape = ag.ShapeOf()(x)
    return shape[node["start"] : node["end"]] if node["start"] or node["end"] is not None else shape


@reads("Size")
def read_size(node: Node, x: Tensor) -> Tensor:
    return ag.as_tensor(x.size, like=dtypes.int64)


@reads("Reshape", since=5)
def read_reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return ag.Reshape(integers(shape), bool(node["allowzero"]))(x)


@writes(ag.Reshape, since=5)
def write_reshape(builder: Builder, op: ag.Reshape, x: str) -> str:
    """A varying size that stays in place is written as 0, which saves computing it."""
    own = builder.inputs[0].shape
    if backend.same(tuple(op.shape), own):
        return x
    if op.allowzero and 0 in op.shape:
        return builder.node("Reshape", x, builder.setting(op.shape), allowzero=1)
    shape = list(op.shape)
    shape[: len(own)] = [
        0 if isinstance(n, backend.Size) and n is m else n for n, m in zip(shape, own)
    ]
    return builder.node("Reshape", x, builder.setting(shape))


@reads("Squeeze", since=13)
def read_squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return ag.squeeze(x, integers(axes))


@reads("Unsqueeze", since=13)
def read_unsqueeze(node: Node, x: Tensor, axes: Tensor) -> Tensor:
    return ag.unsqueeze(x, integers(axes))


@reads("Slice", since=10)
@reads("Slice")
def read_slice(node: Node, x: Tensor, *bounds: Tensor | None) -> Tensor:
    given: list[Any] = [*map(integers, bounds)] or [node["starts"], node["ends"], node["axes"]]
    starts, ends, axes, steps = (given + [None] * 2)[:4]
    axes = range(len(starts)) if axes is None else axes
    # Python gives nothing for a backward slice that starts before the front; ONNX gives the first.
    starts = [max(start, -x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    return ag.slice(x, starts, ends, axes, steps)


@writes(ag.Slice, since=10)
def write_slice(builder: Builder, op: ag.Slice, x: str) -> str:
    if not op.axes:
        return builder.node("Identity", x)
    return builder.node("Slice", x, *map(builder.setting, (op.starts, op.ends, op.axes, op.steps)))


@writes(ag.Unslice)
def write_unslice(builder: Builder, op: ag.Unslice, _: str) -> str:
    """Slice's gradient, as a scatter into zeros along each axis in turn."""
    x, part = builder.inputs[0], op.part
    for axis, start, end, step in zip(part.axes, part.starts, part.ends, part.steps):
        places = tensor.arange(op.shape[axis])[start:end:step]
        zeros = tensor.zeros(with_size(x.shape, axis % x.ndim, op.shape[axis]), x.dtype)
        x = ag.Scatter(axis)(zeros, places, x)
    return builder.name_of(x)


@writes(ag.Transpose)
def write_transpose(builder: Builder, op: ag.Transpose, x: str) -> str:
    return builder.node("Transpose", x, perm=op.perm and [axis % len(op.perm) for axis in op.perm])


@reads("Split", since=13)
@reads("Split")
def read_split(node: Node, x: Tensor, sizes: Tensor | None = None) -> Sequence[Tensor]:
    length, count = x.shape[node["axis"]], node.output_count
    most = -(-length // count)
    even = [*[most] * (count - 1), length - most * (count - 1)]
    return x.split(node["split"] or integers(sizes) or even, node["axis"])


@reads("Pad", since=2)
def read_pad(
    node: Node,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    given = node["pads"] or integers(pads)
    chosen = range(x.ndim) if axes is None else integers(axes)
    if len(given) != 2 * len(chosen):
        raise ModelError(f"It needs two widths for each of {len(chosen)} axes, but got {given}.")
    widths = [0] * (2 * x.ndim)
    for axis, before, after in zip(chosen, given, given[len(chosen) :]):
        axis = backend.normalize_axis(axis, x.ndim)
        if (
            node["mode"] == "constant"
        ):  # A crop longer than the axis goes on into the other padding.
            excess = min(before + x.shape[axis], 0) - min(after + x.shape[axis], 0)
            before, after = before - excess, after + excess
        widths[axis], widths[x.ndim + axis] = before, after
    edges = zip(x.shape, widths, widths[x.ndim :])
    check_size([n + max(before, 0) + max(after, 0) for n, before, after in edges], x.dtype)
    pad: Callable[..., Tensor] = partial(ag.pad, mode=node["mode"], pads=widths)
    if value is None or not value.size:
        return pad(x, constant="" if x.dtype == object else node["value"] or 0)
    if is_constant(value):
        return pad(x, constant=value.item())
    return ag.where(pad(Tensor(True).broadcast_to(x.shape)), pad(x), value.reshape(()))


@writes(ag.Pad, since=11)
def write_pad(builder: Builder, op: ag.Pad, x: str) -> str:
    if op.mode == "constant":
        value = builder.constant(np.array(op.value, builder.dtype(x)))
        return builder.node("Pad", x, builder.setting(op.pads), value)
    if any(op.removed):  # Runtimes disagree on whether a crop comes before the padding.
        x = builder.node("Pad", x, builder.setting([-width for width in op.removed]))
    lengths = map(operator.sub, builder.inputs[0].shape * 2, op.removed)
    if op.mode == "reflect" and any(map(operator.ge, op.added, lengths)):
        # onnxruntime reflects only once.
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


@writes(ag.Check)
def write_check(builder: Builder, op: ag.Check, x: str, holds: str) -> str:
    """ONNX has no way to raise an error, so a file leaves the check out."""
    return x


@writes(ag.CheckBounds)
def write_check_bounds(builder: Builder, op: ag.CheckBounds, indices: str) -> str:
    """Only its counting back of negative indices can be written."""
    indices = builder.name_of(builder.inputs[0].astype(dtypes.int64))
    return builder.node("Mod", indices, builder.setting(op.high)) if op.low else indices
