"""Arithmetic, logic and functions of one tensor."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

from onnx import helper

from onnx_io.table import Mapping, Node, add, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag

if TYPE_CHECKING:
    from onnx_io.exporting.builder import Builder

_SAME_NAME = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Floor Identity Less
    LessOrEqual Log Mul Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where Div Pow
"""
add(
    *[Mapping(getattr(ag, name), name) for name in _SAME_NAME.split()],
    Mapping(ag.Negative, "Neg"),
    Mapping(ag.ReLU, "Relu"),
    Mapping(ag.Maximum, "Max"),
    Mapping(ag.Minimum, "Min"),
)
_LOGIC: dict[type[ag.Operator], str] = {
    ag.BitwiseAnd: "And",
    ag.BitwiseOr: "Or",
    ag.BitwiseXor: "Xor",
    ag.Invert: "Not",
}
for _operator, _name in _LOGIC.items():
    add(Mapping(_operator, _name), Mapping(_operator, f"Bitwise{_name}"))


@writes(*_LOGIC)
def write_logic(builder: Builder, op: ag.Operator, *inputs: str) -> str:
    prefix = "" if builder.dtype(inputs[0]) == dtypes.bool_ else "Bitwise"
    return builder.node(prefix + _LOGIC[type(op)], *inputs)


@reads("Max", "Min")
def read_extreme(node: Node, *xs: Tensor) -> Tensor:
    return reduce(ag.maximum if node.op_type == "Max" else ag.minimum, xs)


@reads("Div")
def read_div(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """ONNX's integer division rounds towards zero."""
    return a / b if dtypes.is_float(a.dtype) else abs(a) // abs(b) * ag.sign(a) * ag.sign(b)


@reads("Pow")
def read_pow(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return (a**b).astype(a.dtype)


@reads("Mod")
def read_mod(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return abs(a) % abs(b) * ag.sign(a) if node["fmod"] else a % b


@writes(ag.Mod)
def write_mod(builder: Builder, op: ag.Mod, a: str, b: str) -> str:
    if dtypes.is_integer(builder.dtype(a)):
        return builder.node("Mod", a, b)
    return builder.node("Sub", a, builder.node("Mul", write_floor_div(builder, op, a, b), b))


@writes(ag.FloorDiv)
def write_floor_div(builder: Builder, op: ag.Operator, a: str, b: str) -> str:
    if dtypes.is_integer(builder.dtype(a)):
        return builder.node("Div", builder.node("Sub", a, builder.node("Mod", a, b)), b)
    return builder.node("Floor", builder.node("Div", a, b))


@reads("Cast")
def read_cast(node: Node, x: Tensor) -> Tensor:
    return x.astype(helper.tensor_dtype_to_np_dtype(node["to"]))


@writes(ag.Cast)
def write_cast(builder: Builder, op: ag.Cast, x: str) -> str:
    return builder.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(op.to))


@writes(ag.UndefinedGrad, ag.DelayedError, ag.Dropout)
def write_passthrough(builder: Builder, op: ag.Operator, x: str, *others: str) -> str:
    return builder.node("Identity", x)
