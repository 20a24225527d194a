"""Writers for operators whose plain form is wrong or clumsy at some sizes or opsets."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnx_io.table import Mapping, writes
from singa_lite import autograd as ag
from singa_lite import dtypes

if TYPE_CHECKING:
    from onnx_io.exporting.builder import Builder


@writes(ag.Reshape, since=13)
def write_reshape(builder: Builder, op: ag.Reshape, x: str) -> str:
    """A varying size that stays in place is written as 0, which saves computing it."""
    own = builder.inputs[0].shape
    if len(op.shape) == len(own) and all(map(_is_same, op.shape, own)):
        return x
    if op.allowzero and 0 in op.shape:
        return builder.node("Reshape", x, builder.setting(op.shape), allowzero=1)
    shape = list(op.shape)
    shape[: len(own)] = [0 if isinstance(n, ag.Size) and n is m else n for n, m in zip(shape, own)]
    return builder.node("Reshape", x, builder.setting(shape))


def _is_same(a: int, b: int) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)


@writes(ag.RandomUniform)
def write_random_uniform(builder: Builder, op: ag.RandomUniform) -> str:
    """With a seed of its own it always gives the same values, which ONNX can only store."""
    if op.seed is not None and not any(isinstance(n, ag.Size) for n in op.shape):
        return builder.constant(builder.outputs[0].array)
    zeros = builder.node("ConstantOfShape", builder.setting(op.shape))
    return builder.node("RandomUniformLike", zeros, seed=op.seed)


@writes(ag.MaxPool, ag.AveragePool, since=13)
def write_pool(builder: Builder, op: ag.MaxPool | ag.AveragePool, x: str) -> Any:
    """Before opset 22, shape inference counts a last window that starts in the padding."""
    op = replace(op, dilations=None) if set(op.dilations or ()) == {1} else op
    example = builder.inputs[0]
    window = op.window(op.kernel_shape, example.shape)
    size = window.padded_size(example.shape[2:])
    counted = [
        1 - (span - n) // stride for n, span, stride in zip(size, window.spans, window.strides)
    ]
    actual = zip(counted, builder.outputs[0].shape[2:])
    if not (
        op.ceil_mode and builder.opset < 22 and any(type(n) is int and n != m for n, m in actual)
    ):
        return Mapping(type(op), type(op).__name__).write(builder, op, x)
    if isinstance(op, ag.AveragePool):
        return None
    pad = ag.Pad(
        op.pooling_window(example.shape).array_pads, value=dtypes.extremes(example.dtype)[0]
    )
    return builder.name_of(replace(op, pads=None, auto_pad="NOTSET", ceil_mode=False)(pad(example)))


@writes(ag.Conv, ag.ConvTranspose, since=13)
def write_convolution(builder: Builder, op: ag.Conv | ag.ConvTranspose, *inputs: str) -> Any:
    """In a gradient the padding can depend on the image's size, which no attribute can hold."""
    extra = getattr(op, "output_padding", None) or ()
    if not any(isinstance(n, ag.Size) for n in (*(op.pads or ()), *extra)):
        return Mapping(type(op), type(op).__name__).write(builder, op, *inputs)
    x, w = builder.inputs[:2]
    pads = op.window(w.shape[2:], x.shape).array_pads
    if isinstance(op, ag.Conv):
        return builder.name_of(replace(op, pads=None)(ag.Pad(pads)(x), *builder.inputs[1:]))
    added = (0,) * (len(pads) - len(extra)) + extra
    whole = replace(op, pads=None, output_padding=None)(x, w)
    y = ag.Pad(tuple(more - less for more, less in zip(added, pads)))(whole)
    for bias in filter(lambda b: b is not None, builder.inputs[2:]):
        y = y + bias.reshape(-1, *[1] * (y.ndim - 2))
    return builder.name_of(y)
