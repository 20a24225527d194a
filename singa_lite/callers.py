"""Finding the user's line, for messages."""

import sys
import traceback
from typing import NamedTuple

_LIBRARIES = ("singa_lite", "onnx_io", "numpy", "contextlib")


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def users_line() -> SourceLine:
    """The innermost line on the stack that is outside this library."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return SourceLine(frame.f_code.co_filename, number)
    return SourceLine("<unknown>", 0)
