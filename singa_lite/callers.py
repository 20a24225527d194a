"""Telling the user's code from the libraries'."""

import sys
import traceback
import warnings
from typing import NamedTuple

_LIBRARIES = {"singa_lite", "onnx_io", "numpy", *sys.stdlib_module_names}


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def is_users(module_name: object) -> bool:
    """Whether the module is outside this library, NumPy and Python's own."""
    return str(module_name).partition(".")[0] not in _LIBRARIES


def users_line() -> SourceLine:
    """The innermost line on the stack that is the user's."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_globals.get("__name__")):
            return SourceLine(frame.f_code.co_filename, number)
    return SourceLine("<unknown>", 0)


def warn(message: str) -> None:
    """A UserWarning that points at the user's line."""
    line = users_line()
    warnings.warn_explicit(message, UserWarning, line.file, line.number)
