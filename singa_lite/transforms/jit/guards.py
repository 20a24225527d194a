"""Finding the Python state that a trace depends on, so that a change to it is noticed."""

import inspect
import io
import random
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from singa_lite.autograd import Operator, Tensor
from singa_lite.backend import NumpyArray
from singa_lite.callers import is_users
from singa_lite.ir.trace import Trace
from singa_lite.layer import Layer
from singa_lite.transforms.jit.mentions import CONTENTS, Variable, mentions, variables
from singa_lite.transforms.jit.snapshot import Snapshot
from singa_lite.transforms.jit.trees import PLAIN

_FEW_ITEMS, _FEW_BYTES = 1 << 12, 1 << 16
"""Larger containers and arrays are compared only if the user's code looks inside them."""
_MOST_ITEMS, _MOST_BYTES = 1 << 16, 1 << 22
"""Past these, comparing them on every call could cost more than eager mode does."""
_CONTAINERS = (dict, list, tuple, set, deque)
_NAMESPACES = (types.ModuleType, type)
_ATOMS = (*PLAIN, float, np.generic)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_LOOKUPS = ("getattr", "attrgetter", "vars", "globals", "__dict__", "__getattribute__")


class _Path(NamedTuple):
    """How the walk came to a thing."""

    snapshot: Snapshot
    name: str = ""
    """The last variable or attribute on the way."""
    depth: int = 2
    """How many more plain objects it enters unasked."""


class Guard:
    """Walks from the function, its arguments and the layers that it calls, and takes a snapshot.

    Whatever is small and near is taken. What is deep or large waits until some function of the
    user's that the walk has reached mentions its name.
    """

    def __init__(self, trace: Trace) -> None:
        self.snapshot, self._obstruct = Snapshot(), trace.obstruct
        self._words = {"", CONTENTS}
        self._waiting: dict[str, list[Callable[[], object]]] = defaultdict(list)
        self._used_once: dict[tuple[int, str], Snapshot] = {}
        """Variables that may turn out to be where a hook keeps its notes."""
        self._known_variables: set[tuple[int, str]] = set()
        self._generators: list[tuple[Any, Any]] = []
        self._large_arrays: list[NumpyArray] = []

    def add(self, thing: object) -> None:
        self._add(thing, _Path(self.snapshot))

    def _when(self, word: str, action: Callable[..., object], *arguments: Any) -> None:
        if word in self._words:
            action(*arguments)
        else:
            self._waiting[word].append(partial(action, *arguments))

    def _mention(self, words: set[str]) -> None:
        self._words |= words
        for word in words & self._waiting.keys():
            for action in self._waiting.pop(word, ()):
                action()

    def _add(self, thing: object, path: _Path) -> None:
        if isinstance(thing, _ATOMS) or id(thing) in path.snapshot.seen:
            return
        self._add_code(thing)
        if isinstance(thing, Iterator) and not isinstance(thing, io.IOBase):
            self._when(path.name + CONTENTS, self._obstruct, "draws from an iterator")
        elif _is_large(thing):
            self._when(path.name, path.snapshot.add_probe, thing.__len__)  # type: ignore[attr-defined]
            self._when(path.name + CONTENTS, self._add_large, thing, path)
        elif path.depth or isinstance(thing, (*_CONTAINERS, *_NAMESPACES, np.ndarray, Layer)):
            self._enter(thing, path)
        else:
            self._when(path.name, self._add, thing, path._replace(depth=1))

    def _enter(self, thing: Any, path: _Path) -> None:
        path.snapshot.seen[id(thing)] = thing
        if isinstance(thing, _GENERATORS):
            self._generators.append((thing, _random_state(thing)))
        elif isinstance(thing, np.ndarray):
            path.snapshot.add_probe(thing.tobytes)
        elif isinstance(thing, _CONTAINERS):
            for items in (thing.values(), thing.keys()) if isinstance(thing, dict) else [thing]:
                if not isinstance(thing, tuple):
                    path.snapshot.add_items(thing, items)
                for item in list(items):
                    self._add(item, path)
        elif isinstance(thing, _NAMESPACES):
            self._enter_namespace(thing)
        elif isinstance(thing, partial):
            self._add((thing.func, thing.args, thing.keywords), path)
        elif isinstance(thing, types.MethodType):
            self._add(thing.__self__, path)
        elif isinstance(thing, Layer):
            self._enter_object(thing, _Path(self.snapshot))
        elif not isinstance(thing, types.FunctionType):
            self._enter_object(thing, path._replace(depth=path.depth - 1))

    def _enter_object(self, thing: object, path: _Path) -> None:
        self.add(type(thing))
        if hasattr(thing, "__dict__"):
            path.snapshot.add_items(thing, vars(thing).values())
            for name, value in [*vars(thing).items()]:
                self._add(value, path._replace(name=name))
        for kind in type(thing).__mro__:
            for name, slot in vars(kind).items() if is_users(kind.__module__) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    self._add_probe(partial(getattr, thing, name, None), path._replace(name=name))

    def _add_probe(self, read: Callable[[], Any], path: _Path) -> None:
        self._add(path.snapshot.add_probe(read), path)

    def _enter_namespace(self, space: type | types.ModuleType) -> None:
        """The settings in a user's class or module, and whatever else in it is mentioned."""
        for base in getattr(space, "__bases__", ()):
            self.add(base)
        if not is_users(space.__module__ if isinstance(space, type) else space.__name__):
            return
        is_layer = isinstance(space, type) and issubclass(space, Layer)
        is_followed = is_layer or not (_is_installed(space) or _runs_on_every_call(space))
        for name, value in [*vars(space).items()]:
            read, path = partial(vars(space).get, name), _Path(self.snapshot, name)
            if isinstance(value, (*_ATOMS, tuple, list, dict)) and not name.startswith("_"):
                self._add_probe(read, path)
            elif is_followed and _function_of(value):
                self._when("" if _is_called_unnamed(name) else name, self._add_code, value)
                if is_layer:
                    self._when("getattr", self._add_code, value)
            elif is_followed and not name.startswith("__"):
                self._when(name, self._add_probe, read, path)

    def _add_large(self, data: Any, path: _Path) -> None:
        if isinstance(data, np.ndarray):
            sharing = [x for x in (data, data.base) if isinstance(x, np.ndarray)]
            self._large_arrays += [data] if any(x.flags.writeable for x in sharing) else []
        elif id(data) not in path.snapshot.seen:
            items = data.values() if isinstance(data, dict) else data
            if len(data) <= _MOST_ITEMS and all(isinstance(x, (*_ATOMS, Tensor)) for x in items):
                self._enter(data, path)
            else:
                self._obstruct(f"looks into a {type(data).__name__} of {len(data):,} items")

    def _add_code(self, thing: object) -> None:
        """The names that a user's function mentions, and its outer variables."""
        function = _function_of(thing)
        if function is None or id(function) in self.snapshot.seen:
            return
        self.snapshot.seen[id(function)] = function
        words, _, strings = mentions(function.__code__)
        self._mention(words | strings)
        for lookup in _LOOKUPS:  # Without one, `batch["x"]` says nothing of an array `data.x`.
            self._when(lookup, self._mention, {string + CONTENTS for string in strings})
        for variable in variables(function):
            with suppress(ValueError):  # A closure's variable that has yet to be assigned.
                self._add_variable(variable)

    def _add_variable(self, variable: Variable) -> None:
        key, snapshot = (id(variable.home), variable.name), self.snapshot
        if key in self._known_variables:
            snapshot.absorb(self._used_once.pop(key, Snapshot()))
            return
        self._known_variables.add(key)
        if variable.uses == 1 and not isinstance(variable.read(), (Layer, *_NAMESPACES)):
            snapshot = self._used_once[key] = Snapshot()
        self._add_probe(variable.read, _Path(snapshot, variable.name))

    def reaches_tensor(self, thing: object) -> bool:
        snapshots = self.snapshot, *self._used_once.values()
        return isinstance(thing, Tensor) and any(id(thing) in part.seen for part in snapshots)

    @contextmanager
    def host_code(self) -> Iterator[None]:
        """A variable that is used once, and that a hook changes, is that hook's own business."""
        intact = [key for key, snapshot in self._used_once.items() if snapshot.holds()]
        yield
        for key in intact:
            if not self._used_once[key].holds():
                del self._used_once[key]

    def finish(self, copied: Iterable[NumpyArray]) -> Snapshot:
        """The whole snapshot, with the arrays that the trace has `copied`, whatever their size."""
        if any(_random_state(generator) != state for generator, state in self._generators):
            self._obstruct("draws from numpy.random or random")
        arrays = {id(array): array for array in copied}
        for array in self._large_arrays:
            if array.nbytes > _MOST_BYTES and id(array) not in arrays:
                self._obstruct(f"looks into {array.nbytes:,} bytes of NumPy array, not of a Tensor")
            else:
                arrays[id(array)] = array
        for array in arrays.values():
            self.snapshot.add_probe(array.tobytes)
        for snapshot in self._used_once.values():
            self.snapshot.absorb(snapshot)
        self._waiting.clear()
        return self.snapshot


def _is_large(thing: object) -> bool:
    if isinstance(thing, np.ndarray):
        return thing.nbytes > _FEW_BYTES
    if not isinstance(thing, _CONTAINERS) or len(thing) <= _FEW_ITEMS:
        return False
    items: Collection[object] = thing.values() if isinstance(thing, dict) else thing
    return not any(isinstance(item, Layer) for item in items)


def _function_of(thing: object) -> types.FunctionType | None:
    """The user's function that `thing` is, or that it wraps as a method or a decorator does."""
    thing = thing.fget if isinstance(thing, property) else thing
    if isinstance(thing, types.MethodType | classmethod):
        return _function_of(thing.__func__)
    if isinstance(thing, types.FunctionType) and is_users(thing.__globals__.get("__name__")):
        return thing
    is_wrapper = callable(thing) and inspect.getattr_static(thing, "__wrapped__", None)
    return _function_of(thing.__wrapped__) if is_wrapper else None  # type: ignore[attr-defined]


def _is_installed(space: type | types.ModuleType) -> bool:
    """Whether it is likely another library's, whose code would lead the walk on without end."""
    return "-packages" in str(getattr(inspect.getmodule(space), "__file__", ""))


def _runs_on_every_call(space: object) -> bool:
    return isinstance(space, type) and issubclass(space, Operator) and not space.traceable


def _is_called_unnamed(method: str) -> bool:
    """Whether Python or this library may call it in a step, though the user's code does not."""
    if method.startswith("__"):
        return method not in (*vars(object), "__post_init__")
    return method in ("forward", "backward", "train_one_batch", "updated", "call")


def _random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return generator.getstate()
    _, words, *position = generator.get_state()
    return words.tobytes(), position
