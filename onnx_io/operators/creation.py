"""Tensors made from shapes and numbers, random ones, and Dropout."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_io.builder import Builder
from onnx_io.errors import ModelError
from onnx_io.limits import check_size
from onnx_io.operators.casts import dtype_of, on_host
from onnx_io.table import Mapping, Node, add_writers, integers, number, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.backend import Shape, varies
from singa_lite.ops.axes import positions
from singa_lite.ops.random import box_muller

add_writers(Mapping(ag.Arange, "Range", as_inputs={"start": 0, "limit": 1, "delta": 2}))


@reads("ConstantOfShape")
def read_constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    value = np.zeros((), dtypes.float32) if node["value"] is None else node["value"].reshape(())
    return Tensor(value).broadcast_to(integers(shape))


@reads("Range")
def read_range(node: Node, *inputs: Tensor) -> Tensor:
    bounds = [*map(number, inputs)]
    first, last, step = (int(n) if type(n) is float and n.is_integer() else n for n in bounds)
    if any(isinstance(n, float) for n in (first, last, step)):
        count = math.ceil((last - first) / step)
    else:
        count = -((first - last) // step)
    start, _, delta = (x.reshape(()) for x in inputs)
    if start.dtype.itemsize < 4 and dtypes.is_float(start.dtype):
        start, delta = start.astype(dtypes.float32), delta.astype(dtypes.float32)
    return (start + positions(max(count, 0)) * delta).astype(inputs[0].dtype)


@reads("EyeLike")
def read_eye_like(node: Node, x: Tensor) -> Tensor:
    rows, columns = x.shape
    eye: Tensor = positions(rows, 0, 2) + node["k"] == positions(columns, 1, 2)
    return eye.astype(dtype_of(node["dtype"], x.dtype))


def uniform(node: Node, shape: Shape) -> Tensor:
    """Draws from [0, 1). A node with a `seed` has its own generator, seeded once per load."""
    check_size(shape, dtypes.float64)
    if node["seed"] is None:
        return ag.RandomUniform(shape)()
    stream = node.attributes.setdefault("stream", np.random.RandomState(int(node["seed"]) % 2**32))
    return on_host(lambda: stream.random(shape).astype(dtypes.float32))


def _shape_and_dtype(node: Node, like: Tensor | None) -> tuple[Shape, dtypes.DType]:
    if like is None:
        return node["shape"], dtype_of(node["dtype"])
    return like.shape, dtype_of(node["dtype"], like.dtype)


@reads("RandomUniform", "RandomUniformLike")
def read_uniform(node: Node, like: Tensor | None = None) -> Tensor:
    shape, dtype = _shape_and_dtype(node, like)
    y: Tensor = uniform(node, shape) * (node["high"] - node["low"]) + node["low"]
    return y.astype(dtype)


@writes(ag.RandomUniform)
def write_random_uniform(builder: Builder, op: ag.RandomUniform) -> str:
    """With a seed of its own it always gives the same values, which ONNX can only store."""
    if op.seed is not None and not varies(op.shape):
        return builder.constant(builder.outputs[0].array)
    zeros = builder.node("ConstantOfShape", builder.setting(op.shape))
    return builder.node("RandomUniformLike", zeros, seed=op.seed)


@reads("RandomNormal", "RandomNormalLike")
def read_normal(node: Node, like: Tensor | None = None) -> Tensor:
    shape, dtype = _shape_and_dtype(node, like)
    standard = box_muller(uniform(node, (2, *shape)))
    return (standard * float(node["scale"]) + float(node["mean"])).astype(dtype)


@reads("Bernoulli")
def read_bernoulli(node: Node, p: Tensor) -> Tensor:
    return (uniform(node, p.shape) < p).astype(dtype_of(node["dtype"], p.dtype))


@reads("Multinomial")
def read_multinomial(node: Node, logits: Tensor) -> Tensor:
    """The largest logit after adding Gumbel noise is a draw from their softmax."""
    batch, classes = logits.shape
    noise = -(-uniform(node, (batch, node["sample_size"], classes)).log()).log()
    return (logits.unsqueeze(1) + noise).argmax(2).astype(dtype_of(node["dtype"]))


def dropout_chance(
    node: Node, ratio: Tensor | None = None, training: Tensor | None = None
) -> float:
    """That with which a Dropout node zeroes an element: 0 unless it is training."""
    active = number(training, False) if node.training is None else node.training
    chance = number(ratio, 0.5 if node["ratio"] is None else node["ratio"]) if active else 0
    if not 0 <= chance < 1:
        raise ModelError(f"It needs a ratio of at least 0 and below 1, but got {chance}.")
    return float(chance)


@reads("Dropout")
def read_dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> Sequence[Tensor]:
    """The output, and the mask of what was kept."""
    chance = dropout_chance(node, ratio, training)
    kept = uniform(node, x.shape) >= chance if chance else Tensor(True).broadcast_to(x.shape)
    y = ag.where(kept, x * (1 / (1 - chance)), 0) if chance else x
    return y, kept if node.opset >= 10 else kept.astype(x.dtype)


@writes(ag.Dropout)
def write_dropout(builder: Builder, op: ag.Dropout, x: str) -> str:
    """A file is always in inference mode."""
    return builder.node("Identity", x)
