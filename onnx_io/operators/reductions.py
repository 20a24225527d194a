"""Reductions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx_io.table import Mapping, Node, add, reads, setting, writes
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.autograd.reductions import Reduce

if TYPE_CHECKING:
    from onnx_io.exporting.builder import Builder

_REDUCTIONS = [ag.ReduceSum, ag.ReduceMean, ag.ReduceProd, ag.ReduceMax, ag.ReduceMin]

add(Mapping(ag.ArgMax, "ArgMax"))


@reads(*[operator.__name__ for operator in _REDUCTIONS])
def read_reduce(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = node["axes"] or setting(axes) or (() if node["noop_with_empty_axes"] else None)
    op: Reduce = getattr(ag, node.op_type)(chosen, bool(node["keepdims"]))
    return op(x).astype(x.dtype)


@writes(*_REDUCTIONS)
def write_reduce(builder: Builder, op: Reduce, x: str) -> str:
    if op.axes == ():
        return builder.node("Identity", x)
    # onnxruntime ignores a negative axis of an empty tensor.
    axes = op.axes and [axis % builder.rank(x) for axis in op.axes]
    if builder.opset >= 18 or isinstance(op, ag.ReduceSum):
        return builder.node(type(op).__name__, x, builder.setting(axes), keepdims=op.keepdims)
    return builder.node(type(op).__name__, x, axes=axes, keepdims=op.keepdims)
