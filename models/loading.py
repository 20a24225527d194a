"""Moving weights between a model and a published file's arrays, in little memory."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from singa_lite import dtypes, layer
from singa_lite.backend import NumpyArray, Shape, Spec
from singa_lite.core.revision import revision
from singa_lite.errors import ArgumentError, CheckpointError
from singa_lite.generation import Generative
from singa_lite.layer import slabs

from .names import Published, weights_in
from .repository import Weights

_ROWS_AT_ONCE = 64


def load(
    net: layer.Layer, places: Mapping[str, Published], weights: Weights, dtype: DTypeLike
) -> None:
    """Give each tensor in `places` its values, as `dtype`."""
    if not dtypes.is_float(dtype := np.dtype(dtype)):
        raise ArgumentError(f"The weights' dtype must be one of floats, not {dtype}.")
    if missing := [ours for ours, place in places.items() if place.name not in weights]:
        examples = ", ".join(f"{places[ours].name} (for {ours})" for ours in missing[:3])
        raise CheckpointError(f"The weights lack {len(missing)} arrays, such as {examples}.")
    states = net.get_states()
    for ours, place in places.items():
        wanted, found = _shape_in_file(states[ours].shape, place), weights.shapes[place.name]
        if wanted != found:
            raise CheckpointError(
                f"By the model's configuration, {place.name} must be {wanted}, but it is {found}."
            )
    arrays = slabs.allocated([Spec(states[ours].shape, dtype) for ours in places])
    for (ours, place), array in zip(places.items(), arrays):
        # One row, such as a generated token, reads a matrix a fifth faster as (out, in).
        if place.transposed and (isinstance(net, Generative) or dtypes.is_half(dtype)):
            array = array.reshape(array.shape[::-1]).T
        _read(weights, place, array)
        states[ours].array = array
    revision.advance()  # The dtype may have changed.


def _shape_in_file(ours: Shape, place: Published) -> Shape:
    shape = (*ours[:-1], ours[-1] * place.parts)
    return (1,) * place.leading_axes + (shape[::-1] if place.transposed else shape)


def _read(weights: Weights, place: Published, target: NumpyArray) -> None:
    """It is converted band by band, so that no large array exists twice."""
    as_in_file = (target.T if place.transposed else target)[(np.newaxis,) * place.leading_axes]
    for rows, band in weights.bands(place.name):
        if not dtypes.is_float(band.dtype):
            raise CheckpointError(f"{place.name} must hold floats, not {band.dtype}.")
        part = np.split(band, place.parts, -1)[place.part]
        _copy(part.astype(target.dtype, copy=False), as_in_file[rows])


def _copy(source: NumpyArray, target: NumpyArray) -> None:
    """In blocks that stay in the cache, which makes a transposing copy several times faster."""
    for start in range(0, len(source), _ROWS_AT_ONCE):
        target[start : start + _ROWS_AT_ONCE] = source[start : start + _ROWS_AT_ONCE]


def arrays_of(net: layer.Layer, places: Mapping[str, Published]) -> dict[str, NumpyArray]:
    """What `load` would read the model's weights from."""
    states, parts = weights_in(net), defaultdict(list)
    for ours, place in places.items():
        parts[place._replace(part=0)].append(states[ours])
    arrays = {}
    for place, tensors in parts.items():
        joined = np.concatenate([np.asarray(x) for x in tensors], -1)
        arrays[place.name] = np.empty(_shape_in_file(tensors[0].shape, place), joined.dtype)
        saved = arrays[place.name]
        _copy(joined, saved.T if place.transposed else saved.reshape(joined.shape))
    return arrays
