"""What a function's bytecode refers to."""

import dis
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

CONTENTS = "[]"
"""After a name, it says that the code may look inside the thing, and not just at its size."""

_VARIABLES, _ATTRIBUTES = ("LOAD_DEREF", "LOAD_GLOBAL"), ("LOAD_ATTR", "LOAD_METHOD")
_NOT_CONTENTS = ("append", "dtype", "nbytes", "ndim", "shape", "size")


class Mentions(NamedTuple):
    words: set[str]
    """The names of variables and attributes, each also with `CONTENTS` where that applies."""
    uses: Counter[str]
    """How often each outer variable is loaded. Those that are only appended to are left out."""
    strings: set[str]
    """Its string constants, any of which may be a name that is looked up by `getattr`."""


class Variable(NamedTuple):
    home: object
    """Its cell, or its function's globals."""
    name: str
    read: Callable[[], Any]
    uses: int


@lru_cache(1024)
def mentions(code: CodeType) -> Mentions:
    """Those of inner functions count too."""
    codes, words, uses, read = [code], set[str](), Counter[str](), set[str]()
    free, strings = code.co_freevars, set[str]()
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        strings |= {s for s in code.co_consts if isinstance(s, str)}
        callee = previous = None
        for step, following in pairwise(dis.get_instructions(code)):
            if step.opname not in _ATTRIBUTES:
                callee, previous = previous, step.argval
            if step.opname in (*_VARIABLES, *_ATTRIBUTES):
                attribute = following.argval if following.opname in _ATTRIBUTES else None
                is_measured = callee == "len" and "CALL" in following.opname
                words.add(step.argval)
                if not is_measured and attribute not in _NOT_CONTENTS:
                    words.add(step.argval + CONTENTS)
                if step.opname == "LOAD_GLOBAL" or (
                    step.opname in _VARIABLES and step.argval in free
                ):
                    uses[step.argval] += 1
                    read |= {step.argval} if attribute != "append" else set()
    return Mentions(words, Counter({name: uses[name] for name in read}), strings)


def variables(function: FunctionType) -> Iterator[Variable]:
    """The closure's variables, the globals and the defaults that it reads."""
    uses, scope = mentions(function.__code__).uses, function.__globals__
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for name, count in uses.items():
        if name in cells:
            yield Variable(cells[name], name, partial(getattr, cells[name], "cell_contents"), count)
        elif name in scope:
            yield Variable(scope, name, partial(scope.get, name), count)
    for name in "__defaults__", "__kwdefaults__":
        if getattr(function, name):
            yield Variable(function, "", partial(getattr, function, name), 1)
