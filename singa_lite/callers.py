"""Finding the line of the user's code that called the library."""

import contextlib
import os
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import numpy as np

_library_paths: list[str] = []
_warnings_shown: dict[str, dict[Any, Any]] = {}


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def declare_library(file: str) -> None:
    """The module with this `__file__` is not the user's. A package's covers all that is in it."""
    folder, name = os.path.split(file)
    _library_paths.append(folder + os.sep if name == "__init__.py" else file)


# Calls pass through these on their way between the user's code and ours.
declare_library(np.__file__)
declare_library(contextlib.__file__)


def is_library(file: str) -> bool:
    return file.startswith(tuple(_library_paths))


def is_called_by_user() -> bool:
    """Whether the function that asks was called directly by the user's code."""
    return not is_library(sys._getframe(2).f_code.co_filename)


def users_line() -> SourceLine:
    """The innermost line on the stack that is the user's."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_code.co_filename):
            return SourceLine(frame.f_code.co_filename, number)
    return SourceLine("<unknown>", 0)


def warn(message: str) -> None:
    """A UserWarning that points at the user's line, and by default shows once for it."""
    line = users_line()
    registry = _warnings_shown.setdefault(line.file, {})
    warnings.warn_explicit(message, UserWarning, line.file, line.number, registry=registry)
