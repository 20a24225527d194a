"""Each contender lives in a process of its own, and runs only when it is given its turn.

This file imports nothing of singa_lite, so that the process can first choose a checkout.
"""

import importlib.util
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.contenders import Contender


class OurRow(NamedTuple):
    """Stands for a workload, which cannot be pickled. The process looks it up."""

    name: str
    most_steps: int | None


class Turn(NamedTuple):
    """The time and the result of each round, and the process's memory so far."""

    seconds: list[float]
    results: list[float]
    peak_megabytes: float
    added_megabytes: float


class WorkerError(Exception):
    pass


def _use_checkout(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    import singa_lite

    # Installing puts `models` inside the package. In a checkout, it lies beside it.
    name, path = "singa_lite.models", checkout / "models" / "__init__.py"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader and Path(singa_lite.__file__).is_relative_to(checkout)
    singa_lite.models = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _peak_megabytes(reset: bool = False) -> float:
    if sys.platform != "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    with open("/proc/self/status") as status:  # Here getrusage starts from the parent's size.
        return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024


def _serve(pipe: Connection, contender: Contender, task: str) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is for the tables.
    if contender.checkout:
        _use_checkout(contender.checkout)
    module = importlib.import_module(f"benchmarks.{contender.module}")
    given = pipe.recv()
    if isinstance(given, OurRow):
        from benchmarks.rows import find

        given = find(*given).workload
    step = getattr(module, task)(given, **contender.options)
    before = _peak_megabytes(reset=True)
    pipe.send(None)
    while True:
        least_rounds, least_seconds = pipe.recv()
        seconds, results, end = [], [], time.perf_counter() + least_seconds
        while len(seconds) < least_rounds or time.perf_counter() < end:
            start = time.perf_counter()
            result = step()
            seconds.append(time.perf_counter() - start)
            results.append(result)
        peak = _peak_megabytes()
        pipe.send(Turn(seconds, results, peak, peak - before))


class Worker:
    """A contender's process. Any method raises WorkerError if it dies or outlasts `timeout`."""

    def __init__(
        self, contender: Contender, task: str, environment: dict[str, str], timeout: float
    ) -> None:
        context, self._timeout = multiprocessing.get_context("spawn"), timeout
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, contender, task))
        with mock.patch.dict(os.environ, environment):  # The loader reads LD_PRELOAD at the start.
            self._process.start()
        theirs.close()

    def send(self, message: object) -> None:
        try:
            self._pipe.send(message)
        except OSError:
            raise WorkerError("failed") from None

    def receive(self) -> Turn:
        try:
            if not self._pipe.poll(self._timeout):
                raise WorkerError(f"over {self._timeout:g} s")
            return self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerError("failed") from None

    def take_turn(self, least_rounds: int, least_seconds: float = 0) -> Turn:
        time.sleep(0.1)  # The threads of the one before may still be spinning.
        self.send((least_rounds, least_seconds))
        return self.receive()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
