"""Compiling the plain calls of an imported model, once they repeat.

A file's graph holds none of the user's Python, so nobody needs to be asked first. Compiling takes
as long as dozens of calls, so a model that is called only a few times stays in eager mode.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar

from singa_lite import Tensor
from singa_lite.core.context import Interpreter, as_one_call, context
from singa_lite.training.modes import stays_eager
from singa_lite.transforms.jit.compiled import Compiled

T = TypeVar("T")

_EAGER_CALLS = 2
"""How often inputs of the same shapes and dtypes run in eager mode first."""
_MOST_SIGNATURES = 1024


class RepeatedCalls:
    """Stands in for `as_one_call`, and enters graph mode itself for a call that it has seen."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._compiled = Compiled(as_one_call, warns=False)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RepeatedCalls, ()

    def __call__(self, key: Hashable, function: Callable[..., T], *inputs: Tensor) -> T:
        is_plain = type(context.interpreter) is Interpreter and not context.observers
        if is_plain and not stays_eager.get():
            if len(self._counts) >= _MOST_SIGNATURES:
                self._counts.clear()
            signature = key, *[(x.shape, x.dtype) for x in inputs]
            self._counts[signature] += 1
            if self._counts[signature] > _EAGER_CALLS:
                return self._compiled.as_one_call(key, function, *inputs)
        return as_one_call(key, function, *inputs)
