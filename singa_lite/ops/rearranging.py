"""NumPy's ways of moving elements and axes about, written in terms of other operators."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.core.tensor import Axes, Tensor, as_tensor, sizes_of
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.axes import positions
from singa_lite.ops.indexing import Gather
from singa_lite.ops.shapes import cat

__all__ = ["broadcast_arrays", "diagonal", "meshgrid", "moveaxis", "roll", "unstack"]


def along(x: Tensor, axis: int, index: int | slice) -> Tensor:
    """x[index], with the index applied to `axis`."""
    return x[(*[slice(None)] * backend.normalize_axis(axis, x.ndim), index)]


def concatenate(xs: Sequence[ArrayLike], axis: int | None = 0) -> Tensor:
    """`cat`, which for an `axis` of None flattens the tensors first."""
    return cat([as_tensor(x).flatten() for x in xs]) if axis is None else cat(xs, axis)


def moveaxis(x: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """x with the axes `source` moved to `destination`. The others keep their order."""
    x = as_tensor(x)
    moved, places = (
        [backend.normalize_axis(a, x.ndim) for a in sizes_of([axes])]
        for axes in (source, destination)
    )
    if not len(moved) == len(places) == len(set(places)):
        raise ShapeError(f"moveaxis needs a place for each of {source}, but got {destination}.")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return x.transpose(order)


def roll(x: ArrayLike, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """x moved `shift` places along `axis`, or flattened for None. What falls off comes round."""
    x = as_tensor(x)
    if axis is None:
        return roll(x.flatten(), shift, 0).reshape(x.shape)
    shifts, axes = sizes_of([shift]), sizes_of([axis])
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    if len(shifts) != len(axes):
        raise ArgumentError(f"roll needs a shift for each of the axes {axes}, but got {shifts}.")
    y = x.copy()
    for places, a in zip(shifts, axes):
        if length := x.shape[backend.normalize_axis(a, x.ndim)]:
            y = Gather(a)(y, (positions(length) - places) % length)
    return y


def unstack(x: ArrayLike, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of x along `axis`, each without that axis."""
    x = as_tensor(x)
    count = x.shape[backend.normalize_axis(axis, x.ndim)]
    return tuple(part.squeeze(axis) for part in x.split(count, axis)) if count else ()


def broadcast_arrays(*xs: ArrayLike) -> tuple[Tensor, ...]:
    """The tensors, each stretched to the shape that they have together."""
    tensors = [as_tensor(x) for x in xs]
    shape = backend.broadcast_shapes(*[x.shape for x in tensors])
    return tuple(x.broadcast_to(shape) for x in tensors)


def meshgrid(*vectors: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each coordinate of the grid that `vectors` span.

    With "ij", vector i runs along axis i. "xy" exchanges the first two axes, as for an image.
    """
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid needs an indexing of 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    tensors = [as_tensor(x) for x in vectors]
    shapes = [[x.size if a == axis else 1 for a in sorted(axes)] for x, axis in zip(tensors, axes)]
    return broadcast_arrays(*[x.reshape(shape) for x, shape in zip(tensors, shapes)])


def diagonal(x: ArrayLike, offset: int = 0) -> Tensor:
    """x[..., i, i + offset] for each i."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"A diagonal needs a matrix, but got {x.shape}.")
    corner = x[..., max(-offset, 0) :, max(offset, 0) :]
    rows, columns = corner.shape[-2:]
    flat = corner.reshape(*x.shape[:-2], rows * columns)
    return Gather(-1)(flat, positions(min(rows, columns)) * (columns + 1))
