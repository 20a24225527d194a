"""Each contender lives in a process of its own, and runs only when it is given its turn."""

import multiprocessing
import statistics
import sys
import time
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from benchmarks.program import Program

OURS = ("graph", "eager", "imported", "fit")
PEERS = {
    "torch": ("with_pytorch", {}),
    "torch-channels-last": ("with_pytorch", {"channels_last": True}),
    "torch-compiled": ("with_pytorch", {"channels_last": True, "compiled": True}),
    "jax": ("with_jax", {}),
}
RUNTIMES = ("singa_lite", "onnxruntime")
_SECONDS_PER_TURN, _CHECKED_STEPS = 0.4, 3


def _step_of(name: str, workload: str, program: Program | None) -> tuple[Any, int]:
    """A function that runs some steps and gives the last loss, and how many it runs."""
    if name in PEERS:
        module, options = PEERS[name]
        assert program is not None
        step = import_module(f"benchmarks.{module}").step_of(program, **options)
        return _rounds(step, len(program.batches))
    from benchmarks import with_singa_lite as ours
    from benchmarks.workloads import WORKLOADS

    make = ours.step_of if name in OURS else ours.inference_of
    step = make(WORKLOADS[workload], name)
    if name == "fit":
        return step, ours.BATCHES_PER_FIT
    return _rounds(step, len(WORKLOADS[workload].lengths))


def _rounds(step: Any, batches: int) -> tuple[Any, int]:
    """Where the batches differ, a round of all of them is timed as one."""
    if batches <= 1:
        return step, 1
    return lambda: statistics.fmean(step() for _ in range(batches)), batches


def _peak_megabytes() -> float:
    if sys.platform == "linux":  # There, getrusage starts from the parent's size.
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _serve(pipe: Any, name: str, workload: str) -> None:
    step, count = _step_of(name, workload, pipe.recv())
    start, losses = time.perf_counter(), [step()]
    first = time.perf_counter() - start
    pipe.send((first, losses + [step() for _ in range(_CHECKED_STEPS - 1)]))
    while pipe.recv():
        seconds: list[float] = []
        while sum(seconds) < _SECONDS_PER_TURN:
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        pipe.send(([each / count for each in seconds], _peak_megabytes()))


@dataclass
class Contender:
    name: str
    first_step: float = 0.0
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    megabytes: float = 0.0

    def start(self, workload: str, program: Program | None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self.name, workload))
        self._process.start()
        theirs.close()
        self._pipe.send(program if self.name in PEERS else None)
        self.first_step, self.losses = self._pipe.recv()

    def take_turn(self) -> None:
        time.sleep(0.1)  # The threads of the one before may still be spinning.
        self._pipe.send(True)
        seconds, self.megabytes = self._pipe.recv()
        self.seconds += seconds

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.seconds)
