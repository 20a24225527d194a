"""Memory for the weights of a model that may generate text.

A token reads every weight, and takes up to a tenth less time if they are in huge pages. NumPy asks
for those only for large arrays, so matrices of middling size share slabs.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from singa_lite.backend import NumpyArray, Spec

_CACHE_LINE, _SLAB_BYTES, _SIZES_IN_SLABS = 64, 32 << 20, range(8 << 10, 4 << 20)


def allocated(specs: Sequence[Spec]) -> Iterator[NumpyArray]:
    """An empty array for each."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
    shared = [len(spec.shape) > 1 and size in _SIZES_IN_SLABS for spec, size in zip(specs, sizes)]
    still_needed = sum(size + _CACHE_LINE for size, is_shared in zip(sizes, shared) if is_shared)
    free = np.empty(0, np.uint8)
    for (shape, dtype), size, is_shared in zip(specs, sizes, shared):
        if not is_shared:
            yield np.empty(shape, dtype)
            continue
        if len(free) < size + _CACHE_LINE:
            free = np.empty(min(still_needed, _SLAB_BYTES), np.uint8)
        free = free[-free.ctypes.data % _CACHE_LINE :]
        yield free[:size].view(dtype).reshape(shape)
        free, still_needed = free[size:], still_needed - size - _CACHE_LINE
