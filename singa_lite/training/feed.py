"""The batches of each epoch of `fit`, and the place in them at which a run resumes."""

from collections.abc import Generator, Iterable, Iterator
from typing import TypedDict

from singa_lite.core.tree import Tree
from singa_lite.data import DataLoader, Share
from singa_lite.distributed.world import World
from singa_lite.ops.random import generator
from singa_lite.training.batches import count_batches, shares_of


class Place(TypedDict):
    """Enough to open a pass over the data again, in its own order, and go on from where it was."""

    random: dict[str, object] | None
    """The random state when the pass began, or None between passes."""
    loader_epoch: int
    """A DataLoader's `epoch` at that time."""
    taken: int
    length: int | None
    """The number of batches in a pass, if that is known."""


class Feed:
    """An epoch is one pass over the batches. With `steps`, it is that many, from where the last
    epoch stopped and on into the next pass, though never more than a pass has."""

    def __init__(self, batches: Iterable[Tree], world: World, steps: int | None) -> None:
        self.batches, self.world, self.steps = batches, world, steps
        self.length = count_batches(batches)
        self._pass: Iterator[Share] | None = None
        self._start, self._taken = (generator.get_state(), 0), 0

    @property
    def epoch_length(self) -> int | None:
        return min(filter(None, (self.steps, self.length)), default=None)

    def epoch(self) -> Iterator[Share]:
        if self.steps is None:
            self._open()
            yield from self._pass or ()
            return
        given = 0
        while given < (self.epoch_length or 0):
            if self._pass is None:
                self._open()
            if (share := next(self._pass or iter(()), None)) is not None:
                given, self._taken = given + 1, self._taken + 1
                yield share
            elif isinstance(self.batches, Iterator) or not self._taken:
                return
            else:
                self.length = self._taken
                self.close()

    def _open(self, skipped: int = 0) -> None:
        self.close()
        self._start, self._taken = (generator.get_state(), self._loader_epoch()), skipped
        self._pass = shares_of(self.batches, self.world, skipped)

    def close(self) -> None:
        """End the present pass, and any threads that load ahead in it."""
        if isinstance(self._pass, Generator):
            self._pass.close()
        self._pass = None

    def _loader_epoch(self) -> int:
        return self.batches.epoch if isinstance(self.batches, DataLoader) else 0

    def place(self) -> Place:
        if self.steps is None or self._pass is None:
            return Place(random=None, loader_epoch=self._loader_epoch(), taken=0, length=None)
        random, epoch = self._start
        return Place(random=random, loader_epoch=epoch, taken=self._taken, length=self.length)

    def resume(self, place: Place | None, epochs_done: int) -> None:
        """A checkpoint of format 1 has no `place`."""
        if isinstance(self.batches, DataLoader):
            self.batches.epoch = epochs_done if place is None else place["loader_epoch"]
        if place is None or place["random"] is None or self.steps is None:
            return
        self.length, now = self.length or place["length"], generator.get_state()
        generator.set_state(place["random"])
        try:
            self._open(place["taken"])
        finally:
            generator.set_state(now)
