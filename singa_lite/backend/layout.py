"""Primitives that move elements without computing on them."""

import builtins
import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from singa_lite.backend.array import Array, NumpyArray
from singa_lite.backend.primitive import Shape, Spec, common_dtype, normalize_axis, primitive
from singa_lite.errors import ShapeError

__all__ = [
    "Region", "barrier", "broadcast_to", "concatenate", "crop", "embed", "pad", "reshape", "slice",
    "transpose",
]  # fmt: skip

Region: TypeAlias = tuple[range, ...]
"""The positions chosen along each axis, all within bounds."""


@lru_cache(maxsize=1024)
def _index(region: Region) -> tuple[Any, ...]:
    def as_slice(r: range) -> builtins.slice:
        return builtins.slice(r.start, r.stop if r.stop >= 0 else None, r.step)

    return (*[as_slice(r or range(0)) for r in region], ...)


@primitive(lambda x, shape: x.reshape(shape))
def reshape(x: Array, *, shape: Shape) -> Spec:
    if math.prod(shape) != x.size or any(n < 0 for n in shape):
        raise ShapeError(f"cannot arrange the {x.size} elements of {x.shape} as {shape}.")
    return Spec(shape, x.dtype)


@primitive(lambda x: x)
def barrier(x: Array) -> Spec:
    """x, as a value that no pass takes for x. What is computed from it is thus computed again."""
    return Spec(x.shape, x.dtype)


@primitive(lambda x, axes: x.transpose(axes))
def transpose(x: Array, *, axes: Shape) -> Spec:
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"needs each of the {x.ndim} axes of {x.shape} once, but got {axes}.")
    return Spec(tuple(x.shape[axis] for axis in axes), x.dtype)


@primitive(lambda x, shape: np.broadcast_to(x, shape))
def broadcast_to(x: Array, *, shape: Shape) -> Spec:
    stretches = all(n in (1, wanted) for n, wanted in zip(x.shape[::-1], shape[::-1]))
    if x.ndim > len(shape) or not stretches or any(n < 0 for n in shape):
        raise ShapeError(f"cannot broadcast {x.shape} to {shape}.")
    return Spec(shape, x.dtype)


@primitive(lambda x, region: x[_index(region)])
def slice(x: Array, *, region: Region) -> Spec:
    _check_region(region, x.shape)
    return Spec(tuple(map(len, region)), x.dtype)


def _embed(x: NumpyArray, *, shape: Shape, region: Region, fill: float) -> NumpyArray:
    y = np.full_like(x, fill, shape=shape)
    y[_index(region)] = x
    return y


@primitive(_embed)
def embed(x: Array, *, shape: Shape, region: Region, fill: float) -> Spec:
    """An array of `fill` whose `region` holds x. With a fill of 0, the adjoint of `slice`."""
    _check_region(region, shape)
    if tuple(map(len, region)) != x.shape:
        raise ShapeError(f"needs {tuple(map(len, region))} to fill the region, but got {x.shape}.")
    return Spec(shape, x.dtype)


def _check_region(region: Region, shape: Shape) -> None:
    inside = all(not r or (0 <= r[0] < n and 0 <= r[-1] < n) for r, n in zip(region, shape))
    if len(region) != len(shape) or not inside:
        raise ShapeError(f"needs a region inside {shape}, but got {region}.")


@primitive(lambda *xs, axis: np.concatenate(xs, axis))
def concatenate(*xs: Array, axis: int) -> Spec:
    first = xs[0].shape
    axis = normalize_axis(axis, len(first))
    for i, x in enumerate(xs):
        if x.ndim != len(first):
            raise ShapeError(f"needs one rank, but input 0 is {first} and input {i} is {x.shape}.")
        differing = [a for a in range(x.ndim) if x.shape[a] != first[a]]
        for a in differing:
            if a != axis:
                hint = f" These shapes would join with axis={a}." if len(differing) == 1 else ""
                raise ShapeError(
                    f"needs equal sizes on the other axes, but axis {a} is {first[a]} in input 0 "
                    f"{first} and {x.shape[a]} in input {i} {x.shape}.{hint}"
                )
    length = sum(x.shape[axis] for x in xs)
    return Spec((*first[:axis], length, *first[axis + 1 :]), common_dtype(*xs))


def crop(x: Array, pads: Shape) -> Array:
    """Remove what `pad(x, pads)` would add: all leading widths, then all trailing ones."""
    if not any(pads):
        return x
    edges = zip(x.shape, pads, pads[x.ndim :])
    return slice(x, region=tuple(range(before, n - after) for n, before, after in edges))


def pad(x: Array, pads: Shape, fill: float = 0) -> Array:
    """Surround x with `fill`. No width is negative."""
    if not any(pads):
        return x
    shape = tuple(map(sum, zip(x.shape, pads, pads[x.ndim :])))
    region = tuple(range(before, before + n) for n, before in zip(x.shape, pads))
    return embed(x, shape=shape, region=region, fill=fill)
