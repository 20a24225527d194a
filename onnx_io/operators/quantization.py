"""Quantized arithmetic, with onnxruntime's rounding."""

from functools import partial

import ml_dtypes

from onnx_io.errors import ModelError
from onnx_io.operators.casts import converted, dtype_of, is_tiny_float
from onnx_io.operators.convolution import read_conv
from onnx_io.table import Node, reads
from singa_lite import Tensor, backend, dtypes
from singa_lite import autograd as ag
from singa_lite.dtypes import DType, float32, float64, int32
from singa_lite.ops.axes import positions


def _along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A scalar, or a vector with one value for each position of `axis`, ready to broadcast."""
    if values.size == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (rank - 1 - backend.normalize_axis(axis, rank)))


def _spread(node: Node, values: Tensor, x: Tensor) -> Tensor:
    """A scale or zero point for the whole of x, for each position of an axis, or for each block."""
    axis, block = 1 if node["axis"] is None else node["axis"], node["block_size"]
    if block and values.size > 1:
        return ag.gather(values, axis, positions(x.shape[axis]) // block)
    if values.size not in (1, *x.shape[axis:][:1]):
        raise ModelError(f"It cannot spread {values.shape} along axis {axis} of {x.shape}.")
    return _along(values, axis, x.ndim)


def _quantized(steps: Tensor, zero: Tensor | int, to: DType, saturate: bool = True) -> Tensor:
    if is_tiny_float(to):
        return converted(steps + zero, to, saturate)
    limits = ml_dtypes.iinfo(to)  # type: ignore[no-untyped-call]
    levels = ag.rounde(steps.astype(dtypes.promote(steps.dtype, float32))) + zero
    # A mask of -inf gets an infinite scale, and the NaN that follows counts as the lowest level.
    return converted(ag.where(levels > limits.min, ag.minimum(levels, limits.max), limits.min), to)


@reads("QuantizeLinear")
def read_quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    precision = dtype_of(node["precision"], float32 if is_tiny_float(scale.dtype) else scale.dtype)
    steps = x.astype(precision) / _spread(node, converted(scale, precision), x)
    to = dtype_of(node["output_dtype"], dtypes.uint8) if zero is None else zero.dtype
    offset = 0 if zero is None else _spread(node, converted(zero, float32), x)
    return _quantized(steps, offset, to, node["saturate"] != 0)


@reads("DequantizeLinear")
def read_dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    levels = converted(x, float32)
    if zero is not None:
        levels = levels - _spread(node, converted(zero, float32), x)
    y = levels * _spread(node, converted(scale, float32), x)
    return y.astype(dtype_of(node["output_dtype"], scale.dtype))


@reads("DynamicQuantizeLinear")
def read_dynamic_quantize(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    low, high = ag.minimum(x.min(), 0), ag.maximum(x.max(), 0)
    scale = ag.where(high == low, 1, (high - low) / 255)
    zero = _quantized(-low / scale, 0, dtypes.uint8)
    return _quantized(x / scale, zero.astype(float32), dtypes.uint8), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """In float64, which multiplies far faster than integers do and is exact below 2 ** 53."""
    levels = converted(x, float64)
    if zero is None:
        return levels
    return levels - converted(zero if zero.ndim > 1 else _along(zero, axis, x.ndim), float64)


def _matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@reads("MatMulInteger")
def read_matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _matmul(a, b, a_zero, b_zero).astype(int32)


@reads("ConvInteger")
def read_conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return read_conv(node, _centred(x, x_zero, 1), _centred(w, w_zero, 0)).astype(int32)


def _requantized(total: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    return _quantized(total.astype(float32) * factor, converted(zero, float32), zero.dtype)


@reads("QLinearMatMul")
def read_qlinear_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    rows = a_scale if a_scale.ndim > 1 else _along(a_scale, -2, a.ndim)
    factor = rows.astype(float32) * b_scale.astype(float32) / y_scale.astype(float32)
    return _requantized(_matmul(a, b, a_zero, b_zero), factor, y_zero)


@reads("QLinearConv")
def read_qlinear_conv(node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs[:8]
    bias = inputs[8] if len(inputs) > 8 else None
    per_channel = partial(_along, axis=1, rank=x.ndim)
    total = read_conv_integer(node, x, w, x_zero, w_zero)
    total = total if bias is None else total + per_channel(bias)
    return _requantized(total, per_channel(x_scale * w_scale / y_scale), y_zero)
