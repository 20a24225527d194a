"""Memory for outputs. Large buffers are reused, as fresh pages cost more than most kernels."""

import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np

from singa_lite.backend import NumpyArray
from singa_lite.native.views import aligned_bytes

_SMALL, _MOST_IDLE, _SLACK = 1 << 16, 1 << 30, 1.2


class Recycler:
    """Holds little more than was ever in use at once. Threads may race: the counts only steer."""

    def __init__(self) -> None:
        self.idle: dict[int, list[NumpyArray]] = defaultdict(list)
        self.in_use = self.most_in_use = 0

    def allocate(self, nbytes: int) -> NumpyArray:
        if nbytes < _SMALL:
            return np.empty(nbytes, np.uint8)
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
        weakref.finalize(lease, self._take_back, memory).atexit = False
        return lease

    def _take_back(self, memory: NumpyArray) -> None:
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
