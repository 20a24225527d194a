"""Ending a rank that waits in vain for MPI to start. It holds the GIL, so a thread cannot.

Until MPI has started, a launcher lets a rank exit and leaves the others waiting for it. So each
waiting rank has a process beside it that counts the launcher's children on this host. An exit that
it cannot see, as on another host, is left to a time limit.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LAUNCHERS = "hydra_pmi_proxy", "mpiexec", "mpirun", "orted", "orterun", "prte"
_GRACE = 2.0
"""Seconds for which a rank may be missing, since a launcher starts them one by one."""


@contextmanager
def while_mpi_starts(ranks_on_host: int) -> Iterator[None]:
    """Run this file as a process, until the block ends and closes its input."""
    seconds = float(os.environ.get("SINGA_LITE_START_TIMEOUT", 1800))
    arguments = map(str, (os.getpid(), ranks_on_host, seconds))
    with subprocess.Popen([sys.executable, "-I", __file__, *arguments], stdin=subprocess.PIPE):
        yield


def _name_state_and_parent(pid: int) -> tuple[str, str, int]:
    start, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    state, parent, *_ = rest.split()
    return start.partition("(")[2], state, int(parent)


def _launcher_of(pid: int) -> int | None:
    """A shell script may stand between the two. None where there is no /proc to say."""
    with suppress(OSError):
        while pid := _name_state_and_parent(pid)[2]:
            if _name_state_and_parent(pid)[0].startswith(_LAUNCHERS):
                return pid
    return None


def _count_live_children(pid: int) -> int:
    count = 0
    for other in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, ValueError):  # It has just ended.
            _, state, parent = _name_state_and_parent(int(other))
            count += parent == pid and state != "Z"
    return count


def _watch(rank_pid: int, ranks_on_host: int, seconds: float) -> None:
    waiting = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    waiting.start()
    launcher, has_spoken = _launcher_of(rank_pid), False
    start = all_present = time.monotonic()
    while True:
        waiting.join(min(0.5, seconds / 4))
        if not waiting.is_alive():
            return
        now = time.monotonic()
        if launcher is None or _count_live_children(launcher) >= ranks_on_host:
            all_present = now
        if now - all_present > _GRACE:
            _say("A rank has exited before it created its DistOpt, which ends the job.")
            break
        if not has_spoken and now - start > min(30, seconds / 2):
            has_spoken = True
            _say(
                "Waiting for every rank to create its DistOpt. One that has exited never will. "
                f"The job ends after {seconds:g} s, or as many as $SINGA_LITE_START_TIMEOUT says."
            )
        elif now - start > seconds:
            break
    time.sleep(0.2)  # The launcher discards the output that it has yet to forward.
    os.kill(rank_pid, signal.SIGTERM)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
