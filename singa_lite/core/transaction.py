"""The one way to undo: a journal of what was overwritten.

Nothing is copied, because a write puts a new array in a cell and leaves the old one alone.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Self

from singa_lite.backend import Array
from singa_lite.core.cell import Cell
from singa_lite.core.context import context


class Journal:
    """Inside a `with`, it notes this thread's writes to cells and to `.grad`."""

    def __init__(self, commits: bool = True) -> None:
        self.commits = commits
        self._undo: dict[Hashable, Callable[[], object]] = {}

    def on_undo(self, key: Hashable, undo: Callable[[], object]) -> None:
        """For state other than cells. Of several with one `key`, the first has the oldest state."""
        self._undo.setdefault(key, undo)

    def note_contents(self, cell: Cell) -> None:
        if id(cell) not in self._undo:
            self._undo[id(cell)] = partial(_put_back, cell, cell.held)

    def __enter__(self) -> Self:
        self._outer, context.journal = context.journal, self
        if tracer := context.interpreter.tracer:  # There, writes wait until the plan has run.
            tracer.note_writes(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        context.journal = self._outer
        if kind is not None or not self.commits:
            for undo in reversed(self._undo.values()):
                undo()
        elif self._outer is not None:
            self._outer._undo = self._undo | self._outer._undo


def transaction(commit: bool = True) -> Journal:
    """A context whose writes are all undone if it raises. Without `commit`, they always are."""
    return Journal(commit)


def _put_back(cell: Cell, array: Array) -> None:
    cell.held, cell.lent = array, True
