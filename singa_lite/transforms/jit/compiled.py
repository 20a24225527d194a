"""`jit`: a function, and the recording that its calls share."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from operator import is_not
from typing import Any

import numpy as np

from singa_lite.callers import users_line
from singa_lite.core import tree
from singa_lite.core.context import as_one_call, context, is_training
from singa_lite.core.tensor import FromArray, Tensor
from singa_lite.errors import EagerFallbackWarning
from singa_lite.ir.trace import key_of
from singa_lite.transforms.jit.recording import Recording
from singa_lite.transforms.jit.run import Run

_PATIENCE = 12
"""After this many calls in a row that each needed a new plan, a function pauses in eager mode."""
_FIRST_PAUSE = 64
_SPARE_ENTRIES, _MOST_VERSIONS = 4096, 32
"""A recording starts afresh once it holds this many versions of the longest call, plus a few."""


def jit(function: Callable[..., Any], pure: bool = False) -> "Compiled":
    """Run a function of Tensors in graph mode, where its operators are fused into native code.

    Its Python still runs on every call, so it gives what the function gives, up to rounding. Arrays
    among the arguments become Tensors. `pure=True` promises that it depends on its arguments and on
    other tensors alone, and has no effect but on tensors. Its Python then need not run again.
    """
    return Compiled(function, pure)


class Compiled:
    """A function under `jit`."""

    def __init__(
        self, function: Callable[..., Any], pure: bool = False, warns: bool = True
    ) -> None:
        self.__wrapped__, self._pure, self._warns = function, pure, warns
        self._recording, self._longest = Recording(), 0
        self._new_plans_in_a_row, self._eager_calls_left, self._pause = 0, 0, _FIRST_PAUSE

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.__wrapped__, self._pure, self._warns)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._call_as_one if self._pure else self.__wrapped__
        call = _with_tensors(function, args, kwargs)
        interpreter, observers = context.interpreter, context.observers
        if interpreter.sees_parts or interpreter.exporting:
            return call()
        if self._eager_calls_left > 0 or any(observer.needs_values for observer in observers):
            self._eager_calls_left -= 1
            return call()
        run = Run(self._recording)
        result = run.execute(call)
        if run.compiled:
            self._count_new_plan(run)
        else:
            self._new_plans_in_a_row = 0
        return result

    def _call_as_one(self, *args: Any, **kwargs: Any) -> Any:
        mode = (self, is_training(), context.evaluating)
        if not kwargs and all(isinstance(x, Tensor) for x in args):
            return as_one_call(mode, self.__wrapped__, *args)
        paths, leaves = zip(*tree.leaves_with_paths((args, kwargs)))
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

        def function(*tensors: Tensor) -> Any:
            new = dict(enumerate(leaves)) | dict(zip(positions, tensors))
            positional, named = tree.with_leaves((args, kwargs), new.values())
            return self.__wrapped__(*positional, **named)

        key = (mode, paths, *map(_key_of_argument, leaves))
        return as_one_call(key, function, *[leaves[i] for i in positions])

    def _count_new_plan(self, run: Run) -> None:
        self._longest = max(self._longest, run.turn)
        if len(self._recording.entries) > _SPARE_ENTRIES + _MOST_VERSIONS * self._longest:
            self._recording = Recording()
        self._new_plans_in_a_row += 1
        if self._new_plans_in_a_row < _PATIENCE:
            return
        self._new_plans_in_a_row = _PATIENCE - 3  # After the pause, a few calls show if it settled.
        self._eager_calls_left, self._pause = self._pause, 2 * self._pause
        if self._warns:
            self._warns, line = False, run.first_miss or users_line()
            subject = getattr(self.__wrapped__, "__self__", self.__wrapped__)
            name = getattr(subject, "__name__", type(subject).__name__)
            message = (
                f"{name} runs in eager mode for now, which is slower, because each of its last "
                f"{_PATIENCE} calls computed something new, starting at {line}."
            )
            warnings.warn_explicit(message, EagerFallbackWarning, line.file, line.number)


class _Identity(int):
    """Stands for an object in a key. It is the object's id, which it keeps from being reused."""

    thing: object


def _key_of_argument(leaf: object) -> Hashable:
    if isinstance(leaf, Tensor):
        return Tensor
    if leaf is None or isinstance(leaf, int | float | str | bytes | np.generic):
        return key_of(leaf)
    identity = _Identity(id(leaf))
    identity.thing = leaf
    return _Identity, identity


def _with_tensors(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """The call, with a Tensor for each array among the arguments."""
    copies: list[tuple[Any, Any, list[Any]]] = []
    originals: dict[int, Any] = {}

    def converted(node: Any) -> Any:
        if isinstance(node, np.ndarray):
            new = FromArray(node)
        elif isinstance(node, tuple | list | dict) and (inside := tree.children(node)):
            items = {key: converted(child) for key, child in inside.items()}
            if not any(map(is_not, items.values(), inside.values())):
                return node
            new = tree.rebuilt(node, items)
            copies.append((node, new, [*items.values()]))
        else:
            return node
        originals[id(new)] = node
        return new

    positional = [x if isinstance(x, Tensor) else converted(x) for x in args]
    named = {name: converted(x) for name, x in kwargs.items()}
    if not copies:
        return partial(function, *positional, **named)

    def call() -> Any:
        """A list or a dict that held arrays is a copy, so what is done to it is passed on."""
        try:
            return function(*positional, **named)
        finally:
            for original, copy, before in copies:
                after = tree.children(copy) or {}
                is_changed = len(after) != len(before) or any(map(is_not, after.values(), before))
                if is_changed or (isinstance(copy, dict) and [*copy] != [*original]):
                    items = {key: originals.get(id(x), x) for key, x in after.items()}
                    original.clear()
                    original.update(items) if isinstance(copy, dict) else original.extend(
                        items.values()
                    )

    return call
