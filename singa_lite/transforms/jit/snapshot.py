"""What some Python objects held at one time, in a form that is quick to compare."""

from collections.abc import Callable, Collection
from itertools import chain
from operator import is_
from typing import Any

import numpy as np

from singa_lite.transforms.jit.trees import PLAIN


class Snapshot:
    """The items of containers, and the answers of functions that read one value each."""

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}
        self._owners: list[object] = []
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._contents: list[object] = []
        self._probes: list[tuple[Callable[[], Any], Any]] = []

    def add_items(self, owner: object, items: Collection[Any]) -> None:
        """`items` is `owner` itself, or a live view of it."""
        self._owners.append(owner)
        self._containers.append(items)
        self._lengths.append(len(items))
        self._contents += items

    def add_probe(self, read: Callable[[], Any]) -> Any:
        self._probes.append((read, value := read()))
        return value

    def absorb(self, other: "Snapshot") -> None:
        self._owners += other._owners
        self._containers += other._containers
        self._lengths += other._lengths
        self._contents += other._contents
        self._probes += other._probes

    def holds(self) -> bool:
        if [*map(len, self._containers)] != self._lengths:
            return False
        if not all(map(is_, chain.from_iterable(self._containers), self._contents)):
            if not all(map(_same, chain.from_iterable(self._containers), self._contents)):
                return False
            self._contents = [*chain.from_iterable(self._containers)]
        for read, value in self._probes:
            if (now := read()) is not value and not _same(now, value):
                return False
        return True

    def what_changed(self) -> str:
        before = iter(self._contents)
        for owner, items, length in zip(self._owners, self._containers, self._lengths):
            old = [next(before) for _ in range(length)]
            changed = [i for i, pair in enumerate(zip(items, old)) if not _same(*pair)]
            if changed and hasattr(owner, "__dict__") and not isinstance(owner, dict):
                return f"{type(owner).__name__}.{list(vars(owner))[changed[0]]}"
            if changed or len(items) != length:
                return self._attribute_holding(owner) or f"a {type(owner).__name__}"
        return "a variable, a class attribute or an array"

    def _attribute_holding(self, thing: object) -> str | None:
        for owner in self._owners:
            for name, value in getattr(owner, "__dict__", {}).items():
                if value is thing:
                    return f"{type(owner).__name__}.{name}"
        return None


def _same(a: Any, b: Any) -> bool:
    plain = type(a) is type(b) and (type(a) in PLAIN or isinstance(a, float | np.generic))
    return a is b or (plain and bool(a == b))
