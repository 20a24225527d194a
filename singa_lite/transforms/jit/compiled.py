"""`jit`: a function with a cache of plans."""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import RLock
from typing import Any

import numpy as np

from singa_lite.autograd import Tensor
from singa_lite.callers import users_line
from singa_lite.core.context import is_training, mode
from singa_lite.core.tensor import FromArray
from singa_lite.cpu.lowering.steps import StalePlan
from singa_lite.errors import EagerFallbackWarning
from singa_lite.ir.trace import Obstacle, active
from singa_lite.ir.value import HOST_CALL
from singa_lite.transforms.jit.capture import Capture
from singa_lite.transforms.jit.replay import Replay
from singa_lite.transforms.jit.trees import Arguments

_MOST_SIGNATURES, _MOST_PLANS_EACH = 128, 4
_FREE_PLANS, _PATIENCE = 6, 50
"""Only the first few plans are made at once. Each costs about what it saves in `_PATIENCE` calls,
so a later one waits until its signature has run eagerly that often. A new number or length on every
call then costs no more than eager mode."""

_now = itertools.count().__next__


def jit(function: Callable[..., Any]) -> "Compiled":
    """Run a function of Tensors in graph mode: traced, fused, and replayed as native code.

    It gives what the function gives, up to rounding. Arrays among the arguments become Tensors.
    A function that cannot be replayed runs eagerly, after one warning that says why.
    """
    return Compiled(function)


@dataclass(slots=True)
class _Entry:
    """The plans for one signature, and how many calls have found none since the last was made."""

    replays: list[Replay] = field(default_factory=list)
    misses: int = 0
    last_use: int = 0

    def replay_for(self, arguments: list[Any]) -> Replay | None:
        for replay in self.replays:
            if replay.holds(arguments):
                return replay
        return None


class Compiled:
    """A function under `jit`. Slots keep its cache out of sight of its own guards."""

    __slots__ = (
        "__wrapped__", "_cache", "_changes", "_eager_while", "_free", "_lock", "_spares", "_warned",
    )  # fmt: skip

    def __init__(self, function: Callable[..., Any], warns: bool = True) -> None:
        self.__wrapped__ = function
        self._cache: dict[object, _Entry] = {}
        self._eager_while: Callable[[], bool] | None = None
        self._changes, self._free, self._lock = 0, _FREE_PLANS, RLock()
        self._warned = not warns
        self._spares: list[Replay] = []

    def afresh(self) -> "Compiled":
        """The function with nothing traced. Where a new trace matches an old, it takes its plan."""
        fresh = Compiled(self.__wrapped__, not self._warned)
        fresh._spares = [replay for entry in self._cache.values() for replay in entry.replays]
        return fresh

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.__wrapped__, not self._warned)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if mode.profile is not None and mode.apply is mode.profile.apply and not active.trace:
            with mode.profile.by_kernel():
                return self(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        observed = active.trace or mode.apply or mode.exported_shape
        if observed or (self._eager_while and self._eager_while()):
            return self._run_eagerly(arguments)
        key = (arguments.form, mode.recording, is_training(), *_signature(arguments.leaves))
        with self._lock:
            entry = self._cache.get(key) or self._new_entry(key)
            entry.last_use = _now()
            replay = entry.replay_for(arguments.leaves)
            if self._is_due(entry) if replay is None else not replay.confirmed:
                return self._trace(arguments, entry.replays, replay)
        if replay is None:
            self._warn_if_unsettled(entry.replays)
            return self._run_eagerly(arguments)
        try:
            return replay.run(arguments.leaves)
        except StalePlan:
            self._give_up("changes branch, or has a hook or operator whose results vary in shape")
        return self._run_eagerly(arguments)

    def _new_entry(self, key: object) -> _Entry:
        if len(self._cache) >= _MOST_SIGNATURES:
            del self._cache[min(self._cache.items(), key=lambda item: item[1].last_use)[0]]
        return self._cache.setdefault(key, _Entry())

    def _is_due(self, entry: _Entry) -> bool:
        """Count a call that found no plan, and say whether to make one."""
        entry.misses += 1
        if self._free <= 0 and entry.misses < _PATIENCE:
            return False
        self._free, entry.misses = self._free - 1, 0
        return True

    def _warn_if_unsettled(self, replays: list[Replay]) -> None:
        """The latest plan went stale before it could be used even twice."""
        if replays and not replays[0].confirmed and not replays[0].snapshot.holds():
            changed = replays[0].snapshot.what_changed()
            self._give_up(f"can see {changed}, which keeps changing", lambda: False)

    def _run_eagerly(self, arguments: Arguments) -> Any:
        tensors = (FromArray(x) if isinstance(x, np.ndarray) else x for x in arguments.leaves)
        return arguments.call(self.__wrapped__, tensors)

    def _trace(self, arguments: Arguments, replays: list[Replay], first: Replay | None) -> Any:
        """Each plan is traced twice. If the traces differ, something else decides what it does."""
        self._eager_while = None
        capture = Capture()
        capture.run(self.__wrapped__, arguments)
        replay = Replay(capture)
        self._changes = self._changes + 1 if capture.changed else 0
        if self._changes > 1:  # Once may be a layer's initialisation.
            self._give_up(capture.obstacle or f"changes {capture.changed} on every call")
        elif capture.obstacle and not capture.changed:
            self._give_up(capture.obstacle, replay.snapshot.holds)
        elif not capture.changed:
            fingerprint = (
                capture.graph().fingerprint(),
                replay.result_form,
                [*map(id, replay.cells)],
            )
            if first is None:
                replay.fingerprint = fingerprint
                self._find_plan(replay, capture)
                replays[:] = [replay, *replays[: _MOST_PLANS_EACH - 1]]
            elif first.fingerprint == fingerprint:
                first.confirmed, replay = True, first
            else:
                self._give_up("computes something else each time, as if it counted its calls")
        if capture.obstacle or capture.ran_host_code or self._eager_while:
            outputs = capture.finish_eagerly()
            capture.forget_arrays()
            return replay.deliver(outputs, arguments.leaves)
        if replay.plan is None:
            replay.compile(capture)
        capture.forget_arrays()  # First, or the weights would be in memory twice.
        return replay.run(arguments.leaves)

    def _find_plan(self, replay: Replay, capture: Capture) -> None:
        # A fingerprint says nothing of the Python functions that a plan calls.
        calls_host = any(value.primitive is HOST_CALL for value in capture.effects)
        for spare in () if calls_host else self._spares:
            if spare.fingerprint == replay.fingerprint:
                replay.plan, replay.confirmed = spare.plan, spare.confirmed
                return
        replay.compile(capture)

    def _give_up(self, why: Obstacle | str, while_: Callable[[], bool] = lambda: True) -> None:
        self._eager_while = while_
        if not self._warned:
            self._warned = True
            cause, line = why if isinstance(why, Obstacle) else (why, users_line())
            subject = getattr(self.__wrapped__, "__self__", self.__wrapped__)
            name = getattr(subject, "__name__", type(subject).__name__)
            message = f"{name} runs in eager mode, which is slower, because it {cause} ({line})."
            warnings.warn_explicit(message, EagerFallbackWarning, line.file, line.number)


def _signature(arguments: list[Any]) -> list[object]:
    """What a plan assumes of its arguments, including which of them are one and the same."""
    signature: list[object] = []
    first: dict[int, int] = {}
    for position, x in enumerate(arguments):
        signature.append(first.setdefault(id(x), position))
        if isinstance(x, Tensor):
            history = x.node and (type(x.node), x.node.hooks)
            signature += x.held.shape, x.held.dtype, x._requires_grad, history
        else:
            signature += x.shape, x.dtype
    return signature
