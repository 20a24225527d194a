"""Pooling, and its inverse MaxUnpool."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnx_io.builder import Builder
from onnx_io.operators.convolution import window_of
from onnx_io.operators.reductions import lp_norm
from onnx_io.table import Mapping, Node, add, integers, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.axes import filled, positions
from singa_lite.ops.windows import settings_of

add(Mapping(ag.GlobalAveragePool, "GlobalAveragePool"))


def _settings(node: Node, x: Tensor) -> dict[str, Any]:
    window = window_of(node, node["kernel_shape"], x.shape)
    rounds_up = bool(node["ceil_mode"])
    return {"kernel_shape": window.kernel, "ceil_mode": rounds_up, **settings_of(window)}


@reads("AveragePool")
def read_average_pool(node: Node, x: Tensor) -> Tensor:
    op = ag.AveragePool(**_settings(node, x), count_include_pad=bool(node["count_include_pad"]))
    return op(x)


@reads("MaxPool")
def read_max_pool(node: Node, x: Tensor) -> Sequence[Tensor]:
    op = ag.MaxPool(**_settings(node, x))
    y = op(x)
    if not any(node.wanted[1:]):
        return (y,)
    unfold, spatial = op.unfold(x), range(2, x.ndim)
    places, taps = positions(x.size), unfold.window.tap_axes
    seen = ag.Unfold(unfold.window, x.size)(places.reshape(x.shape))
    first = ag.where(unfold(x.detach()) < y.unsqueeze(taps), x.size, seen).min(taps)
    if node["storage_order"]:  # The first spatial axis runs fastest.
        by_column = places.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *spatial[::-1])
        first = by_column.flatten()[first]
    return y, first


@writes(ag.MaxPool, ag.AveragePool)
def write_pool(
    builder: Builder, op: ag.MaxPool | ag.AveragePool, x: str
) -> Sequence[str] | str | None:
    """With `ceil_mode`, a last window that would start in the padding is dropped.

    Before opset 22, ONNX's shape inference still counts it, so such a pool is written another way.
    """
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


@reads("MaxUnpool")
def read_max_unpool(node: Node, x: Tensor, indices: Tensor, shape: Tensor | None = None) -> Tensor:
    window = window_of(node, node["kernel_shape"], x.shape)
    terms = zip(x.shape[2:], window.strides, window.kernel, window.padded_size((0,) * window.rank))
    natural = (*x.shape[:2], *[(n - 1) * stride + k - pads for n, stride, k, pads in terms])
    sizes = integers(shape) or natural
    return ag.Scatter()(filled(0, x, (math.prod(sizes),)), indices, x).reshape(sizes)


@reads("LpPool")
def read_lp_pool(node: Node, x: Tensor) -> Tensor:
    window = ag.MaxPool(**_settings(node, x)).pooling_window(x.shape)
    return lp_norm(ag.Unfold(window)(x), node["p"], window.tap_axes, keepdims=False)


@reads("GlobalLpPool")
def read_global_lp_pool(node: Node, x: Tensor) -> Tensor:
    return lp_norm(x, node["p"], tuple(range(2, x.ndim)), keepdims=True)


@reads("GlobalMaxPool")
def read_global_max_pool(node: Node, x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)
