"""The processes that train together: this one alone, until a DistOpt joins an MPI job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from singa_lite.backend import NumpyArray

T = TypeVar("T")


class World:
    """A world of one. Every rank must call its exchanging methods in the same order."""

    __slots__ = ("local_rank", "rank", "size", "weight")
    communicator: object = None

    def __init__(self, rank: int = 0, size: int = 1, local_rank: int = 0) -> None:
        self.rank, self.size, self.local_rank = rank, size, local_rank
        self.weight = 1.0
        """How much this rank's gradient counts in the average: the size of its present batch."""

    def gather(self, value: T) -> list[T]:
        """Each rank's `value`, in rank order."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The first rank's `value`."""
        return value

    def start_sum(self, array: NumpyArray) -> None:
        """Begin to replace `array` by its sum over the ranks. It is ready after `wait`."""

    def summed(self, array: NumpyArray) -> list[NumpyArray]:
        """The sum over the ranks, in the form that a host call gives."""
        total = np.array(array, order="C")
        self.start_sum(total)
        self.wait()
        return [total]

    def wait(self) -> None:
        """Finish every exchange that has begun."""

    def share(self, count: int) -> tuple[slice, int]:
        """Which of a batch's `count` rows are this rank's, and how many of them count.

        A rank that is left with none repeats the first row, since it must still take the step.
        """
        each, extra = divmod(count, self.size)
        start, rows = each * self.rank + min(self.rank, extra), each + (self.rank < extra)
        return slice(start, start + rows) if rows else slice(1), rows

    @contextmanager
    def weighing(self, weight: float) -> Iterator[None]:
        self.weight = weight
        try:
            yield
        finally:
            self.weight = 1.0


ALONE = World()
joined = ALONE
"""The world that data loaders shard over."""
