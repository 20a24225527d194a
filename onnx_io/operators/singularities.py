"""Keeping a file's gradient finite where the gradient of the program that it came from is.

An exporter spells one operator in several, and the chain rule then meets infinities that the
operator's own rule avoids. That happens in two ways.

- A root at zero. `std`, norms, distances and magnitudes end in Sqrt or Pow, whose slope at 0 is
  infinite. Their own rules take it to be 0, and so do a file's Sqrt and Pow.
- A value that a Where throws away. Attention with a fully hidden row is `Where(IsNaN(p), 0, p)`
  with `p = Softmax(scores)`. The Where sends back 0, and Softmax multiplies that by its NaN. In the
  nodes that lead up to a Where's branch, and only there, a gradient of 0 stays 0.

Operators that are called from Python are not affected, and a NaN that is used still spreads.
"""

import functools
import math
from collections.abc import Reversible
from typing import Any, TypeVar, cast

import onnx_ir as ir

from onnx_io.builder import Builder
from onnx_io.table import Node
from singa_lite import Tensor
from singa_lite import autograd as ag

Op = TypeVar("Op", bound=ag.Operator)

# Each keeps its inputs' elements, or rows, apart. So what is thrown away of its result is thrown
# away of its inputs too. The search for maskable nodes ends at any other operator.
_POINTWISE_NAMES = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Cast CastLike Cos Cosh Div Erf Exp Expm1 Identity Log
    Log1p LogSoftmax Mul Neg Pow Reciprocal Sigmoid Sin Sinh Softmax Sqrt Sub Tan Tanh
"""
_POINTWISE = frozenset(_POINTWISE_NAMES.split())


def maskable_nodes(nodes: Reversible[ir.Node]) -> set[ir.Node]:
    """Those of the sorted `nodes` of whose result a Where may throw a part away."""
    found: set[ir.Node] = set()
    branches: set[ir.Value | None] = set()
    for node in reversed(nodes):
        if node.op_type == "Where":
            branches.update(node.inputs[1:])
        elif node.op_type in _POINTWISE and not branches.isdisjoint(node.outputs):
            found.add(node)
            branches.update(node.inputs)
    return found


def guarded(node: Node, operator: type[Op]) -> type[Op]:
    """`operator`, in the form that keeps a gradient of 0 at 0 if `node` needs that."""
    return cast(type[Op], _keeping_zeros(cast(Any, operator))) if node.maskable else operator


@functools.cache
def _keeping_zeros(operator: Any) -> Any:
    """A subclass of an operator whose gradients have the shape of its one result."""

    @functools.wraps(operator.backward)  # `keeps` refers to its parameters by name.
    def backward(self: ag.Operator, dy: Tensor, *values: Tensor) -> ag.Grads:
        gradients = operator.backward(self, dy, *values)
        return [g if g is None else ag.where((dy == 0) & (g != g), 0, g) for g in gradients]

    def to_onnx(self: ag.Operator, builder: Builder, *inputs: str) -> Any:
        return builder.apply(operator(**vars(self)), *inputs)

    return type(operator.__name__, (operator,), {"backward": backward, "to_onnx": to_onnx})


class Sqrt(ag.Sqrt):
    """The square root, with a slope of 0 at 0."""

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> ag.Grads:
        return super().backward(dy, ag.where(y == 0, math.inf, y), x)

    def to_onnx(self, builder: Builder, x: str) -> str:
        return builder.node("Sqrt", x)


class Pow(ag.Pow):
    """a to the power b, with a slope of 0 at a = 0 where it would be infinite."""

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> ag.Grads:
        da, db = super().backward(dy, y, a, b)
        return da if da is None else ag.where((a == 0) & (b < 1), 0, da), db

    def to_onnx(self, builder: Builder, a: str, b: str) -> str:
        return builder.node("Pow", a, b)
