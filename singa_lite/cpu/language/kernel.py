"""The kernel language: functions and their loops.

Running a kernel writes its code. A `for` over `k.range` runs its Python body once, to emit the
body of a loop; an ordinary Python loop unrolls.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.expressions import Builder, Expr, Index
from singa_lite.cpu.language.target import Target
from singa_lite.dtypes import DType, int32, int64

SCRATCH_BYTES = 4 << 20
"""How much memory of its own each thread offers a kernel."""


class Function(Builder):
    """A function under construction. It takes and returns 64-bit integers, addresses included."""

    def __init__(self, name: str, parameters: int, target: Target) -> None:
        super().__init__()
        self.name, self.target = name, target
        self.parameters = [Expr(self, f"%p{i}", int64) for i in range(parameters)]

    def call_address(self, address: Expr, *arguments: Index) -> Expr:
        """Call another function of this language."""
        listed = ", ".join(str(self.value(x)) for x in arguments)
        return self.emit(f"call i64 {self.define(f'inttoptr {address} to ptr')}({listed})", int64)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Expr], None]]:
        """An endless loop. It gives a function that leaves the loop unless its argument holds."""
        top, after = self._label(), self._label()

        def go_on_while(condition: Expr) -> None:
            onward = self._label()
            self.do(f"br {condition}, label %{onward}, label %{after}\n{onward}:")

        self.do(f"br label %{top}\n{top}:")
        yield go_on_while
        self.do(f"br label %{top}\n{after}:")

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Expr]:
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

    def first_lanes(self, start: Index, lanes: int, count: Expr) -> Lanes:
        narrow = count.astype(int32)
        return Lanes(start, lanes, self.lane_numbers(lanes, narrow.dtype) < narrow)

    def leave(self, result: Index) -> None:
        self.do(f"ret {self.value(result)}\n{self._label()}:")

    def pointer(self, address: Expr, dtype: DType = int64) -> Buffer:
        """The elements that start at `address`."""
        return Buffer(self, self.define(f"inttoptr {address} to ptr"), dtype, (0,), (1,))

    def source(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f'define i64 @{self.name}({parameters}) nounwind "min-legal-vector-width"="512" {{'
        body = [head, *self._allocations, *self._lines, "ret i64 0", "}"]
        return "\n".join([*body, *self._declarations.values()])


class Kernel(Function):
    """A function that does a range of the items of a grid, on any thread and in any order."""

    grid: Sequence[Expr]

    def __init__(self, target: Target) -> None:
        super().__init__("kernel", 5, target)
        self.words, self.arrays, self._scratch, self.begin, self.end = self.parameters
        self._scratch_used = 0

    def runs(self) -> Iterator[tuple[list[Expr], Expr, Expr]]:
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

    def parallel(self) -> Iterator[list[Expr]]:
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

    def fail_if(self, condition: Expr) -> None:
        """Stop the step, so that Python can raise the error."""
        with self.when(condition):
            self.leave(1)
