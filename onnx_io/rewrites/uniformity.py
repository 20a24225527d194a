"""Finding the axes along which an array stays the same."""

import numpy as np

from singa_lite.backend import NumpyArray


def repeats_along(values: NumpyArray, axis: int) -> bool:
    """Whether all the slices along `axis` are equal."""
    slices = np.moveaxis(values, axis, 0)
    return values.size > 0 and all(
        each.flat[-1] == slices[0].flat[-1] and np.array_equal(each, slices[0])
        for each in slices[1:]
    )


def without_repeats(values: NumpyArray) -> NumpyArray:
    """The values without the axes along which they stay the same."""
    for axis in reversed(range(values.ndim)):
        if repeats_along(values, axis):
            values = values[(slice(None),) * axis + (0, ...)]
    return values
