"""Joining the MPI job that started this process, if one did."""

import atexit
import signal
import sys

from singa_lite.distributed import launchers
from singa_lite.distributed import world as worlds
from singa_lite.distributed.world import World
from singa_lite.errors import DistributedError
from singa_lite.ops.random import generator

_LAUNCH = launchers.launch()


@atexit.register
def _end_the_job_after_an_early_failure() -> None:
    """Before MPI has started, MPICH's mpiexec ends the other ranks only for a death by signal."""
    if launchers.is_for_mpi() and worlds.joined is worlds.ALONE and hasattr(sys, "last_value"):
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)


def join() -> World:
    """The job that this process is part of, if any. One of several tasks never goes on alone."""
    if (_LAUNCH or "mpi4py.MPI" in sys.modules) and worlds.joined is worlds.ALONE:
        from singa_lite.distributed.watchdog import while_mpi_starts  # Slow to import.

        with while_mpi_starts(launchers.ranks_on_this_host()):
            try:
                from singa_lite.distributed.mpi import MpiWorld
            except ImportError as error:
                raise DistributedError(
                    "Ranks join each other through mpi4py: pip install mpi4py"
                ) from error
            world = MpiWorld()
        if _LAUNCH and world.size < _LAUNCH.tasks:
            raise DistributedError(
                f"{_LAUNCH.launcher} started {_LAUNCH.tasks} ranks, but they cannot see each "
                "other. Use the mpiexec of the MPI library that mpi4py loads, or srun with "
                "--mpi=pmi2 or --mpi=pmix. If each task is meant to train a model of its own, "
                f"leave out DistOpt, or unset ${_LAUNCH.variable}."
            )
        worlds.joined, generator.rank = world, world.rank
    return worlds.joined
