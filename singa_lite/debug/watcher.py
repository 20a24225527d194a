"""What the profiler and anomaly mode share."""

import weakref
from typing import NamedTuple

from singa_lite.callers import SourceLine
from singa_lite.core.context import context
from singa_lite.core.observers import Event, Observer
from singa_lite.core.operator import Grads, Operator
from singa_lite.core.tape import Node


class Source(NamedTuple):
    """The operator that the user called, and where."""

    op: Operator
    line: SourceLine | None


class Watcher(Observer):
    """Sees the operators that the user calls, and their backward rules, but not their parts."""

    source: Source
    """Of the outermost event. The backward rule of a part has that of its forward call."""

    def __init__(self) -> None:
        self._depth = 0
        self._sources: weakref.WeakKeyDictionary[Node, Source] = weakref.WeakKeyDictionary()

    def locate(self) -> SourceLine | None:
        return None

    def outermost_started(self) -> None: ...

    def outermost_finished(self, event: Event, results: Grads) -> None: ...

    def started(self, event: Event) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        if event.call is None:
            self.source = Source(event.op, self.locate())
        else:
            self.source = self._sources.get(event.call) or Source(event.op, None)
        self.outermost_started()

    def finished(self, event: Event, results: Grads | None) -> None:
        self._depth -= 1
        if results is None or context.interpreter.tracer is not None:  # Nothing was computed.
            return
        for y in results:
            if y is not None and y.node is not None:
                self._sources.setdefault(y.node, self.source)
        if not self._depth:
            self.outermost_finished(event, results)
