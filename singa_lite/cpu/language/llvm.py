"""The one way into LLVM, whose objects are not safe to share between threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from types import ModuleType

_lock = RLock()

# A fork waits until no other thread is inside LLVM. The child would inherit that thread's locks and
# half-built objects, but not the thread that could finish with them.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def llvm() -> Iterator[ModuleType]:
    """`llvmlite.binding`, for this thread alone."""
    with _lock:
        from llvmlite import binding  # Loading LLVM would double the time to import singa_lite.

        yield binding
