"""Ending a rank that waits in vain for MPI to start. It holds the GIL, so a thread cannot."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def while_mpi_starts() -> Iterator[None]:
    """Run this file as a process, until the block ends and closes its input."""
    seconds = float(os.environ.get("SINGA_LITE_START_TIMEOUT", 1800))
    command = [sys.executable, "-I", __file__, str(os.getpid()), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        yield


def _watch(rank_pid: int, seconds: float) -> None:
    started = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    started.start()
    started.join(notice := min(30, seconds / 2))
    if started.is_alive():
        print(
            "Waiting for every rank to create its DistOpt. One that has exited never will. The "
            f"job ends after {seconds:g} s, or as many as $SINGA_LITE_START_TIMEOUT says.",
            file=sys.stderr,
            flush=True,
        )
        started.join(seconds - notice)
    if started.is_alive():
        os.kill(rank_pid, signal.SIGTERM)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))
