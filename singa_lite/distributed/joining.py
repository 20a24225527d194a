"""Joining the MPI job that started this process, if one did."""

import atexit
import os
import signal
import sys

from singa_lite.distributed import world as worlds
from singa_lite.distributed.world import World
from singa_lite.errors import DistributedError
from singa_lite.ops.random import generator

_LAUNCHED = not os.environ.keys().isdisjoint(("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"))


@atexit.register
def _end_the_job_after_an_early_failure() -> None:
    """Before MPI has started, MPICH's mpiexec ends the other ranks only for a death by signal."""
    if _LAUNCHED and worlds.joined is worlds.ALONE and hasattr(sys, "last_value"):
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)


def join() -> World:
    """The MPI job that this process is part of, if it is part of one."""
    if (_LAUNCHED or "mpi4py.MPI" in sys.modules) and worlds.joined is worlds.ALONE:
        from singa_lite.distributed.watchdog import while_mpi_starts  # Slow to import.

        with while_mpi_starts():
            try:
                from singa_lite.distributed.mpi import MpiWorld
            except ImportError as error:
                raise DistributedError("mpiexec needs mpi4py: pip install mpi4py") from error
            world = MpiWorld()
        started = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)
        if world.size < started:
            raise DistributedError(
                f"mpiexec started {started} ranks, but they cannot see each other. Use the "
                "mpiexec of the MPI library that mpi4py loads."
            )
        worlds.joined, generator.rank = world, world.rank
    return worlds.joined
