"""Writing a file so that a failure or a kill never damages the one that it replaces.

A save works in a hidden folder beside its file, and holds a lock there. The system frees the lock
of a process that is killed, which is how a later save tells what it may clear away.
"""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".draft-"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft to write, which becomes `path` in one step if the block succeeds.

    A symbolic link is followed, and a file that was there passes on its permissions.
    """
    target = Path(path).resolve()
    with draft_for(path) as draft:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())  # Otherwise a power cut could keep the name and lose the data.
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def draft_for(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a place to write beside `path`, after deleting the drafts that kills have left."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    for folder in abandoned_folders(target):
        shutil.rmtree(folder.parent, ignore_errors=True)
    with ExitStack() as stack:
        outer = stack.enter_context(tempfile.TemporaryDirectory(dir=target.parent, prefix=_PREFIX))
        with suppress(NotImplementedError, OSError):  # Some network file systems have no locks.
            stack.enter_context(FileLock(Path(outer, ".lock")))
        # Other saves look for this folder, so it must not exist before the lock is held.
        (folder := Path(outer, target.name)).mkdir()
        yield folder / target.name


def abandoned_folders(target: Path) -> list[Path]:
    """Where killed saves kept their drafts of `target`, or of a file like `target`.data."""
    name = glob.escape(target.name)
    patterns = f"{_PREFIX}*/{name}", f"{_PREFIX}*/{name}.*"
    folders = [folder for pattern in patterns for folder in target.parent.glob(pattern)]
    return [folder for folder in folders if folder.is_dir() and _is_unlocked(folder.parent)]


def _is_unlocked(folder: Path) -> bool:
    lock = folder / ".lock"
    with suppress(NotImplementedError, OSError):  # A timeout is an OSError.
        if lock.exists():
            with FileLock(lock, timeout=0):
                return True
    return False
