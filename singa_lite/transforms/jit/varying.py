"""Finding the integers that differ from call to call, and giving each a symbolic size."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from singa_lite.backend import Array, Bindings, Dim, Primitive, Size, Spec, pinned, symbol
from singa_lite.core.context import context

ENABLED = False


def _record(
    primitive: Primitive, arrays: Sequence[Array], settings: dict[str, Any], spec: Spec
) -> Array:
    if tracer := context.interpreter.tracer:
        return tracer.trace.record(primitive, arrays, settings, spec)
    return primitive(*arrays, **pinned(settings))


class Sizes(Bindings):
    """The symbols of one call, and the `shapes` of the inputs that brought some."""

    shapes: tuple[Sequence[Dim], ...] = ()
    record = staticmethod(_record)

    def candidates(self) -> Iterator[Size]:
        """What another integer is likely to be: a size, or the product of neighbouring ones."""
        for length in range(1, max(map(len, self.shapes), default=0) + 1):
            for shape in self.shapes:
                for start in range(len(shape) - length + 1):
                    if isinstance(size := math.prod(shape[start : start + length]), Size):  # type: ignore[type-var]
                        yield size


class Pattern:
    """The integers at one place in a function: an input's shape, or an operator's settings.

    Each stays a constant until it has had two values. It then stands for a size of this call that
    has its value, or else gets a symbol of its own. That choice is checked on every call, so it can
    only affect how many plans are made.
    """

    def __init__(self, first: Sequence[int]) -> None:
        self.first = tuple(first)
        self.varies = False
        self._choices: dict[int, list[Size]] = {}
        self._own: dict[int, Size] = {}

    def match(self, integers: Sequence[int], sizes: Sizes) -> tuple[Dim, ...]:
        if not ENABLED:
            return tuple(integers)
        return tuple([self._size(i, n, sizes) for i, n in enumerate(integers)])

    def _size(self, position: int, n: int, sizes: Sizes) -> Dim:
        if n < 2 or (n == self.first[position] and position not in self._choices):
            return n
        self.varies = True
        choices = self._choices.setdefault(position, [])
        for size in choices:
            if size is self._own.get(position):
                sizes.setdefault(size, n)
            if sizes.covers(size) and sizes[size] == n:
                return size
        found = next((size for size in sizes.candidates() if sizes[size] == n), None)
        if found is None:
            found = self._own.setdefault(position, symbol())
            if sizes.setdefault(found, n) != n:
                return n
        choices.append(found)
        return found
