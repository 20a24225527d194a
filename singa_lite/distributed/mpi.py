"""The world of an MPI job. No way for one rank to end leaves the others waiting."""

import atexit
import os
import sys
import time
from functools import cache
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from singa_lite.backend import NumpyArray
from singa_lite.distributed.world import World
from singa_lite.errors import DistributedError
from singa_lite.ir import devices

T = TypeVar("T")

_PIECE = 1 << 16
"""Elements per message. MPICH sums larger ones in fresh memory, which takes twice as long."""


class MpiWorld(World):
    """Each rank tells the next one when it exits, and after how many exchanges.

    A rank that waits for a later exchange than that would wait for ever, so it raises instead. Any
    uncaught exception aborts the job.
    """

    __slots__ = ("_begun", "_farewell", "_left_after", "_pending", "communicator")
    communicator: MPI.Intracomm

    def __init__(self) -> None:
        self.communicator = everyone = MPI.COMM_WORLD.Dup()
        host = everyone.Split_type(MPI.COMM_TYPE_SHARED)
        super().__init__(everyone.rank, everyone.size, host.rank)
        mine = _allowed_cores()
        sharers = sum(not mine.isdisjoint(theirs) for theirs in host.allgather(mine))
        devices.limit_threads(max(len(mine) // sharers, 1))
        self._pending: list[MPI.Request] = []
        self._begun, self._left_after = 0, np.array([sys.maxsize])
        self._farewell = everyone.Irecv(self._left_after, (self.rank - 1) % self.size)
        atexit.register(self._leave)
        _abort_after_uncaught_exceptions()

    def _leave(self) -> None:
        if not MPI.Is_finalized():
            self.communicator.Send(np.array([self._begun]), (self.rank + 1) % self.size)
            self._farewell.Wait()

    def _begin(self, request: MPI.Request) -> None:
        self._begun += 1
        self._pending.append(request)
        MPI.Request.Testall(self._pending)  # MPI moves data only while it is being called.

    def wait(self) -> None:
        while unfinished := list(filter(None, self._pending)):
            if self._left_after[0] < self._begun:
                raise DistributedError(
                    f"Rank {(self.rank - 1) % self.size} has exited, but rank {self.rank} is still "
                    "training. Every rank must take the same steps."
                )
            MPI.Request.Waitany([*unfinished, self._farewell])
        self._pending.clear()

    def _meet(self) -> MPI.Intracomm:
        """Wait in the way that notices an exit, so that a blocking call can safely follow."""
        self._begin(self.communicator.Ibarrier())
        self.wait()
        return self.communicator

    def gather(self, value: T) -> list[T]:
        return self._meet().allgather(value)

    def broadcast(self, value: T) -> T:
        received: T = self._meet().bcast(value)
        return received

    def start_sum(self, array: NumpyArray) -> None:
        is_half = array.dtype == np.float16
        buffer, op = (array.view(np.uint16), _half_sum()) if is_half else (array, MPI.SUM)
        for start in range(0, buffer.size, _PIECE):
            piece = buffer.reshape(-1)[start : start + _PIECE]
            self._begin(self.communicator.Iallreduce(MPI.IN_PLACE, piece, op))


@cache
def _half_sum() -> MPI.Op:
    """The MPI standard has no 16-bit float."""

    def add(term: Any, total: Any, datatype: MPI.Datatype) -> None:
        sums = np.frombuffer(total, np.float16)
        sums += np.frombuffer(term, np.float16)

    return MPI.Op.Create(add, commute=True)


def _allowed_cores() -> set[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return set(affinity(0) if affinity else range(os.cpu_count() or 1))


def _abort_after_uncaught_exceptions() -> None:
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        try:
            print(f"Rank {MPI.COMM_WORLD.rank} failed, which ends the job:", file=sys.stderr)
            report(*exception)
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.5)  # An abort discards the output that mpiexec has yet to forward.
        finally:
            MPI.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort
