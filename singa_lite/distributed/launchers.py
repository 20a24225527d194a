"""What the environment says about the program that started this process."""

import os
from typing import NamedTuple

_MPI_RANKS = "PMI_RANK", "PMI_ID", "PMI_PORT", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"
"""One of these is set wherever MPI can find the other ranks."""

_SIZES = {
    "PMI_SIZE": "mpiexec",
    "OMPI_COMM_WORLD_SIZE": "mpiexec",
    "MV2_COMM_WORLD_SIZE": "mpiexec",
    "MPI_LOCALNRANKS": "mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
    "FLUX_JOB_SIZE": "flux",
    "JSM_NAMESPACE_SIZE": "jsrun",
    "PALS_LOCAL_SIZE": "mpiexec",
}
"""An mpiexec may itself run under Slurm, so its own count comes first."""

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0
"""A batch script or an interactive shell is one process, however many tasks its job may have."""


class Launch(NamedTuple):
    launcher: str
    tasks: int
    """It started at least this many."""
    variable: str
    """The one that says so."""


def launch() -> Launch | None:
    """None unless this process is one of several tasks, or was started for MPI."""
    sizes = dict(_SIZES)
    is_step = _number("SLURM_STEP_ID") in range(_FIRST_SPECIAL_SLURM_STEP)
    if is_step and "SLURM_STEP_NUM_TASKS" not in os.environ:
        sizes["SLURM_NTASKS"] = "srun"
    if "RANK" in os.environ:
        sizes["WORLD_SIZE"] = "torchrun"
    for variable, launcher in sizes.items():
        if (tasks := _number(variable)) > 1 or (tasks == 1 and is_for_mpi()):
            return Launch(launcher, tasks, variable)
    return Launch("mpiexec", 1, "") if is_for_mpi() else None


def is_for_mpi() -> bool:
    """Whether an MPI launcher started this process."""
    return not os.environ.keys().isdisjoint(_MPI_RANKS)


def ranks_on_this_host() -> int:
    """0 if the launcher does not say."""
    return max(_number("MPI_LOCALNRANKS"), _number("OMPI_COMM_WORLD_LOCAL_SIZE"), 0)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else -1
