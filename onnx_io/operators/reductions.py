"""Reductions."""

import math
from collections.abc import Callable

from onnx_io.builder import Builder
from onnx_io.table import Mapping, Node, add_writers, integers, number, reads, writes
from singa_lite import Tensor, backend, dtypes
from singa_lite import autograd as ag
from singa_lite.backend import Shape
from singa_lite.ops.axes import padded
from singa_lite.ops.normalization import widened
from singa_lite.ops.reductions import Reduce, Widened
from singa_lite.ops.running import running_products

_REDUCTIONS = [ag.ReduceSum, ag.ReduceMean, ag.ReduceProd, ag.ReduceMax, ag.ReduceMin]

add_writers(Mapping(ag.ArgMax, "ArgMax"))


def _axes(node: Node, x: Tensor, axes: Tensor | None) -> Shape:
    """No axes means all of them, unless the node says that it means none."""
    chosen = node["axes"] or integers(axes) or (() if node["noop_with_empty_axes"] else None)
    return backend.normalize_axes(chosen and tuple({*chosen}), x.ndim)


@reads("ReduceSum", "ReduceProd", "ReduceMean", "ReduceMax", "ReduceMin")
def read_reduce(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    op: Reduce = getattr(ag, node.op_type)(_axes(node, x, axes), bool(node["keepdims"]))
    if isinstance(op, ag.ReduceMax):
        lowest, highest = dtypes.extremes(x.dtype)
        neutral = highest if isinstance(op, ag.ReduceMin) else lowest
        return op(_nonempty(x, op.axes or (), neutral))
    if isinstance(op, ag.ReduceMean) and dtypes.is_integer(x.dtype):
        return Widened(op, dtypes.float64)(x).astype(x.dtype)  # float32 would round large ones.
    return op(x).astype(x.dtype)


def _nonempty(x: Tensor, axes: Shape, neutral: float) -> Tensor:
    """x with one `neutral` element on each empty axis, since ONNX can reduce over nothing."""
    for axis in axes:
        if x.shape[axis] == 0:
            x = padded(x, axis, 0, 1, neutral)
    return x


def lp_norm(x: Tensor, p: float, axes: Shape, keepdims: bool) -> Tensor:
    """Where all of x is zero the root has no slope, and the gradient is taken to be zero."""
    wide = _wide(x)
    total = (wide * wide if p == 2 else abs(wide) ** p).sum(axes, keepdims)
    positive = ag.where(total == 0, 1, total)
    root = positive.sqrt() if p == 2 else positive ** (1 / p)
    return ag.where(total == 0, 0, root).astype(x.dtype)


def _wide(x: Tensor) -> Tensor:
    return widened(x) if dtypes.is_float(x.dtype) else x.astype(dtypes.float64)


_FORMULAS: dict[str, Callable[[Tensor, Shape, bool], Tensor]] = {
    "ReduceL1": lambda x, *how: abs(x).sum(*how),
    "ReduceL2": lambda x, *how: lp_norm(x, 2, *how),
    "ReduceLogSum": lambda x, *how: _wide(x).sum(*how).log(),
    "ReduceLogSumExp": lambda x, *how: ag.logsumexp(_nonempty(_wide(x), how[0], -math.inf), *how),
    "ReduceSumSquare": lambda x, *how: (x * x).sum(*how),
}


@reads(*_FORMULAS)
def read_formula(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return _FORMULAS[node.op_type](x, _axes(node, x, axes), bool(node["keepdims"])).astype(x.dtype)


@reads("ArgMax", "ArgMin")
def read_arg_extreme(node: Node, x: Tensor) -> Tensor:
    find = ag.argmax if node.op_type == "ArgMax" else ag.argmin
    axis, keepdims = int(node["axis"]), bool(node["keepdims"])
    if not node["select_last_index"]:
        return find(x, axis, keepdims)
    return x.shape[axis] - 1 - find(ag.flip(x, axis), axis, keepdims)


@reads("CumProd")
def read_cumulative_product(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    along = number(axis)
    x = ag.flip(x, along) if node["reverse"] else x
    if node["exclusive"] and x.shape[along]:
        x = padded(x, along, 1, -1, value=1)
    y = running_products(x, along)
    return ag.flip(y, along) if node["reverse"] else y


@writes(*_REDUCTIONS)
def write_reduce(builder: Builder, op: Reduce, x: str) -> str:
    if op.axes == ():
        return builder.node("Identity", x)
    # onnxruntime ignores a negative axis of an empty tensor.
    axes = op.axes and [axis % builder.rank(x) for axis in op.axes]
    if builder.opset >= 18 or isinstance(op, ag.ReduceSum):
        return builder.node(type(op).__name__, x, builder.setting(axes), keepdims=op.keepdims)
    return builder.node(type(op).__name__, x, axes=axes, keepdims=op.keepdims)
