"""Memory as planners see it: strided views of blocks that have no address yet."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from singa_lite.dtypes import DType

Sizes = tuple[int, ...]
ALIGNMENT = 64


@dataclass(eq=False, slots=True)
class Block:
    """A run of bytes. One with `contents` is a constant."""

    nbytes: int
    contents: np.ndarray[Any, Any] | None = None


@dataclass(frozen=True, slots=True)
class View:
    """An array inside a block. `strides` and `offset` count elements."""

    block: Block
    dtype: DType
    shape: Sizes
    strides: Sizes
    offset: int = 0

    @staticmethod
    def new(shape: Sequence[int], dtype: DType, order: Iterable[int] | None = None) -> View:
        """A dense view of a new block. `order` lists the axes from outermost to innermost."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(list(range(len(shape)) if order is None else order)):
            strides[axis], step = step, step * max(shape[axis], 1)
        return View(Block(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), tuple(strides))

    @staticmethod
    def constant(values: Any, dtype: DType | None = None) -> View:
        array = np.asarray(values, dtype, order="C")
        view = View.new(array.shape, array.dtype)
        view.block.contents = array
        return view

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Sizes:
        """The axes from outermost to innermost. Those that go nowhere in memory come first."""
        moving = [abs(s) if n > 1 else 0 for n, s in zip(self.shape, self.strides)]
        return tuple(sorted(range(self.ndim), key=lambda axis: -(moving[axis] or math.inf)))

    def like(self) -> View:
        return View.new(self.shape, self.dtype, self.order)

    def strided(self, shape: Iterable[int], strides: Iterable[int]) -> View:
        return View(self.block, self.dtype, tuple(shape), tuple(strides), self.offset)

    def transpose(self, *axes: int) -> View:
        return self.strided((self.shape[a] for a in axes), (self.strides[a] for a in axes))

    def broadcast_to(self, shape: Sequence[int]) -> View:
        own = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides)]
        return self.strided(shape, [0] * (len(shape) - self.ndim) + own)

    def slice(self, region: Sequence[range]) -> View:
        start = sum(r.start * stride for r, stride in zip(region, self.strides))
        part = self.strided(map(len, region), (r.step * s for r, s in zip(region, self.strides)))
        return replace(part, offset=self.offset + start) if part.size else part

    def along(self, axis: int, positions: range) -> View:
        return self.slice([positions if a == axis else range(n) for a, n in enumerate(self.shape)])

    def split(self, axis: int, parts: int) -> View:
        """With `axis` as two: (parts, the length of each)."""
        length, stride = self.shape[axis] // parts, self.strides[axis]
        shape = (*self.shape[:axis], parts, length, *self.shape[axis + 1 :])
        return self.strided(shape, (*self.strides[:axis], length * stride, *self.strides[axis:]))

    def reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements in row-major order, if strides can express that."""
        if not self.size:
            return self.strided(shape, [0] * len(shape))
        (merged,) = coalesce([self], range(self.ndim))
        runs, strides = list(zip(merged.shape, merged.strides)), []
        left, step = 1, 1
        for n in reversed(shape):
            if left == 1 and n > 1:
                left, step = runs.pop()
            if left % n:
                return None
            strides.append(step)
            left, step = left // n, step * n
        return self.strided(shape, strides[::-1])

    def same_places(self, other: View) -> bool:
        """Whether each element has the same offset in both."""
        moving = zip(self.shape, self.strides, other.strides)
        alike = (self.shape, self.offset) == (other.shape, other.offset)
        return alike and all(a == b for n, a, b in moving if n > 1)


def coalesce(views: Sequence[View], axes: Iterable[int]) -> list[View]:
    """Only `axes` of `views`, without those of size 1, and merged wherever all the views allow."""
    shape: list[int] = []
    columns: list[list[int]] = []
    for axis in axes:
        n, strides = views[0].shape[axis], [view.strides[axis] for view in views]
        if n == 1:
            continue
        if shape and columns[-1] == [n * stride for stride in strides]:
            shape[-1], columns[-1] = shape[-1] * n, strides
        else:
            shape.append(n)
            columns.append(strides)
    return [view.strided(shape, (column[i] for column in columns)) for i, view in enumerate(views)]


def joined(*parts: View) -> View:
    """One view with the axes of all `parts`, which start at the same place."""
    shape = [n for part in parts for n in part.shape]
    return parts[0].strided(shape, [stride for part in parts for stride in part.strides])


def evenly_spaced(views: Iterable[View]) -> list[View]:
    """`views` stacked on a new first axis, in runs that are as long as one stride can step."""
    runs: list[View] = []
    for view in views:
        if runs and replace(view, offset=(run := runs[-1]).offset) == _first_of(run):
            count, distance = run.shape[0], view.offset - run.offset
            if count == 1 or distance == count * run.strides[0]:
                runs[-1] = run.strided((count + 1, *view.shape), (distance // count, *view.strides))
                continue
        runs.append(view.strided((1, *view.shape), (0, *view.strides)))
    return runs


def _first_of(run: View) -> View:
    return run.strided(run.shape[1:], run.strides[1:])


def aligned_bytes(count: int) -> np.ndarray[Any, Any]:
    raw = np.empty(count + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:count]
