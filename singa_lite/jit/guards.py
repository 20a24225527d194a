"""Noticing that Python state which a trace depended on has changed."""

import dis
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count, pairwise
from operator import is_
from typing import Any

import numpy as np

from singa_lite.autograd import Tensor
from singa_lite.backend import NumpyArray
from singa_lite.jit.trees import PLAIN
from singa_lite.layer import Layer

_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 16
"""Larger containers and arrays are data, not settings: only their identity is checked."""
_NAMESPACES = (types.ModuleType, type)
_SETTINGS = (float, np.generic, tuple, list, dict)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = {"singa_lite", "onnx_io", "numpy", *sys.stdlib_module_names}


class Guard:
    """A snapshot of objects' attributes, the containers in those, and functions' variables."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._containers: list[Collection[Any]] = []
        self._owners: list[object] = []
        self._lengths: list[int] = []
        self._contents: list[object] = []
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        self._variables: list[Guard] = []
        self._generators: list[tuple[Any, Any]] = []

    def add(self, thing: object, depth: int = 2) -> None:
        """Layers and containers are followed to any depth, and other objects to `depth`."""
        if type(thing) in PLAIN or id(thing) in self._seen:
            return
        self.add_variables(thing)
        self._seen[id(thing)] = thing
        if isinstance(thing, _GENERATORS):
            self._generators.append((thing, _random_state(thing)))
        elif isinstance(thing, np.ndarray):
            if thing.nbytes <= _MOST_BYTES:
                self._probes.append((thing.tobytes, thing.tobytes()))
        elif isinstance(thing, count):
            self._probes.append((thing.__repr__, repr(thing)))
        elif isinstance(thing, dict):
            self._add_items(thing, thing.values(), depth)
            self._add_items(thing, thing.keys(), 0)
        elif isinstance(thing, list | tuple | set | deque):
            self._add_items(thing, thing, depth)
        elif isinstance(thing, _NAMESPACES):
            self._add_namespace(thing)
        elif isinstance(thing, Layer):
            self._add_items(thing, vars(thing).values(), 2)
            self.add(type(thing))
        elif isinstance(thing, partial):
            self.add((thing.func, thing.args, thing.keywords), depth)
        elif isinstance(thing, types.MethodType):
            self.add(thing.__self__, depth)
        elif not depth:
            del self._seen[id(thing)]  # It may yet be added by a shorter path.
        elif not isinstance(thing, types.FunctionType):
            self._add_object(thing, depth - 1)

    def _add_object(self, thing: object, depth: int) -> None:
        if hasattr(thing, "__dict__"):
            self._add_items(thing, vars(thing).values(), depth)
        self.add(type(thing))
        for kind in filter(_is_users, type(thing).__mro__):
            for name, slot in vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType):
                    self._add_probe(partial(getattr, thing, name, None), depth)

    def _add_probe(self, read: Callable[[], Any], depth: int = 2) -> None:
        self._probes.append((read, value := read()))
        self.add(value, depth)

    def _add_namespace(self, space: type | types.ModuleType) -> None:
        """The settings in a user's class or module, and the variables of a layer's methods."""
        is_layer = isinstance(space, type) and issubclass(space, Layer)
        for base in getattr(space, "__bases__", ()):
            self.add(base)
        for name, value in [*vars(space).items()] if _is_users(space) else ():
            if is_layer:
                self.add_variables(value)
            if not name.startswith("_") and (type(value) in PLAIN or isinstance(value, _SETTINGS)):
                self._add_probe(partial(getattr, space, name, None))

    def add_contents(self, arrays: Iterable[NumpyArray]) -> None:
        """Arrays that the trace has copied, whatever their size."""
        self._probes += [(array.tobytes, array.tobytes()) for array in arrays]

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
        if not isinstance(function, types.FunctionType) or id(function) in self._seen:
            return
        self._seen[id(function)] = function
        for read, uses in _variables(function) if _is_users(function) else ():
            with suppress(ValueError):  # A closure's variable that has yet to be assigned.
                if isinstance(value := read(), _NAMESPACES) or uses > 1:
                    self._add_probe(read)
                else:
                    self._add_variable(read, value)

    def _add_variable(self, read: Callable[[], Any], value: object) -> None:
        variable = Guard()
        variable._probes.append((read, value))
        (self if isinstance(value, Layer | types.FunctionType | count) else variable).add(value)
        self._variables.append(variable)
        self._generators += variable._generators

    def reaches_tensor(self, thing: object) -> bool:
        guards = self, *self._variables
        return isinstance(thing, Tensor) and any(id(thing) in guard._seen for guard in guards)

    def forget_changed_variables(self) -> None:
        """A function that uses a variable at most once may log to it without depending on it."""
        self._variables = [variable for variable in self._variables if variable.holds()]

    def drew_random_numbers(self) -> bool:
        return any(_random_state(generator) != state for generator, state in self._generators)

    def holds(self) -> bool:
        if [*map(len, self._containers)] != self._lengths:
            return False
        if not all(map(is_, chain.from_iterable(self._containers), self._contents)):
            if not all(map(_same, chain.from_iterable(self._containers), self._contents)):
                return False
            self._contents = [*chain.from_iterable(self._containers)]
        if self._probes and not all(_same(read(), value) for read, value in self._probes):
            return False
        return all(map(Guard.holds, self._variables))

    def what_changed(self) -> str:
        before = iter(self._contents)
        for owner, items, length in zip(self._owners, self._containers, self._lengths):
            old = [next(before) for _ in range(length)]
            changed = [i for i, pair in enumerate(zip(items, old)) if not _same(*pair)]
            if changed and hasattr(owner, "__dict__") and not isinstance(owner, dict):
                return f"{type(owner).__name__}.{list(vars(owner))[changed[0]]}"
            if changed or len(items) != length:
                return f"a {type(owner).__name__}"
        return "a variable, a class attribute or an array"


def _is_users(code: object) -> bool:
    home = getattr(code, "__name__" if isinstance(code, types.ModuleType) else "__module__", "")
    return str(home).partition(".")[0] not in _LIBRARIES


def _variables(function: types.FunctionType) -> Iterator[tuple[Callable[[], Any], int]]:
    """A way to read each of its outer variables, and how often its own body uses that.

    Appending to a list is no use of it, nor is what an inner function, such as a hook, does.
    """
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    uses = Counter(
        step.argval
        for step, following in pairwise(dis.get_instructions(function.__code__))
        if step.opname in ("LOAD_DEREF", "LOAD_GLOBAL") and "append" not in following.argrepr
    )
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        yield partial(getattr, cell, "cell_contents"), uses[name]
    for name in {name for code in codes for name in code.co_names} & function.__globals__.keys():
        yield partial(function.__globals__.get, name), uses[name]
    if function.__defaults__:
        yield partial(getattr, function, "__defaults__"), 1


def _same(a: Any, b: Any) -> bool:
    plain = type(a) is type(b) and (type(a) in PLAIN or isinstance(a, float | np.generic))
    return a is b or (plain and bool(a == b))


def _random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return generator.getstate()
    _, words, *position = generator.get_state()
    return words.tobytes(), position
