"""`jit`: a function, and the recording that its calls share."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import WRAPPER_ASSIGNMENTS, partial
from inspect import isroutine
from typing import Any, TypeVar

from singa_lite.backend import NumpyArray
from singa_lite.callers import SourceLine, users_line
from singa_lite.core.context import Interpreter, as_one_call, context, is_training
from singa_lite.core.tensor import Tensor
from singa_lite.core.tracer import untraced
from singa_lite.errors import EagerFallbackWarning
from singa_lite.ir.value import Value
from singa_lite.transforms.jit.arguments import are_arrays, as_argument, flattened, with_tensors
from singa_lite.transforms.jit.budget import Budget
from singa_lite.transforms.jit.patience import Patience
from singa_lite.transforms.jit.recording import Entry, Recording
from singa_lite.transforms.jit.run import Run
from singa_lite.transforms.jit.shortcut import Shortcut

T = TypeVar("T")
Series = dict[object, Shortcut | None]
_MOST_SHORTCUTS = 256


def jit(function: Callable[..., Any], pure: bool = False) -> "Compiled":
    """Run a function of Tensors in graph mode, where its operators are fused into native code.

    Its Python still runs on every call, so it gives what the function gives, up to rounding. Arrays
    among the arguments become Tensors. `pure=True` promises that it depends on its arguments and on
    other tensors alone, and has no effect but on tensors. Its Python then runs again only for new
    shapes or settings among the arguments, or if a layer changes its mode or its members.
    """
    return Compiled(function, pure)


class Compiled:
    """A function under `jit`."""

    def __init__(
        self, function: Callable[..., Any], pure: bool = False, warns: bool = True
    ) -> None:
        self.__wrapped__, self._pure, self._warns = function, pure, warns
        for name in WRAPPER_ASSIGNMENTS:
            if isroutine(function) and hasattr(function, name):
                setattr(self, name, getattr(function, name))
        self._recording, self._budget, self._patience = Recording(), Budget(), Patience()
        self._shortcuts: dict[object, Shortcut] = {}

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else partial(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Under `@jit` it has taken the function's name, so pickle has to find it by that."""
        name: str = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return Compiled, (self.__wrapped__, self._pure, self._warns)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._pure:
            return self._run(with_tensors(self.__wrapped__, args, kwargs))
        mode = is_training(), context.evaluating
        if kwargs or not are_arrays(args):
            key, function, arrays = flattened(self.__wrapped__, args, kwargs)
            return self.as_one_call((mode, key), partial(_as_pure, function), *arrays)
        return self.as_one_call(mode, partial(_as_pure, self.__wrapped__), *args)

    def as_one_call(
        self,
        key: object,
        function: Callable[..., T],
        *args: Tensor | NumpyArray,
        series: Series | None = None,
    ) -> T:
        """`core.context.as_one_call` in graph mode, with this recording, from any mode.

        Calls that share a `series`, at first empty, may reuse the state that an earlier one found.
        """
        key = (self, key, *map(type, args))  # A layer casts an array, but not a Tensor.
        # A shortcut serves distinct tensors with no history, where nothing else is watching.
        arrays: list[Any] = []
        form = [key, context.recording, context.precision]
        for x in args:
            if isinstance(x, Tensor):
                if x.edge or x.owner or x in self._recording.state:
                    break
                x = x.held  # type: ignore[assignment]
            arrays.append(x)
            form += (type(x), x.shape, x.dtype)
        else:
            is_alone = type(context.interpreter) is Interpreter
            is_alone = is_alone and not (context.journal or context.observers)
            if is_alone and len({*map(id, args)}) == len(args):
                signature = tuple(form)
                settled = series.get(signature) if series else None
                shortcut = settled or self._shortcuts.get(signature)
                if shortcut is None or not (settled or shortcut.holds()):
                    return self._run_once_more(signature, key, function, args)
                self._patience.note_reuse()
                result: T = shortcut(arrays)
                if series is not None and not settled:
                    series[signature] = shortcut.on_present_state()
                return result
        call: Callable[[], T] = with_tensors(partial(as_one_call, key, function), args, {})
        return self._run(call)

    def _run_once_more(
        self, signature: object, key: object, function: Callable[..., T], args: Sequence[Any]
    ) -> T:
        """A whole run, which leaves a shortcut if its call was matched."""
        tensors = [x if isinstance(x, Tensor) else as_argument(x) for x in args]
        matched: list[tuple[Run, Entry, list[Value]]] = []

        def call() -> T:
            result, run = as_one_call(key, function, *tensors), context.interpreter
            if isinstance(run, Run) and (entry := run.only_entry()):
                matched.append((run, entry, [run.arguments[x] for x in tensors]))
            return result

        result: T = self._run(call)
        is_current = matched and matched[0][0].recording is self._recording
        if is_current and (shortcut := Shortcut.of(*matched[0])):
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts = {}
            self._shortcuts[signature] = shortcut
        return result

    def _run(self, call: Callable[[], T]) -> T:
        interpreter = context.interpreter
        if interpreter.sees_parts or interpreter.exporting:
            return call()
        if type(interpreter) is untraced and interpreter.suspended:
            return call()  # A plan would miss the writes that the suspended run holds back.
        if context.observers and any(observer.needs_values for observer in context.observers):
            return call()
        if self._patience.eager_calls_left > 0:
            self._patience.eager_calls_left -= 1
            return call()
        run = Run(self._recording)
        result = run.execute(call)
        if (run.compiled or run.first_miss) and self._budget.is_spent(self._recording):
            self._recording, self._shortcuts = Recording(), {}
        if not run.compiled:
            self._patience.note_reuse()
        elif self._patience.note_new_plan() and self._warns:
            self._warn_of_pause(run.first_miss or users_line())
        return result

    def _warn_of_pause(self, line: SourceLine) -> None:
        self._warns = False
        subject = getattr(self.__wrapped__, "__self__", self.__wrapped__)
        name = getattr(subject, "__name__", type(subject).__name__)
        message = (
            f"{name} runs in eager mode for now, which is slower, because its calls keep "
            f"computing something new, starting at {line}."
        )
        warnings.warn_explicit(message, EagerFallbackWarning, line.file, line.number)


def _as_pure(function: Callable[..., T], *tensors: Tensor) -> T:
    """The user's code must see plain ints in shapes, where the library's can take Sizes."""
    run = context.interpreter.tracer
    return run.as_pure(True, function, *tensors) if isinstance(run, Run) else function(*tensors)
