"""Activations, softmax and losses."""

from collections.abc import Callable, Sequence

import numpy as np

from onnx_io.builder import Builder
from onnx_io.operators.singularities import guarded
from onnx_io.table import Mapping, Node, add, add_readers, add_writers, reads, writes
from singa_lite import Tensor
from singa_lite import autograd as ag

_SAME_NAME = "Elu HardSigmoid LeakyRelu Selu Softplus Softsign"
_SINCE = {"Celu": 12, "HardSwish": 14, "Mish": 18, "Gelu": 20, "Swish": 24}
add(
    *[Mapping(getattr(ag, name), name) for name in _SAME_NAME.split()],
    *[Mapping(getattr(ag, name), name, since) for name, since in _SINCE.items()],
    Mapping(ag.NegativeLogLikelihood, "NegativeLogLikelihoodLoss", since=12),
)
add_readers(Mapping(ag.PRelu, "PRelu"))
add_writers(
    Mapping(ag.Softmax, "Softmax", since=13),
    Mapping(ag.LogSoftmax, "LogSoftmax", since=13),
    Mapping(ag.Expm1, "Expm1", since=29),
    Mapping(ag.Log1p, "Log1p", since=29),
    Mapping(ag.SoftmaxCrossEntropy, "SoftmaxCrossEntropyLoss", since=12),
)


@writes(ag.Gelu)
def write_gelu_formula(builder: Builder, op: ag.Gelu, x: str) -> str:
    return builder.name_of(builder.inputs[0] * op.gate(builder.inputs[0]))


@writes(ag.Swish, since=25)
def write_swish_formula(builder: Builder, op: ag.Swish, x: str) -> None:
    """onnxruntime has Swish at opset 24 alone."""


@reads("Expm1", "Log1p", since=29)
def read_near_zero(node: Node, x: Tensor) -> Tensor:
    return guarded(node, ag.Expm1 if node.op_type == "Expm1" else ag.Log1p)()(x)


@writes(ag.Expm1)
def write_expm1_formula(builder: Builder, op: ag.Expm1, x: str) -> str:
    return builder.name_of(builder.inputs[0].exp() - 1)


@writes(ag.Log1p)
def write_log1p_formula(builder: Builder, op: ag.Log1p, x: str) -> str:
    return builder.name_of((1 + builder.inputs[0]).log())


@writes(ag.PRelu)
def write_prelu(builder: Builder, op: ag.PRelu, x: str, slope: str) -> str | None:
    slope_is_smaller = builder.inputs[0].held.shape == builder.outputs[0].held.shape
    return builder.node("PRelu", x, slope) if slope_is_smaller else None


@reads("ThresholdedRelu")
def read_thresholded_relu(node: Node, x: Tensor) -> Tensor:
    return ag.where(x > node["alpha"], x, 0)


@reads("Shrink")
def read_shrink(node: Node, x: Tensor) -> Tensor:
    limit, bias = node["lambd"], node["bias"]
    return ag.where(x < -limit, x + bias, ag.where(x > limit, x - bias, 0)).astype(x.dtype)


@reads("Clip")
def read_clip(
    node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    return ag.clip(x, low, high) if node.opset >= 11 else ag.clip(x, node["min"], node["max"])


@writes(ag.Clip, since=11)
def write_clip(builder: Builder, op: ag.Clip, x: str, *bounds: str) -> str | None:
    scalar = not any(builder.rank(bound) for bound in bounds if bound)
    return builder.node("Clip", x, *bounds) if scalar else None


@writes(ag.ReLU6, since=11)
def write_relu6(builder: Builder, op: ag.ReLU6, x: str) -> str:
    return builder.node(
        "Clip", x, *[builder.constant(np.array(n, builder.dtype(x))) for n in (0, 6)]
    )


@reads("Softmax", "LogSoftmax")
def read_softmax(node: Node, x: Tensor) -> Tensor:
    """Before opset 13 it normalises the given axis and all later ones together."""
    operator: Callable[[int], ag.Operator] = guarded(node, getattr(ag, node.op_type))
    if node.opset >= 13:
        return operator(node["axis"])(x)
    return operator(1)(ag.flatten(x, node["axis"])).reshape(x.shape)


@writes(ag.Softmax, ag.LogSoftmax)
def write_flattening_softmax(builder: Builder, op: ag.Softmax, x: str) -> str:
    last = builder.rank(x) - 1
    if op.axis in (-1, last):
        return builder.node(type(op).__name__, x, axis=last)
    moved = builder.inputs[0].swapaxes(op.axis, last)
    return builder.name_of(type(op)(last)(moved).swapaxes(op.axis, last))


@reads("Hardmax")
def read_hardmax(node: Node, x: Tensor) -> Tensor:
    rows, axis = (x, node["axis"]) if node.opset >= 13 else (ag.flatten(x, node["axis"]), 1)
    marks = ag.onehot(axis, rows.argmax(axis), rows.shape[axis], Tensor([0, 1], x.dtype))
    return marks.reshape(x.shape)


@reads("SoftmaxCrossEntropyLoss", since=12)
def read_softmax_cross_entropy(node: Node, x: Tensor, *rest: Tensor | None) -> Sequence[Tensor]:
    loss = ag.SoftmaxCrossEntropy(node["reduction"], node["ignore_index"])(x, *rest)
    return (loss, ag.log_softmax(x, 1)) if node.output_count > 1 else (loss,)
