"""Normalisation."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from onnx_io.builder import Builder
from onnx_io.table import Mapping, Node, add, add_readers, add_writers, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.normalization import widened

add(
    Mapping(ag.InstanceNorm, "InstanceNormalization"),
    Mapping(ag.GroupNorm, "GroupNormalization", since=21),
)
add_readers(Mapping(ag.LRN, "LRN"))
add_writers(
    Mapping(ag.LayerNorm, "LayerNormalization", since=17),
    Mapping(ag.RMSNorm, "RMSNormalization", since=23),
)


@reads("BatchNormalization")
def read_batch_norm(node: Node, x: Tensor, *states: Tensor) -> Sequence[Tensor]:
    """It follows the model's mode. If the graph reads the new statistics, it follows the file's."""
    # Before opset 9, `spatial=0` gives every position statistics of its own.
    if x.ndim == 1 or (node["spatial"] == 0 and states[0].ndim > 1):
        y, *rest = read_batch_norm(node, ag.flatten(x), *[t.reshape(-1) for t in states])
        return y.reshape(x.shape), *[t.reshape(states[0].shape) for t in rest]
    written = bool(node["training_mode"]) if node.opset >= 14 else node.output_count > 1
    if node.training is not None and not any(node.wanted[1:]):
        op = ag.BatchNorm(node["epsilon"], node["momentum"], node.training, unbiased=not written)
        return (op.tracking(x, *states),)
    outputs = ag.BatchNorm(node["epsilon"], node["momentum"], written).apply(x, *states)
    if node.training:
        for running, new in zip(states[2:], outputs[1:]):
            running.data = new
    if any(node.wanted[3:]):  # Before opset 14, the batch's own mean and variance.
        _, *moments = ag.Standardize((0, *range(2, x.ndim))).apply(x)
        return (*outputs, *[moment.flatten() for moment in moments])
    return outputs


@writes(ag.BatchNorm)
def write_batch_norm(builder: Builder, op: ag.BatchNorm, *inputs: str) -> Sequence[str] | None:
    if op.training:  # onnxruntime would overwrite the stored statistics on every run.
        return None
    return builder.node("BatchNormalization", *inputs, epsilon=op.epsilon, momentum=op.momentum)


@reads("LayerNormalization", since=17)
def read_layer_norm(node: Node, x: Tensor, *affine: Tensor | None) -> Sequence[Tensor]:
    op = ag.LayerNorm(node["axis"], node["epsilon"])
    if node.output_count == 1:
        return op.apply(x, *affine)
    _, mean, variance = ag.Standardize(op.axes(x), op.epsilon).apply(widened(x))
    stashed = dtypes.float32 if node["stash_type"] == 1 else dtypes.bfloat16
    inverse_deviation = 1 / (variance + op.epsilon).sqrt()
    return op(x, *affine), mean.astype(stashed), inverse_deviation.astype(stashed)


@reads("RMSNormalization", since=23)
def read_rms_norm(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    x = x.astype(dtypes.promote(x.dtype, scale.dtype))
    return ag.RMSNorm(node["axis"], node["epsilon"])(x, scale).astype(scale.dtype)


@reads("GroupNormalization")
def read_group_norm_by_group(node: Node, x: Tensor, *affine: Tensor) -> Tensor:
    """Before opset 21 the scale and bias have one value per group."""
    per_channel = [ag.repeat(t, x.shape[1] // max(t.size, 1)) for t in affine]
    return ag.GroupNorm(node["num_groups"], node["epsilon"])(x, *per_channel)


@writes(ag.LRN)
def write_lrn(builder: Builder, op: ag.LRN, x: str) -> str | None:
    runs_in_onnxruntime = op.size % 2 and builder.rank(x) == 4
    return builder.node("LRN", x, **asdict(op)) if runs_in_onnxruntime else None


@reads("LpNormalization")
def read_lp_norm(node: Node, x: Tensor) -> Tensor:
    return ag.normalize(x, node["p"], node["axis"], epsilon=1e-30)


@reads("MeanVarianceNormalization")
def read_mean_variance_norm(node: Node, x: Tensor) -> Tensor:
    """Before opset 9 it had `across_channels` and `normalize_variance`, and no `axes`."""
    wide, axes = widened(x), None if node["across_channels"] else node["axes"]
    centred = wide - wide.mean(axes, keepdims=True)
    if node["normalize_variance"] == 0:
        return centred.astype(x.dtype)
    deviation = (centred * centred).mean(axes, keepdims=True).sqrt()
    epsilon = 1e-9 if node["epsilon"] is None else node["epsilon"]
    return (centred / (deviation + epsilon)).astype(x.dtype)


@writes(ag.Standardize)
def write_standardize(builder: Builder, op: ag.Standardize, x: str) -> Sequence[str]:
    average = ag.ReduceMean(op.axes, keepdims=True)
    mean = builder.apply(average, x)
    centred = builder.node("Sub", x, mean)
    variance = builder.apply(average, builder.node("Mul", centred, centred))
    epsilon = builder.constant(np.array(op.epsilon, builder.dtype(x)))
    deviation = builder.node("Sqrt", builder.node("Add", variance, epsilon))
    return builder.node("Div", centred, deviation), mean, variance
