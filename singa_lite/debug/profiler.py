"""Watching operators run: the profiler and anomaly mode."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from singa_lite import dtypes
from singa_lite.callers import SourceLine, users_line
from singa_lite.core.context import Apply, mode, observing, switched
from singa_lite.core.operator import Grads, Inputs, Operator, Outputs
from singa_lite.core.tape import Call
from singa_lite.errors import NonFiniteError
from singa_lite.ir.trace import active

__all__ = ["Profile", "detect_anomaly", "profile"]


class Origin(NamedTuple):
    op: Operator
    line: SourceLine | None


class Watcher:
    """Sees the operators that the user calls, and their backward rules, but not their parts."""

    def __init__(self) -> None:
        self._inside: Origin | None = None
        self._origins: weakref.WeakKeyDictionary[Call, Origin] = weakref.WeakKeyDictionary()

    def around(self, run: Callable[[], Any], origin: Origin, given: Grads, backward: bool) -> Any:
        raise NotImplementedError

    def locate(self) -> SourceLine | None:
        return None

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer = mode.differentiate or (lambda run, call, arrived: run())
        with observing(self._forward), switched(differentiate=partial(self._backward, outer)):
            yield

    def _forward(self, apply: Apply, op: Operator, inputs: Inputs) -> Outputs:
        origin = self._inside or Origin(op, self.locate())
        outputs: Outputs = self._outermost(partial(apply, op, inputs), origin, inputs, False)
        for y in outputs:
            if y.creator and y.creator.op is op:
                self._origins.setdefault(y.creator, origin)
        return outputs

    def _backward(self, outer: Any, run: Callable[[], Grads], call: Call, arrived: Grads) -> Any:
        origin = self._origins.get(call) or Origin(call.op, None)
        return self._outermost(partial(outer, run, call, arrived), origin, arrived, True)

    def _outermost(self, run: Callable[[], Any], origin: Origin, given: Grads, back: bool) -> Any:
        if self._inside:
            return run()
        self._inside = origin
        try:
            return self.around(run, origin, given, back)
        finally:
            self._inside = None


class _AnomalyDetector(Watcher):
    def locate(self) -> SourceLine:
        return users_line()

    def around(self, run: Callable[[], Any], origin: Origin, given: Grads, backward: bool) -> Any:
        results = run()
        if _has_nan(results):
            subject = f"The backward of {origin.op!r}" if backward else repr(origin.op)
            verb = "was given" if _has_nan(given) else "made"
            place = f"at {origin.line}" if origin.line else "before detect_anomaly() began"
            raise NonFiniteError(f"{subject} {verb} the first NaN. It was called {place}.")
        return results


def _has_nan(tensors: Grads) -> bool:
    arrays = [x.held for x in tensors if x is not None and dtypes.is_float(x.dtype)]
    return any(isinstance(array, np.ndarray) and np.isnan(array).any() for array in arrays)


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise NonFiniteError at the first NaN, forward or backward, naming the operator and line.

    Compiled functions run eagerly meanwhile.
    """
    with _AnomalyDetector().watching():
        yield


@dataclass
class Row:
    calls: int = 0
    seconds: float = 0.0


class Profile(Watcher):
    """`rows` maps a name, such as "Conv" or "Conv backward", to its `calls` and `seconds`."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[str, Row] = defaultdict(Row)
        self.apply: Apply | object = self
        """What `mode.apply` is while nothing but this profile observes."""

    @contextmanager
    def by_kernel(self) -> Iterator[None]:
        """Let a compiled function run as it usually does, and time its kernels instead."""
        outer, active.on_kernel = active.on_kernel, lambda name, t: self.add(f"[{name}]", t)
        try:
            with switched(apply=None, differentiate=None):
                yield
        finally:
            active.on_kernel = outer

    def add(self, name: str, seconds: float) -> None:
        """Count one call of `name`."""
        self.rows[name].calls += 1
        self.rows[name].seconds += seconds

    def around(self, run: Callable[[], Any], origin: Origin, given: Grads, backward: bool) -> Any:
        start = time.perf_counter()
        results = run()
        self.add(type(origin.op).__name__ + " backward" * backward, time.perf_counter() - start)
        return results

    def table(self, limit: int | None = None) -> str:
        """The `limit` rows that took longest, as text."""
        rows = sorted(self.rows.items(), key=lambda item: -item[1].seconds)
        total = sum(row.seconds for _, row in rows) or 1.0
        width = max(map(len, ["name", *self.rows]))
        lines = [f"{'name':{width}}  {'calls':>7}  {'total ms':>10}  {'each ms':>9}  {'share':>6}"]
        lines += [
            f"{name:{width}}  {row.calls:7}  {row.seconds * 1e3:10.3f}  "
            f"{row.seconds * 1e3 / max(row.calls, 1):9.3f}  {row.seconds / total:6.1%}"
            for name, row in rows[:limit]
        ]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each operator, backward rule and kernel in this thread. It prints as a table."""
    result, alone = Profile(), mode.apply is None
    with result.watching(), switched(profile=result):
        result.apply = mode.apply if alone else result
        yield result
