"""Finding what a function refers to, without calling it.

    def shortcut(x):
        return norm(parts.conv(x))

Here the search finds "norm" and "parts.conv". It follows the variables of a closure, defaults, the
globals that the code names, and from there functions, containers and the attributes that the code
names. It runs no property, and stays out of this library and the standard one.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, NoneType
from typing import NamedTuple

import numpy as np

from singa_lite.autograd import Tensor
from singa_lite.callers import is_library
from singa_lite.core import tree

_DATA = (int, float, str, bytes, NoneType, np.ndarray, np.generic, Tensor)


class _Names(NamedTuple):
    """What a function's code mentions, that of the functions inside it included."""

    globals: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()


class _Reference(NamedTuple):
    name: str | None
    """None for a step that is left out of the dotted name, as from a method to its object."""
    value: object
    attributes: tuple[str, ...] = ()
    """Those that the code which holds the value may read from it."""


def referred_to(
    function: object, is_wanted: Callable[[object], bool]
) -> Iterator[tuple[tuple[str, ...], object]]:
    """Each wanted object that `function` leads to, after the names on the way there."""
    seen: dict[tuple[int, tuple[str, ...]], object] = {}  # The values keep the ids in use.
    pending: list[tuple[tuple[str, ...], _Reference]] = [((), _Reference(None, function))]
    for path, (_, value, attributes) in pending:  # Breadth first, so the shortest name comes first.
        if is_wanted(value):
            yield path, value
        elif not isinstance(value, _DATA) and (key := _key(value, attributes)) not in seen:
            seen[key] = value
            for reference in _references(value, attributes):
                step = () if reference.name is None else (reference.name,)
                pending.append(((*path, *step), reference))


def _key(value: object, attributes: tuple[str, ...]) -> tuple[int, tuple[str, ...]]:
    if isinstance(value, MethodType):  # Each look-up makes a new one.
        return id(value.__self__), (str(id(value.__func__)),)
    return id(value), attributes


def _references(value: object, attributes: tuple[str, ...]) -> Iterator[_Reference]:
    if isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, MethodType):
        yield _Reference(None, value.__func__)
        yield _Reference(None, value.__self__, _attributes_read_by(value.__func__))
    elif isinstance(value, partial):
        read = _attributes_read_by(value.func)
        yield _Reference(None, value.func)
        for key, argument in (*enumerate(value.args), *value.keywords.items()):
            yield _Reference(str(key), argument, read)
    elif isinstance(value, list | tuple | dict):
        for place, item in (tree.children(value) or {}).items():
            yield _Reference(str(place), item, attributes)
    else:
        yield from _attributes(value, attributes)


def _variables(function: FunctionType) -> Iterator[_Reference]:
    if wrapped := vars(function).get("__wrapped__"):
        yield _Reference(None, wrapped)
    if not _has_users_code(function):
        return
    code, names = function.__code__, _names_in(function.__code__)
    variables = {n: function.__globals__[n] for n in names.globals if n in function.__globals__}
    positional = code.co_varnames[: code.co_argcount]
    variables |= zip(reversed(positional), reversed(function.__defaults__ or ()))
    variables |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    for name, value in variables.items():
        yield _Reference(name, value, names.attributes)


def _attributes(holder: object, attributes: tuple[str, ...]) -> Iterator[_Reference]:
    classes = (holder if isinstance(holder, type) else type(holder)).__mro__
    own = vars(holder) if type(holder).__dictoffset__ else {}
    for name in (*attributes, "__call__", "__wrapped__"):
        label = name if name in attributes else None
        if name in own:
            yield _Reference(label, own[name], attributes)
            continue
        for value in (vars(cls)[name] for cls in classes if name in vars(cls)):
            if isinstance(value, staticmethod | classmethod):
                value = value.__func__
            elif isinstance(value, FunctionType):
                value = MethodType(value, holder)
            yield _Reference(label, value, attributes)


def _attributes_read_by(function: object) -> tuple[str, ...]:
    inner = _undecorated(function)
    return _names_in(inner.__code__).attributes if inner and _has_users_code(inner) else ()


def is_users(function: object) -> bool:
    """Whether it is a function that the user wrote, with or without decorators."""
    return (inner := _undecorated(function)) is not None and _has_users_code(inner)


def _undecorated(function: object) -> FunctionType | None:
    while hasattr(function, "__dict__") and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    return function if isinstance(function, FunctionType) else None


def _has_users_code(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return not is_library(function.__code__.co_filename) and package not in sys.stdlib_module_names


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    global_names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    loads = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
    attributes = [step.argval for step in steps if step.opname in loads]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            global_names += _names_in(inner).globals
            attributes += _names_in(inner).attributes
    return _Names(tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(attributes)))
