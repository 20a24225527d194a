"""Arithmetic, logic and functions of one tensor."""

import math
from functools import reduce

from onnx_io.builder import Builder
from onnx_io.operators import singularities
from onnx_io.operators.casts import converted
from onnx_io.operators.singularities import guarded
from onnx_io.table import Mapping, Node, add, add_readers, add_writers, is_constant, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag

_SAME_NAME = "Abs Add Ceil Equal Floor Less LessOrEqual Round Sign Sub Where"
_SMOOTH_NAMES = """
    Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mul Sigmoid Sin Sinh Tan Tanh
"""
_SMOOTH: dict[str, type[ag.Operator]] = {name: getattr(ag, name) for name in _SMOOTH_NAMES.split()}
_LOGIC: dict[type[ag.Operator], str] = {
    ag.BitwiseAnd: "And",
    ag.BitwiseOr: "Or",
    ag.BitwiseXor: "Xor",
    ag.Invert: "Not",
}

add(*[Mapping(getattr(ag, name), name) for name in _SAME_NAME.split()], Mapping(ag.Negative, "Neg"))
add_readers(
    Mapping(ag.ReLU, "Relu"),
    *[Mapping(operator, name) for operator, name in _LOGIC.items()],
    *[Mapping(operator, f"Bitwise{name}") for operator, name in _LOGIC.items()],
)
add_writers(
    *[Mapping(getattr(ag, name), name) for name in (*_SMOOTH, "Div", "Identity", "Pow", "Sqrt")],
    Mapping(ag.Maximum, "Max"),
    Mapping(ag.Minimum, "Min"),
)


@reads(*_SMOOTH)
def read_smooth(node: Node, *xs: Tensor) -> Tensor:
    return guarded(node, _SMOOTH[node.op_type])()(*xs)


@reads("Sqrt")
def read_sqrt(node: Node, x: Tensor) -> Tensor:
    return singularities.Sqrt()(x)


@writes(*_LOGIC)
def write_logic(builder: Builder, op: ag.Operator, *inputs: str) -> str:
    prefix = "" if builder.dtype(inputs[0]) == dtypes.bool_ else "Bitwise"
    return builder.node(prefix + _LOGIC[type(op)], *inputs)


@reads("Identity")
def read_identity(node: Node, value: object) -> tuple[object]:
    """It passes sequences and optionals too."""
    return (value,)


@reads("Greater", "GreaterOrEqual")
def read_greater(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a > b if node.op_type == "Greater" else a >= b


@reads("Max", "Min", "Sum")
def read_combined(node: Node, *xs: Tensor) -> Tensor:
    return reduce({"Max": ag.maximum, "Min": ag.minimum, "Sum": ag.add}[node.op_type], xs)


@reads("Mean")
def read_mean(node: Node, *xs: Tensor) -> Tensor:
    return reduce(ag.add, xs) / len(xs)


@reads("Reciprocal")
def read_reciprocal(node: Node, x: Tensor) -> Tensor:
    return guarded(node, ag.Div)()(1, x)


@reads("IsNaN")
def read_is_nan(node: Node, x: Tensor) -> Tensor:
    return ag.isnan(x)


@reads("IsInf")
def read_is_inf(node: Node, x: Tensor) -> Tensor:
    x = x if dtypes.is_float(x.dtype) else converted(x, dtypes.float32)
    above = ag.equal(x, math.inf) & bool(node["detect_positive"])
    return above | ag.equal(x, -math.inf) & bool(node["detect_negative"])


@reads("BitShift")
def read_bit_shift(node: Node, x: Tensor, bits: Tensor) -> Tensor:
    return {"LEFT": ag.left_shift, "RIGHT": ag.right_shift}[node["direction"]](x, bits)


@writes(ag.LeftShift, ag.RightShift, since=11)
def write_shift(builder: Builder, op: ag.Operator, *inputs: str) -> str:
    """BitShift takes unsigned integers. A negative one shifts right as its complement does."""
    x, bits = builder.inputs
    is_right = isinstance(op, ag.RightShift)
    is_complemented = (x < 0) & is_right
    wide, count = x.astype(dtypes.int64), bits.astype(dtypes.int64)
    wide = ag.where(is_complemented, -1 - wide, wide)
    fits = (count >= 0) & (count < 64)
    operands = [ag.where(fits, operand, 0).astype(dtypes.uint64) for operand in (wide, count)]
    direction = "RIGHT" if is_right else "LEFT"
    shifted = builder.node("BitShift", *map(builder.name_of, operands), direction=direction)
    shifted = builder.apply(ag.Cast(dtypes.int64), shifted)
    complement = builder.node("Sub", builder.setting(-1), shifted)
    chosen = builder.node("Where", builder.name_of(is_complemented), complement, shifted)
    return str(builder.apply(ag.Cast(x.dtype), chosen))


@writes(ag.Log2, ag.Log10)
def write_log_to_base(builder: Builder, op: ag.Operator, x: str) -> str:
    base = 2 if isinstance(op, ag.Log2) else 10
    return builder.name_of(builder.inputs[0].log() / math.log(base))


@writes(ag.SignBit)
def write_sign_bit(builder: Builder, op: ag.SignBit, name: str) -> str:
    """1 / x tells -0.0 from 0.0. Nothing in ONNX shows the sign of a NaN."""
    [x] = builder.inputs
    return builder.name_of((x < 0) | (1 / x < 0))


@reads("Div")
def read_div(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """ONNX's integer division rounds towards zero, and Python's down."""
    if dtypes.is_float(a.dtype):
        return guarded(node, ag.Div)()(a, b)
    # With opposite signs, moving a almost a whole b towards zero cannot overflow.
    return (a + ag.where(ag.equal(a < 0, b < 0), 0, ag.where(b < 0, b + 1, b - 1))) // b


@reads("Mod")
def read_mod(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """With `fmod`, the remainder has the sign of a."""
    if not node["fmod"]:
        return a % b
    return a % ag.where(ag.equal(a < 0, b < 0), b, -b)


@reads("Pow")
def read_pow(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if is_constant(b) and b.size == 1 and b.ndim <= a.ndim and b.item() in (2, 3):
        return reduce(
            guarded(node, ag.Mul)(), [a] * int(b)
        )  # The general power is many times slower.
    if dtypes.is_float(a.dtype):
        return guarded(node, singularities.Pow)()(a, b).astype(a.dtype)
    if dtypes.is_float(b.dtype):
        return (a.astype(dtypes.float64) ** b).astype(a.dtype)
    return ag.where((b < 0) & (abs(a) > 1), 0, a ** abs(b)).astype(a.dtype)


@writes(ag.ReLU)
def write_relu(builder: Builder, op: ag.ReLU, x: str) -> str:
    """On integers, Relu needs opset 14 and onnxruntime lacks it for int64."""
    if dtypes.is_float(builder.dtype(x)):
        return builder.node("Relu", x)
    return builder.node("Max", x, builder.constant(builder.dtype(x).type(0)))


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


@writes(ag.UndefinedGrad, ag.DelayedError)
def write_passthrough(builder: Builder, op: ag.Operator, x: str, *others: str) -> str:
    return builder.node("Identity", x)
