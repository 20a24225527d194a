"""Memory for outputs. Large buffers are reused, as fresh pages cost more than most kernels."""

import weakref
from collections import defaultdict

import numpy as np

from singa_lite.backend import NumpyArray
from singa_lite.native.views import aligned_bytes

_SMALL, _MOST_IDLE = 1 << 16, 1 << 28
_idle: dict[int, list[NumpyArray]] = defaultdict(list)


def allocate(nbytes: int) -> NumpyArray:
    if nbytes < _SMALL:
        return np.empty(nbytes, np.uint8)
    step = 1 << (nbytes.bit_length() - 4)  # Sizes within an eighth of each other share buffers.
    size = -(-nbytes // step) * step
    try:
        memory = _idle[size].pop()
    except IndexError:
        if sum(n * len(buffers) for n, buffers in list(_idle.items())) > _MOST_IDLE:
            _idle.clear()
        memory = aligned_bytes(size)
    # Every view of `lease` keeps it alive, so the memory returns only once nothing can reach it.
    lease = np.frombuffer(memory.data, np.uint8, nbytes)
    weakref.finalize(lease, _idle[size].append, memory)
    return lease
