"""Products, convolution, pooling, normalisation and losses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnx_io.table import Mapping, Node, add, reads, setting, writes
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.autograd.modes import is_training

if TYPE_CHECKING:
    from onnx_io.exporting.builder import Builder

add(
    Mapping(ag.MatMul, "MatMul"),
    Mapping(ag.Gemm, "Gemm"),
    Mapping(ag.Conv, "Conv"),
    Mapping(ag.ConvTranspose, "ConvTranspose"),
    Mapping(ag.MaxPool, "MaxPool"),
    Mapping(ag.AveragePool, "AveragePool"),
    Mapping(ag.GlobalAveragePool, "GlobalAveragePool"),
    Mapping(ag.Softmax, "Softmax", since=13),
    Mapping(ag.LogSoftmax, "LogSoftmax", since=13),
    Mapping(ag.NegativeLogLikelihood, "NegativeLogLikelihoodLoss"),
    Mapping(ag.SoftmaxCrossEntropy, "SoftmaxCrossEntropyLoss"),
)


@reads("Softmax", "LogSoftmax")
def read_flattening_softmax(node: Node, x: Tensor) -> Tensor:
    """Before opset 13 it normalises the given axis and all later ones together."""
    op: ag.Operator = getattr(ag, node.op_type)(1)
    return op(ag.flatten(x, node["axis"])).reshape(x.shape)


@reads("BatchNormalization")
def read_batch_norm(node: Node, *inputs: Tensor) -> Tensor | Sequence[Tensor]:
    op = ag.BatchNorm(node["epsilon"], node["momentum"], training=is_training(), unbiased=True)
    if node["training_mode"]:
        return replace(op, training=True, unbiased=False).apply(*inputs)
    return op.tracking(*inputs)


@writes(ag.BatchNorm)
def write_batch_norm(builder: Builder, op: ag.BatchNorm, *inputs: str) -> Sequence[str] | None:
    if op.training:  # onnxruntime would overwrite the stored statistics on every run.
        return None
    return builder.node("BatchNormalization", *inputs, epsilon=op.epsilon, momentum=op.momentum)


@reads("Dropout")
def read_dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> Tensor:
    given = node["ratio"] if ratio is None else setting(ratio)
    return ag.dropout(x, 0.5 if given is None else given)


@writes(ag.Standardize)
def write_standardize(builder: Builder, op: ag.Standardize, x: str) -> Sequence[str]:
    average = ag.ReduceMean(op.axes, keepdims=True)
    mean = builder.apply(average, x)
    centred = builder.node("Sub", x, mean)
    variance = builder.apply(average, builder.node("Mul", centred, centred))
    epsilon = builder.constant(np.array(op.epsilon, builder.dtype(x)))
    deviation = builder.node("Sqrt", builder.node("Add", variance, epsilon))
    return builder.node("Div", centred, deviation), mean, variance
