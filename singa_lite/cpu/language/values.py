"""The values of the kernel language. Arithmetic on them emits LLVM instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from singa_lite.dtypes import DType, bool_, float16, float32, int32, int64, is_half, uint32

if TYPE_CHECKING:
    from singa_lite.cpu.language.kernel import Function

Operand: TypeAlias = "Value | float"


def supports(dtype: DType) -> bool:
    return dtype.kind in "iub" or dtype.char in "fd"


def type_name(dtype: DType, lanes: int = 1) -> str:
    """Half precision is held as its bits."""
    if dtype.char in "fd":
        element = "float" if dtype.itemsize == 4 else "double"
    else:
        element = "i1" if dtype == bool_ else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: Any, dtype: DType) -> str:
    if dtype.char in "fd":
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    return str(int(np.array(number, dtype).view(f"i{dtype.itemsize}")))


def _binary(signed: str, unsigned: str = "", real: str = "", swapped: bool = False) -> Any:
    def method(self: Value, other: Operand) -> Value:
        a, b = self.k.matched(*((other, self) if swapped else (self, other)))
        name = {"f": real, "i": signed}.get(a.dtype.kind, unsigned or signed)
        result = bool_ if "cmp" in name else a.dtype
        return self.k.emit(f"{name} {a}, {b.name}", result, a.lanes)

    return method


class Value:
    """A number, or with `lanes` above 1 a vector of them. Scalars and Python numbers broadcast."""

    __slots__ = ("dtype", "k", "lanes", "name")

    def __init__(self, k: Function, name: str, dtype: DType, lanes: int = 1) -> None:
        self.k, self.name, self.dtype, self.lanes = k, name, dtype, lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is known only at run time. Use k.when or k.where.")

    __add__ = __radd__ = _binary("add", real="fadd")
    __mul__ = __rmul__ = _binary("mul", real="fmul")
    __sub__, __rsub__ = _binary("sub", real="fsub"), _binary("sub", real="fsub", swapped=True)
    __truediv__, __rtruediv__ = _binary("", real="fdiv"), _binary("", real="fdiv", swapped=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")  # For indices: neither is negative.
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr", "lshr")
    __lt__ = _binary("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _binary("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _binary("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _binary("icmp sge", "icmp uge", "fcmp oge")
    equals = _binary("icmp eq", real="fcmp oeq")
    differs = _binary("icmp ne", real="fcmp une")

    def __neg__(self) -> Any:
        return self._like(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        is_real = self.dtype.kind == "f"
        return self.k.intrinsic("fabs", self) if is_real else self.k.where(self < 0, -self, self)

    def __invert__(self) -> Any:
        return self ^ ~self.dtype.type(0)

    def _like(self, instruction: str) -> Value:
        return self.k.emit(instruction, self.dtype, self.lanes)

    def astype(self, dtype: DType) -> Value:
        source = self.dtype
        if dtype == source:
            return self
        if is_half(source) or is_half(dtype):
            return self._from_half() if is_half(source) else self._to_half(dtype)
        if dtype == bool_:
            return self.differs(0)  # type: ignore[no-any-return]
        sign, wider = "s" if source.kind == "i" else "u", dtype.itemsize > source.itemsize
        if source.kind == "f" and dtype.kind != "f":
            # Out of range the result is undefined, as in NumPy, but it must be some one number.
            whole = self._convert("fptosi", int32 if dtype == int32 else int64)
            whole = whole._like(f"freeze {whole}").astype(dtype)
            if dtype != np.uint64:
                return whole
            large = self._convert("fptoui", dtype)  # From 2**63 up, it fits no int64.
            return self.k.where(self < 0, whole, large._like(f"freeze {large}"))
        if dtype.kind == "f":
            real = "fpext" if wider else "fptrunc"
            return self._convert(real if source.kind == "f" else f"{sign}itofp", dtype)
        if wider or source == bool_:
            return self._convert("sext" if sign == "s" else "zext", dtype)
        return self._convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def _from_half(self) -> Value:
        if self.dtype != float16:  # bfloat16 is the upper half of a float32.
            return (self._convert("zext", uint32) << 16).bits_as(float32)  # type: ignore[no-any-return]
        half = self.type.replace("i16", "half")
        bits = self.k.define(f"bitcast {self} to {half}")
        return self.k.emit(
            f"fpext {half} {bits} to {type_name(float32, self.lanes)}", float32, self.lanes
        )

    def _to_half(self, dtype: DType) -> Value:
        if dtype != float16:
            bits = self.bits_as(uint32)
            to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return self.k.where(self.differs(self), 0x7FC0, to_even)._convert("trunc", dtype)
        half = (stored := type_name(dtype, self.lanes)).replace("i16", "half")
        rounded = self.k.define(f"fptrunc {self} to {half}")
        return self.k.emit(f"bitcast {half} {rounded} to {stored}", dtype, self.lanes)

    def bits_as(self, dtype: DType) -> Value:
        return self._convert("bitcast", dtype)

    def _convert(self, instruction: str, dtype: DType) -> Value:
        target = type_name(dtype, self.lanes)
        return self.k.emit(f"{instruction} {self} to {target}", dtype, self.lanes)

    def lane(self, position: int) -> Value:
        if self.lanes == 1:
            return self
        return self.k.emit(f"extractelement {self}, i32 {position}", self.dtype)

    def shuffled(self, positions: Sequence[int], other: Value | None = None) -> Value:
        """The chosen lanes of this vector followed by `other`."""
        if len(positions) == 1:
            return self.lane(positions[0])
        chosen = f"<{len(positions)} x i32> <{', '.join(f'i32 {i}' for i in positions)}>"
        second = f"{self.type} poison" if other is None else other
        return self.k.emit(f"shufflevector {self}, {second}, {chosen}", self.dtype, len(positions))

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        empty = f"{type_name(self.dtype, lanes)} poison"
        first = self.k.emit(f"insertelement {empty}, {self}, i32 0", self.dtype, lanes)
        return first.shuffled([0] * lanes)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c. Elsewhere the two are never merged: a recomputed value must keep its bits."""
    return a.k.intrinsic("fmuladd", a, b, c)


def across_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffled(range(half)), x.shuffled(range(half, x.lanes)))
    return x
