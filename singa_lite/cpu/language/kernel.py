"""The kernel language: functions, control flow and buffers.

Running a kernel writes its code. A `for` over `k.range` runs its Python body once, to emit the
body of a loop; an ordinary Python loop unrolls.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from singa_lite.cpu.language.target import Target
from singa_lite.cpu.language.values import Operand, Value, literal, type_name
from singa_lite.dtypes import DType, bool_, int32, int64, uint8

Index = Value | int
SCRATCH_BYTES = 4 << 20
"""How much memory of its own each thread offers a kernel."""


class Function:
    """A function under construction. It takes and returns 64-bit integers, addresses included."""

    def __init__(self, name: str, parameters: int, target: Target) -> None:
        self.name, self.target = name, target
        self.parameters = [Value(self, f"%p{i}", int64) for i in range(parameters)]
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.define(instruction), dtype, lanes)

    def define(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def call(self, name: str, result: str, *arguments: object) -> str:
        """Call an intrinsic or a function of the C library. Arguments read as "type name"."""
        types = ", ".join(str(x).rpartition(" ")[0] for x in arguments)
        self._declarations[name] = f"declare {result} @{name}({types})"
        instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.define(instruction)
        self.do(instruction)
        return ""

    def call_address(self, address: Value, *arguments: Index) -> Value:
        """Call another function of this language."""
        listed = ", ".join(str(self.value(x)) for x in arguments)
        return self.emit(f"call i64 {self.define(f'inttoptr {address} to ptr')}({listed})", int64)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        first, *rest = self.matched(*operands)
        result = self.call(
            f"llvm.{name}.{_suffix(first.dtype, first.lanes)}", first.type, first, *rest
        )
        return Value(self, result, first.dtype, first.lanes)

    def value(self, x: Operand, dtype: DType = int64, lanes: int = 1) -> Value:
        if isinstance(x, Value):
            return x.spread(lanes)
        return Value(self, literal(x, dtype), dtype).spread(lanes)

    def matched(self, *operands: Operand) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        dtype, lanes = values[0].dtype if values else int64, max([1] + [x.lanes for x in values])
        return [self.value(x, dtype, lanes) for x in operands]

    def vector(self, elements: Sequence[Value]) -> Value:
        dtype, lanes = elements[0].dtype, len(elements)
        vector = elements[0].spread(lanes)
        for i, element in list(enumerate(elements))[1:]:
            vector = self.emit(f"insertelement {vector}, {element}, i32 {i}", dtype, lanes)
        return vector

    def lane_numbers(self, lanes: int, dtype: DType = int64) -> Value:
        return self.vector([self.value(i, dtype) for i in range(lanes)])

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        x, y = self.matched(a, b)
        lanes = max(x.lanes, condition.lanes)
        return self.emit(
            f"select {condition}, {x.spread(lanes)}, {y.spread(lanes)}", x.dtype, lanes
        )

    def min(self, a: Index, b: Index) -> Value:
        return self.intrinsic("smin", a, b)

    def max(self, a: Index, b: Index) -> Value:
        return self.intrinsic("smax", a, b)

    def variable(self, initial: Operand) -> Variable:
        value = initial if isinstance(initial, Value) else self.value(initial)
        slot = f"%s{next(self._numbers)}"
        self._allocations.append(f"{slot} = alloca {value.type}")
        variable = Variable(slot, value)
        variable.value = value
        return variable

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.do(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Any]:
        """An endless loop. It gives a function that leaves the loop unless its argument holds."""
        top, after = self._label(), self._label()

        def go_on_while(condition: Value) -> None:
            onward = self._label()
            self.do(f"br {condition}, label %{onward}, label %{after}\n{onward}:")

        self.do(f"br label %{top}\n{top}:")
        yield go_on_while
        self.do(f"br label %{top}\n{after}:")

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        start, stop = (0, start) if stop is None else (start, stop)
        counter = self.variable(start)
        with self.repeat() as go_on_while:
            i = counter.value
            go_on_while(i < stop)
            yield i
            counter.value = self.emit(f"add nsw {i}, {self.value(step).name}", int64)

    def vectors(
        self, start: Index, stop: Index, lanes: int, ragged: bool = True
    ) -> Iterator[Lanes]:
        """Whole vectors from `start` to `stop`; then, if `ragged`, a masked one for any rest."""
        rest = (self.value(stop) - start) % lanes
        for i in self.range(start, stop - rest, lanes):
            yield Lanes(i, lanes)
        if ragged and lanes > 1:
            with self.when(rest > 0):
                yield self.first_lanes(stop - rest, lanes, rest)

    def first_lanes(self, start: Index, lanes: int, count: Value) -> Lanes:
        narrow = count.astype(int32)
        return Lanes(start, lanes, self.lane_numbers(lanes, narrow.dtype) < narrow)

    def leave(self, result: Index) -> None:
        self.do(f"ret {self.value(result)}\n{self._label()}:")

    def pointer(self, address: Value, dtype: DType = int64) -> Buffer:
        """The elements that start at `address`."""
        return Buffer(self, self.define(f"inttoptr {address} to ptr"), dtype, (0,), (1,))

    def source(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f'define i64 @{self.name}({parameters}) nounwind "min-legal-vector-width"="512" {{'
        body = [head, *self._allocations, *self._lines, "ret i64 0", "}"]
        return "\n".join([*body, *self._declarations.values()])


class Variable:
    """A value that changes from one round of a loop to the next."""

    def __init__(self, slot: str, like: Value) -> None:
        self.slot, self.like = slot, like

    @property
    def value(self) -> Value:
        like = self.like
        return like.k.emit(f"load {like.type}, ptr {self.slot}", like.dtype, like.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        like = self.like
        like.k.do(f"store {like.k.value(new, like.dtype, like.lanes)}, ptr {self.slot}")


@dataclass(frozen=True)
class Lanes:
    """An index that selects `count` neighbours from `start`, or those of them that `mask` keeps."""

    start: Index
    count: int
    mask: Value | None = None

    def __add__(self, offset: Index) -> Lanes:
        return Lanes(self.start + offset, self.count, self.mask)


@dataclass(frozen=True)
class Buffer:
    """A strided array. Indexing it loads or stores a number, or with `Lanes` a vector."""

    k: Function
    address: str
    dtype: DType
    shape: tuple[Any, ...]
    strides: tuple[Index, ...]

    def shifted(self, elements: Index) -> Buffer:
        """The same array, that many elements further on."""
        stored = type_name(uint8 if self.dtype == bool_ else self.dtype)
        step = f"getelementptr {stored}, ptr {self.address}, {self.k.value(elements)}"
        return Buffer(self.k, self.k.define(step), self.dtype, self.shape, self.strides)

    def at(self, *index: Index) -> Buffer:
        """The array that is left when the leading axes are fixed at `index`."""
        start = self
        for i, stride in zip(index, self.strides):
            if not is_known(stride, 0):
                start = start.shifted(i * stride)
        rest = slice(len(index), None)
        return Buffer(self.k, start.address, self.dtype, self.shape[rest], self.strides[rest])

    def or_else(self, condition: Value, other: Buffer) -> Buffer:
        """This array if `condition` holds, and otherwise `other`, which has the same strides."""
        chosen = self.k.define(f"select {condition}, ptr {self.address}, ptr {other.address}")
        return Buffer(self.k, chosen, self.dtype, self.shape, self.strides)

    def prefetch(self) -> None:
        """Start fetching the first element into the L2 cache. Any address is safe."""
        self.k.call("llvm.prefetch.p0", "void", f"ptr {self.address}", "i32 0", "i32 2", "i32 1")

    def __getitem__(self, index: Any) -> Value:
        place, lanes, stride = self._locate(index)
        stored = uint8 if self.dtype == bool_ else self.dtype
        if lanes is None or lanes.count == 1 or is_known(stride, 0):
            value = self.k.emit(f"load {type_name(stored)}, ptr {place.address}, align 1", stored)
        elif lanes.mask is None and is_known(stride, 1):
            load = f"load {type_name(stored, lanes.count)}, ptr {place.address}, align 1"
            value = self.k.emit(load, stored, lanes.count)
        else:
            zeros = self.k.value(0, stored, lanes.count)
            name, *where = place._masked(("load", "gather"), zeros, lanes, stride)
            value = Value(self.k, self.k.call(name, zeros.type, *where, zeros), stored, lanes.count)
        return value.astype(self.dtype)

    def __setitem__(self, index: Any, new: Operand) -> None:
        place, lanes, stride = self._locate(index)
        value = self.k.value(new, self.dtype, lanes.count if lanes else 1)
        value = value.astype(uint8) if self.dtype == bool_ else value
        if lanes is None or lanes.count == 1 or (lanes.mask is None and is_known(stride, 1)):
            self.k.do(f"store {value}, ptr {place.address}, align 1")
        else:
            name, *where = place._masked(("store", "scatter"), value, lanes, stride)
            self.k.call(name, "void", value, *where)

    def _locate(self, index: Any) -> tuple[Buffer, Lanes | None, Index]:
        parts = index if isinstance(index, tuple) else (index,)
        assert len(parts) == len(self.strides)
        place = self.at(*[i.start if isinstance(i, Lanes) else i for i in parts])
        vectors = [pair for pair in zip(parts, self.strides) if isinstance(pair[0], Lanes)]
        lanes, stride = vectors[0] if vectors else (None, 0)
        return place, lanes, stride

    def _masked(self, verbs: tuple[str, str], like: Value, lanes: Lanes, stride: Index) -> Any:
        """The name of the masked intrinsic, then its arguments for address and mask."""
        k, count, suffix = self.k, lanes.count, _suffix(like.dtype, like.lanes)
        mask = k.value(True, bool_, count) if lanes.mask is None else lanes.mask
        if is_known(stride, 1):
            return f"llvm.masked.{verbs[0]}.{suffix}.p0", f"ptr {self.address}", mask
        steps = k.lane_numbers(count) * stride
        places = k.define(f"getelementptr {type_name(like.dtype)}, ptr {self.address}, {steps}")
        return f"llvm.masked.{verbs[1]}.{suffix}.v{count}p0", f"<{count} x ptr> {places}", mask


class Kernel(Function):
    """A function that does a range of the items of a grid, on any thread and in any order."""

    grid: Sequence[Value]

    def __init__(self, target: Target) -> None:
        super().__init__("kernel", 5, target)
        self.words, self.arrays, self._scratch, self.begin, self.end = self.parameters
        self._scratch_used = 0

    def runs(self) -> Iterator[tuple[list[Value], Value, Value]]:
        """This call's items as (position on the other axes, start, stop) along the last axis."""
        *outer, length = self.grid
        flat = self.variable(self.begin)
        with self.repeat() as go_on_while:
            go_on_while(flat.value < self.end)
            rest, start = flat.value // length, flat.value % length
            stop = self.min(length, start + self.end - flat.value)
            position = []
            for extent in reversed(outer):
                position.append(rest % extent)
                rest = rest // extent
            yield position[::-1], start, stop
            flat.value += stop - start

    def parallel(self) -> Iterator[list[Value]]:
        """The position in the grid of each of this call's items."""
        for position, start, stop in self.runs():
            for i in self.range(start, stop):
                yield [*position, i]

    def scratch(self, shape: Sequence[int], dtype: DType) -> Buffer:
        """A dense array that belongs to this thread. It starts out holding anything."""
        start = self.pointer(self._scratch + self._scratch_used, dtype)
        self._scratch_used += -(-math.prod(shape) * dtype.itemsize // 64) * 64
        assert self._scratch_used <= SCRATCH_BYTES
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Buffer(self, start.address, dtype, tuple(shape), strides)

    def fail_if(self, condition: Value) -> None:
        """Stop the step, so that Python can raise the error."""
        with self.when(condition):
            self.leave(1)


def is_known(x: Index, number: int) -> bool:
    return isinstance(x, int) and x == number


def _suffix(dtype: DType, lanes: int) -> str:
    element = f"{'f' if dtype.char in 'fd' else 'i'}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"
