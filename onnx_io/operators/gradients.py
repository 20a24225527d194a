"""The operators that gradients are made of, which ONNX lacks, spelled in those that it has."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx_io.table import writes
from singa_lite import Tensor, dtypes, tensor
from singa_lite import autograd as ag
from singa_lite.backend import Shape, Window

if TYPE_CHECKING:
    from onnx_io.exporting.builder import Builder


@writes(ag.Scatter)
def write_scatter(builder: Builder, op: ag.Scatter, x: str, *_: str) -> str:
    """ScatterND would need no broadcast, but onnxruntime's threads race on its repeated indices."""
    target, indices, updates = builder.inputs
    axis = op.axis % target.ndim
    shape = _resized(target.shape, axis, indices.size)
    places = indices.astype(dtypes.int64).reshape(indices.size, *[1] * (target.ndim - 1 - axis))
    operands = map(builder.name_of, (places.broadcast_to(shape), updates.reshape(shape)))
    return builder.node(
        "ScatterElements", x, *operands, axis=axis, reduction="add" if op.add else None
    )


@writes(ag.Unslice)
def write_unslice(builder: Builder, op: ag.Unslice, _: str) -> str:
    x, part = builder.inputs[0], op.part
    for axis, start, end, step in zip(part.axes, part.starts, part.ends, part.steps):
        places = tensor.arange(op.shape[axis])[start:end:step]
        zeros = tensor.zeros(_resized(x.shape, axis % x.ndim, op.shape[axis]), x.dtype)
        x = ag.Scatter(axis)(zeros, places, x)
    return builder.name_of(x)


@writes(ag.Unfold)
def write_unfold(builder: Builder, op: ag.Unfold, _: str) -> str:
    x, window = builder.inputs[0], op.window
    taps = _taps(window, x.shape[2:])
    x = _padded(x, window.array_pads, op.fill)
    for axis, places in enumerate(taps):
        x = ag.gather(x, 2 + 2 * axis, places)
    return builder.name_of(x.transpose(_positions_then_taps(window)))


@writes(ag.Fold)
def write_fold(builder: Builder, op: ag.Fold, _: str) -> str:
    window = op.window
    x = ag.Transpose(_positions_then_taps(window)).inverse()(builder.inputs[0])
    for axis, (n, places) in enumerate(zip(window.padded_size(op.size), _taps(window, op.size)), 2):
        zeros = tensor.zeros((*x.shape[:axis], n, *x.shape[axis + 2 :]), x.dtype)
        x = ag.Scatter(axis, add=True)(zeros, places, x)
    return builder.name_of(_padded(x, tuple(-width for width in window.array_pads)))


@writes(ag.ConvWeightGradient)
def write_conv_weight_gradient(builder: Builder, op: ag.ConvWeightGradient, *_: str) -> str:
    """A convolution in which samples act as channels, and the output's gradient as the filters."""
    x, gradient = builder.inputs
    window = op.window(op.kernel_shape, x.shape)
    x = _padded(x, window.array_pads)
    samples, per_group, size = x.shape[0], x.shape[1] // op.group, x.shape[2:]
    x = x.reshape(samples, op.group, per_group, *size).swapaxes(0, 2)
    conv = ag.Conv(strides=window.dilations, dilations=window.strides, group=op.group)
    w = conv(x.reshape(per_group, op.group * samples, *size), gradient.swapaxes(0, 1))
    return builder.name_of(w.swapaxes(0, 1)[..., *map(slice, window.kernel)])


def _taps(window: Window, size: Shape) -> list[Tensor]:
    """For each axis, the (positions, kernel) places that the window reads in the padded input."""
    steps = zip(window.output_size(size), window.strides, window.kernel, window.dilations)
    return [
        tensor.arange(count)[:, None] * stride + Tensor([*range(0, kernel * dilation, dilation)])
        for count, stride, kernel, dilation in steps
    ]


def _positions_then_taps(window: Window) -> Shape:
    rank = 2 + 2 * window.rank
    return (0, 1, *range(2, rank, 2), *range(3, rank, 2))


def _padded(x: Tensor, pads: Shape, fill: float = 0.0) -> Tensor:
    is_needed = any(width or isinstance(width, ag.Size) for width in pads)
    return ag.Pad(pads, value=fill)(x) if is_needed else x


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
