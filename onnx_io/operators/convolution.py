"""Products, convolution, and its rearrangement Col2Im."""

import math
from dataclasses import replace

from onnx_io.errors import ModelError
from onnx_io.table import Mapping, Node, add, integers, reads
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.backend import Shape, Window
from singa_lite.ops.windows import Sliding

add(
    Mapping(ag.MatMul, "MatMul"),
    Mapping(ag.Gemm, "Gemm"),
    Mapping(ag.Conv, "Conv"),
    Mapping(ag.ConvTranspose, "ConvTranspose"),
)


def window_of(node: Node, kernel: Shape, shape: Shape) -> Window:
    """The window that the node's attributes describe, over an input of `shape`."""
    mode = node["auto_pad"] or "NOTSET"
    pads = node["pads"] if mode == "NOTSET" else None
    sliding = Sliding(
        strides=node["strides"], dilations=node["dilations"], pads=pads, auto_pad=mode
    )
    return sliding.window(kernel, shape)


@reads("Gemm")
def read_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    """From opset 29, a may have any rank."""
    alpha, beta = (1.0 if node[name] is None else node[name] for name in ("alpha", "beta"))
    c = c if beta else None
    op = ag.Gemm(alpha, beta, bool(node["transA"]), bool(node["transB"]))
    if a.ndim == 2:
        return op(a, b, c).astype(a.dtype)
    a = a.swapaxes(-1, -2) if op.transA and a.ndim > 1 else a
    y = replace(op, transA=False)(ag.flatten(a, -1), b)
    y = y.reshape(*a.shape[:-1], y.shape[1])
    return (y if c is None else y + (c * beta).broadcast_to(y.shape)).astype(a.dtype)


@reads("Conv")
def read_conv(node: Node, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    window = window_of(node, w.shape[2:], x.shape)
    return ag.Conv(group=1 if node["group"] is None else node["group"]).conv(window)(x, w, b)


@reads("ConvTranspose")
def read_conv_transpose(node: Node, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    window = window_of(node, w.shape[2:], x.shape)
    lengths = x.shape[2:]
    full = [(n - 1) * s + span for n, s, span in zip(lengths, window.strides, window.spans)]
    extra = node["output_padding"] or (0,) * window.rank
    before, after = _transposed_crops(node, window, lengths, [n + e for n, e in zip(full, extra)])
    after = [crop - more for crop, more in zip(after, extra, strict=True)]

    # The operator crops, and lengthens by less than a stride. Past that there is only the bias.
    within = [min(max(-end, 0), stride - 1) for end, stride in zip(after, window.strides)]
    op = ag.ConvTranspose(
        strides=window.strides,
        dilations=window.dilations,
        pads=tuple(max(crop, 0) for crop in (*before, *after)),
        group=node["group"],
        output_padding=tuple(within),
    )
    zeros_before = [max(-start, 0) for start in before]
    zeros_after = [max(-end, 0) - more for end, more in zip(after, within)]
    if not any(zeros_before + zeros_after):
        return op(x, w, b)
    y = ag.pad(op(x, w), "constant", [0, 0, *zeros_before, 0, 0, *zeros_after])
    return y if b is None else y + b.reshape(-1, *[1] * window.rank)


def _transposed_crops(
    node: Node, window: Window, lengths: Shape, full: list[int]
) -> tuple[list[int], list[int]]:
    """How much to take off the start and the end of each axis of the `full` result."""
    if node["output_shape"]:
        totals = [n - size for n, size in zip(full, node["output_shape"][-window.rank :])]
    elif node["auto_pad"].startswith("SAME"):
        totals = [max(n - m * stride, 0) for n, m, stride in zip(full, lengths, window.strides)]
    else:
        return list(window.pads[: window.rank]), list(window.pads[window.rank :])
    rounding = node["auto_pad"] != "SAME_UPPER"
    before = [max(total + rounding, 0) // 2 for total in totals]
    return before, [total - start for total, start in zip(totals, before)]


@reads("Col2Im")
def read_col2im(node: Node, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    size, kernel = integers(image_shape), integers(block_shape)
    window = window_of(node, kernel, (1, 1, *size))
    batch, depth, _ = x.shape
    if depth % math.prod(kernel):
        raise ModelError(f"It cannot cut {depth} rows into blocks of {kernel}.")
    channels = depth // math.prod(kernel)
    patches = x.reshape(batch, channels, *kernel, *window.output_size(size))
    return ag.Fold(window, size)(
        patches.transpose(0, 1, *window.tap_axes, *range(2, 2 + len(size)))
    )
