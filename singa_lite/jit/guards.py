"""Noticing that Python state which a trace depended on has changed."""

import random
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import numpy as np

from singa_lite.jit.trees import PLAIN
from singa_lite.layer import Layer

_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 16
"""Larger containers and arrays are data, not settings: only their identity is checked."""
_CODE = (types.ModuleType, type, types.BuiltinFunctionType)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Guard:
    """A snapshot of objects' attributes, the containers in those, and functions' variables."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._containers: list[Collection[Any]] = []
        self._owners: list[object] = []
        self._lengths: list[int] = []
        self._contents: list[object] = []
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        self.generators: list[Any] = []

    def add(self, thing: object, depth: int = 2) -> None:
        """Layers and containers are followed to any depth, and other objects to `depth`."""
        if type(thing) in PLAIN or isinstance(thing, _CODE) or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, _GENERATORS):
            self.generators.append(thing)
        elif isinstance(thing, np.ndarray):
            if thing.nbytes <= _MOST_BYTES:
                self._probes.append((thing.tobytes, thing.tobytes()))
        elif isinstance(thing, dict | list | tuple | set):
            self._add_items(thing, thing.values() if isinstance(thing, dict) else thing, depth)
        elif isinstance(thing, Layer):
            self._add_items(thing, vars(thing).values(), 2)
        elif isinstance(thing, types.MethodType):
            self.add(thing.__self__, depth)
        elif depth and hasattr(thing, "__dict__") and not isinstance(thing, types.FunctionType):
            self._add_items(thing, vars(thing).values(), depth - 1)
        elif not depth:
            del self._seen[id(thing)]  # It may yet be added by a shorter path.

    def _add_items(self, owner: object, items: Collection[Any], depth: int) -> None:
        if len(items) > _MOST_ITEMS and not any(isinstance(item, Layer) for item in items):
            return
        if not isinstance(items, tuple):
            self._owners.append(owner)
            self._containers.append(items)
            self._lengths.append(len(items))
            self._contents += items
        for item in list(items):
            self.add(item, depth)

    def add_variables(self, function: object) -> None:
        """The closure and the globals that `function` names, and those of functions in them."""
        function = getattr(function, "__func__", function)
        function = getattr(function, "__wrapped__", function)
        if not isinstance(function, types.FunctionType) or id(function.__code__) in self._seen:
            return
        if str(function.__module__).startswith(("singa_lite.", "onnx_io.", "numpy.")):
            return
        self._seen[id(function.__code__)] = function
        for read in _variables(function):
            with suppress(ValueError):  # A closure's variable that has yet to be assigned.
                value = read()
                if not isinstance(value, _CODE):
                    self._probes.append((read, value))
                    self.add(value)
                    self.add_variables(value)

    def layers(self) -> list[Layer]:
        return [thing for thing in self._seen.values() if isinstance(thing, Layer)]

    def holds(self) -> bool:
        if [*map(len, self._containers)] != self._lengths:
            return False
        if not all(map(is_, chain.from_iterable(self._containers), self._contents)):
            if not all(map(_same, chain.from_iterable(self._containers), self._contents)):
                return False
            self._contents = [*chain.from_iterable(self._containers)]
        return not self._probes or all(_same(read(), value) for read, value in self._probes)

    def what_changed(self) -> str:
        before = iter(self._contents)
        for owner, items, length in zip(self._owners, self._containers, self._lengths):
            old = [next(before) for _ in range(length)]
            changed = [i for i, pair in enumerate(zip(items, old)) if not _same(*pair)]
            if changed and hasattr(owner, "__dict__") and not isinstance(owner, dict):
                return f"{type(owner).__name__}.{list(vars(owner))[changed[0]]}"
            if changed or len(items) != length:
                return f"a {type(owner).__name__}"
        return "an array"


def _variables(function: types.FunctionType) -> Iterator[Callable[[], Any]]:
    for cell in function.__closure__ or ():
        yield partial(getattr, cell, "cell_contents")
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    for name in {name for code in codes for name in code.co_names} & function.__globals__.keys():
        yield partial(function.__globals__.get, name)


def _same(a: Any, b: Any) -> bool:
    plain = type(a) is type(b) and (type(a) in PLAIN or isinstance(a, float | np.generic))
    return a is b or (plain and bool(a == b))


def random_state(generators: list[Any]) -> list[Any]:
    """Changes with each draw from Python's or NumPy's global generator, or from `generators`."""

    def state(generator: Any) -> Any:
        if isinstance(generator, np.random.Generator):
            return repr(generator.bit_generator.state)
        if hasattr(generator, "getstate"):
            return generator.getstate()
        _, words, *position = generator.get_state()
        return words.tobytes(), position

    return [state(generator) for generator in (random, np.random, *generators)]
