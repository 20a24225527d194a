"""Memory for outputs. Large buffers are reused, as fresh pages cost more than most kernels."""

import sys
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np

from singa_lite.backend import NumpyArray
from singa_lite.cpu.runtime.views import aligned_bytes
from singa_lite.ir.devices import State

_SMALL, _MOST_IDLE, _SLACK = 1 << 16, 1 << 30, 1.2


class Recycler:
    """Keeps little more memory than was ever in use at once.

    It takes no lock. A race can spoil its counts, but they only decide what is kept.
    """

    def __init__(self) -> None:
        self.idle: dict[int, list[NumpyArray]] = defaultdict(list)
        self.in_use = self.most_in_use = 0
        self.leased: dict[int, tuple[object, NumpyArray]] = {}
        self.ended: list[object] = []
        """Filled by a built-in, since Python would discard a Ctrl-C that fell in a finalizer."""

    def allocate(self, nbytes: int) -> NumpyArray:
        if nbytes < _SMALL:
            return np.empty(nbytes, np.uint8)
        self._take_back()
        step = 1 << (nbytes.bit_length() - 4)  # Sizes within an eighth of each other share buffers.
        size = -(-nbytes // step) * step
        self.in_use += size
        self.most_in_use = max(self.most_in_use, self.in_use)
        try:
            memory = self.idle[size].pop()
        except IndexError:
            self._trim(_SLACK * self.most_in_use - self.in_use)
            memory = aligned_bytes(size)
        # Every view of `lease` keeps it alive, so the memory returns only when nothing reaches it.
        lease = np.frombuffer(memory.data, np.uint8, nbytes)
        reference = weakref.ref(lease, self.ended.append)
        self.leased[id(reference)] = reference, memory
        return lease

    def is_sole_user(self, cell: State) -> bool:
        """Whether the cell's array lies in memory that nothing else reaches any more.

        So it is with a weight once the backward pass is over, which saves copying it at each step.
        """
        # Each count includes the argument itself.
        if not isinstance(cell.held, np.ndarray):
            return False
        if sys.getrefcount(cell.held) > 2 or sys.getrefcount(cell.held.base) > 2:
            return False
        if not isinstance(base := cell.held.base, np.ndarray):
            return False
        return base.flags.owndata or any(id(r) in self.leased for r in weakref.getweakrefs(base))

    def _take_back(self) -> None:
        with suppress(IndexError):
            while True:
                _, memory = self.leased.pop(id(self.ended.pop()))
                self.in_use -= memory.size
                self.idle[memory.size].append(memory)
        if self.most_in_use > _MOST_IDLE:
            self._trim(_MOST_IDLE)

    def _trim(self, allowed: float) -> None:
        lists = sorted(self.idle.copy().items(), key=lambda item: item[0])
        excess = sum(size * len(buffers) for size, buffers in lists) - allowed
        for size, buffers in lists:
            with suppress(IndexError):
                while excess > 0:
                    buffers.pop()
                    excess -= size


recycler = Recycler()
