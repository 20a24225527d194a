"""The sizes of axes that may vary, as the exported function sees them."""

import math
import operator
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple, cast

from onnx_io.graphs import Dims
from singa_lite import Tensor, autograd, backend
from singa_lite.backend import Array, Bindings, Dim, Guard, Primitive, Size, Spec, same, sizes
from singa_lite.callers import SourceLine, users_line
from singa_lite.core.operator import Inputs

NAMELESS = "?"
"""Starts the name that the recorder gives a varying size which is no input's axis."""

_FARTHEST = 2**31


class Comparison(NamedTuple):
    """The user's code compared an axis with a number, and may have branched on the answer."""

    axis: str
    other_side: int
    """A size that would have given the other answer."""
    line: SourceLine


class Axes(Bindings):
    """A symbol for each number that the file finds at run time, and how it finds it."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name: dict[str, Size] = {}
        self.comparisons: list[Comparison] = []
        self.given_to_len: set[Size] = set()
        self._names: dict[Size, str] = {}
        self._sources: dict[Size, Callable[[], Tensor]] = {}
        self._scalars: dict[int, tuple[Array, Size]] = {}

    def add(self, name: str, value: int, source: Callable[[], Tensor]) -> None:
        """The axis `name`, whose size `source` computes as a 0-d int64 tensor."""
        size = self.by_name[name] = self.computed(value, source, least=0)
        self._names[size] = name

    def computed(self, value: int, source: Callable[[], Tensor], least: float = -math.inf) -> Size:
        size = backend.symbol(least)
        self[size], self._sources[size] = value, source
        return size

    def as_number(self, size: Size) -> Tensor:
        """A float would forget its axis."""
        return autograd.as_tensor(size)

    def record(
        self, primitive: Primitive, arrays: Sequence[Array], settings: dict[str, Any], spec: Spec
    ) -> Array:
        """Export computes as eager mode does, but remembers which arrays hold a size."""
        array = primitive(*arrays, **backend.resolved(settings))
        if primitive is backend.size_value:
            self._scalars[id(array)] = array, settings["size"]
        return array

    def recomputed(self, tensor: Tensor) -> Tensor | None:
        """If it was made of a size, the same value by operators that a file can hold."""
        if id(tensor.held) not in self._scalars:
            return None
        size = self._scalars[id(tensor.held)][1]
        extremes = {max: autograd.maximum, min: autograd.minimum}
        result: Tensor = sizes.spelled(size, lambda symbol: self._sources[symbol](), extremes)
        return result.astype(tensor.dtype)

    def learn(self, guard: Guard) -> None:
        """The library's own guards only choose how to compute the example."""
        super().learn(guard)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename == sizes.__file__:
            if frame.f_code.co_name == "__index__":  # The usual probes find a size that was fixed.
                return
            frame = frame.f_back
        if (line := users_line()) != (frame.f_code.co_filename, frame.f_lineno):
            return
        symbol, *others = sizes.symbols_in(guard.size)
        if not others and symbol in self._names:
            flips = (
                n for n in self._near_zero(guard.size, symbol) if not self._holds(guard, symbol, n)
            )
            if (other_side := next(flips, None)) is not None:
                self.comparisons.append(Comparison(self._names[symbol], other_side, line))

    @staticmethod
    def _holds(guard: Guard, symbol: Size, n: int) -> bool:
        return Bindings({symbol: n}).satisfy([guard])

    def _near_zero(self, difference: Size, symbol: Size) -> Iterator[int]:
        """Positive values of `symbol` around where `difference` changes sign, then a neighbour."""

        def is_natural(n: int) -> bool:
            return self._holds(Guard(0, operator.ge, difference), symbol, n)

        start = is_natural(1)
        turn = bisect_left(range(_FARTHEST), True, 1, key=lambda n: is_natural(n) != start)
        yield from range(max(turn - 1, 1), turn + 2) if turn < _FARTHEST else (1,)
        yield self[symbol] + 1

    def with_length_restored(
        self, op: autograd.Reshape, candidates: Sequence[Size]
    ) -> autograd.Reshape:
        """reshape(len(x), ...) as reshape(x.shape[0], ...). The export's check tests the guess."""
        if op.shape and type(op.shape[0]) is int:
            for size in candidates:
                if size in self.given_to_len and self[size] == op.shape[0]:
                    return replace(op, shape=(cast(int, size), *op.shape[1:]))
        return op

    def stated_dims(self, op: autograd.Operator, inputs: Inputs) -> Dims | None:
        """What an operator's fields say of its result, where ONNX sees a computed shape."""
        if isinstance(op, autograd.Arange):
            return [self._dim(op.limit)] if same((op.start, op.delta), (0, 1)) else None
        if isinstance(op, autograd.Add | autograd.Sub | autograd.Mul | autograd.Where):
            axes = zip_longest(*[x.shape[::-1] for x in inputs if x is not None])
            return [self._only_named(lengths) for lengths in axes][::-1]
        if not isinstance(op, autograd.Reshape | autograd.BroadcastTo) or inputs[0] is None:
            return None
        dims = [self._dim(n) for n in op.shape]
        if -1 in dims:
            before, after = (
                Counter(dim for dim in map(self._dim, shape) if not isinstance(dim, int))
                for shape in (inputs[0].shape, op.shape)
            )
            # What is left over is fixed if the varying sizes cancel. The recorder fills it in.
            dims[dims.index(-1)] = (
                1 if before == after and None not in after and 0 not in dims else None
            )
        return dims

    def _only_named(self, lengths: Sequence[int | Size | None]) -> int | str | None:
        """An input's axis that broadcasts against nameless ones, as in x + table[: x.shape[1]]."""
        varying = {self._names[n] for n in lengths if isinstance(n, Size) and self[n] > 1}
        named = [axis for axis in varying if not axis.startswith(NAMELESS)]
        return named[0] if len(named) == 1 else None

    def _dim(self, size: Dim) -> int | str | None:
        return self._names.get(size) if isinstance(size, Size) else size
