"""The sizes of axes that may vary, as the exported function sees them."""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from onnx_io.graphs import Dims
from singa_lite import autograd
from singa_lite.callers import SourceLine, users_line
from singa_lite.core.operator import Inputs

NAMELESS = "?"
"""Starts the name that the recorder gives a varying size which is no input's axis."""


class Comparison(NamedTuple):
    """The user's code compared an axis with a number, and may have branched on the answer."""

    axis: str
    other_side: int
    """A size that would have given the other answer."""
    line: SourceLine


def _noticed(compare: Callable[[float, float], bool]) -> Any:
    """A comparison method that also notes a Comparison, if the user's own code called it."""

    def method(self: "AxisSize", other: object) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        number = int(other) if isinstance(other, int) else other
        answer, caller, line = compare(int(self), number), sys._getframe(1), users_line()
        if line == (caller.f_code.co_filename, caller.f_lineno) and abs(number) < sys.maxsize:
            nearby = range(max(int(number) - 1, 1), int(number) + 2)
            flips = [n for n in nearby if compare(n, number) != answer]
            self.comparisons += [Comparison(self.axis, n, line) for n in flips[:1]]
        return answer

    return method


class AxisSize(autograd.Size):
    """The size of the axis that is named `axis` in the file."""

    axis: str
    comparisons: list[Comparison]

    __lt__, __le__ = _noticed(operator.lt), _noticed(operator.le)
    __gt__, __ge__ = _noticed(operator.gt), _noticed(operator.ge)
    __eq__, __ne__ = _noticed(operator.eq), _noticed(operator.ne)
    __hash__ = int.__hash__


def with_length_restored(op: autograd.Reshape, sizes: Iterable[AxisSize]) -> autograd.Reshape:
    """reshape(len(x), ...) as reshape(x.shape[0], ...). The export's check tests the guess."""
    if op.shape and type(op.shape[0]) is int:
        for size in sizes:
            if size.given_by_len and int(size) == op.shape[0]:
                return replace(op, shape=(size, *op.shape[1:]))
    return op


def stated_dims(op: autograd.Operator, inputs: Inputs) -> Dims | None:
    """What an operator's fields say of its result, where ONNX sees a shape computed at run time."""
    if isinstance(op, autograd.Arange):
        counts_from_zero = _dim(op.start) == 0 and _dim(op.delta) == 1
        return [_dim(op.limit)] if counts_from_zero else None
    if isinstance(op, autograd.Add | autograd.Sub | autograd.Mul | autograd.Where):
        axes = zip_longest(*[x.shape[::-1] for x in inputs if x is not None])
        return [_only_named(sizes) for sizes in axes][::-1]
    if not isinstance(op, autograd.Reshape | autograd.BroadcastTo) or inputs[0] is None:
        return None
    dims = [_dim(n) for n in op.shape]
    if -1 in dims:
        before, after = (
            Counter(dim for dim in map(_dim, shape) if not isinstance(dim, int))
            for shape in (inputs[0].shape, op.shape)
        )
        # The -1 stands for a fixed size if the same varying sizes appear before and after. Any
        # int says so: the recorder takes the actual size from the example.
        dims[dims.index(-1)] = (
            1 if before == after and None not in after and 0 not in dims else None
        )
    return dims


def _only_named(sizes: Sequence[int | None]) -> int | str | None:
    """The name of a broadcast axis, if one operand names it, as in x + table[: x.shape[1]]."""
    varying = {n.axis for n in sizes if isinstance(n, AxisSize) and int(n) > 1}
    named = [axis for axis in varying if not axis.startswith(NAMELESS)]
    return named[0] if len(named) == 1 else None


def _dim(size: int) -> int | str | None:
    if isinstance(size, autograd.Size):
        return size.axis if isinstance(size, AxisSize) else None
    return size
