"""Looking values up, and finding the distinct ones. All of it rests on a stable sort."""

from typing import NamedTuple

from numpy.typing import ArrayLike

from singa_lite.core.tensor import Axes, Tensor, as_tensor
from singa_lite.dtypes import int64, is_integer
from singa_lite.errors import ArgumentError, DTypeError, ShapeError
from singa_lite.ops.axes import padded, positions
from singa_lite.ops.checks import Check
from singa_lite.ops.floats import isnan
from singa_lite.ops.indexing import Gather, NonZero, Scatter
from singa_lite.ops.running import diff
from singa_lite.ops.shapes import cat

__all__ = ["count_nonzero", "isin", "searchsorted", "unique"]


def count_nonzero(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements along `axis` are not zero."""
    return (as_tensor(x) != 0).sum(axis, keepdims)


def _unsorted(values: Tensor, order: Tensor) -> Tensor:
    """One value for each sorted element, moved to where that element came from."""
    return Scatter()(values, order, values)


def searchsorted(
    sequence: ArrayLike, values: ArrayLike, side: str = "left", sorter: ArrayLike | None = None
) -> Tensor:
    """Where each of `values` belongs in the ascending vector `sequence`, or in sequence[sorter].

    `side` says whether a value goes to the "left" or the "right" of its equals.
    """
    sequence = as_tensor(sequence).detach()
    values = as_tensor(values, like=sequence.dtype).detach()
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted needs a side of 'left' or 'right', not {side!r}.")
    if sequence.ndim != 1:
        raise ShapeError(f"searchsorted needs a vector to search, but got {sequence.shape}.")
    sequence = sequence if sorter is None else Gather()(sequence, sorter)
    # Sort the two together, and count the elements of the sequence up to each value.
    if side == "left":
        order = cat([values.flatten(), sequence]).argsort()
        counts = _unsorted((order >= values.size).cumsum(), order)[: values.size]
    else:
        order = cat([sequence, values.flatten()]).argsort()
        counts = _unsorted((order < sequence.size).cumsum(), order)[sequence.size :]
    return counts.reshape(values.shape)


def isin(x: ArrayLike, candidates: ArrayLike, invert: bool = False) -> Tensor:
    """Whether each element of x is among `candidates`, or with `invert` whether it is not."""
    x = as_tensor(x, like=getattr(candidates, "dtype", None))
    among = as_tensor(candidates, like=x.dtype).flatten()
    # Our `searchsorted` counts the elements below a value, whatever order they are in.
    found = (searchsorted(among, x, "left") < searchsorted(among, x, "right")) & ~isnan(x)
    return ~found if invert else found


class Unique(NamedTuple):
    values: Tensor
    """The distinct elements, in ascending order. Each NaN is distinct."""
    indices: Tensor
    """Where each first occurs in the flattened tensor."""
    inverse_indices: Tensor
    """For each element of the tensor, its position in `values`."""
    counts: Tensor


def unique(x: ArrayLike) -> Unique:
    """The distinct elements of x: (values, indices, inverse_indices, counts)."""
    x = as_tensor(x)
    order = x.flatten().argsort()
    ascending = Gather()(x.flatten(), order)
    changes = (ascending[1:] != ascending[:-1]).astype(int64)
    is_first = padded(changes, 0, 1, 0, value=1)[: x.size]
    starts = NonZero()(is_first)[0]
    inverse = _unsorted(is_first.cumsum() - 1, order).reshape(x.shape)
    counts = diff(starts, append=as_tensor(x.size))
    return Unique(Gather()(ascending, starts), Gather()(order, starts), inverse, counts)


def repeated_positions(counts: Tensor, length: int) -> Tensor:
    """0 to `length` - 1, each as often as `counts` says. Their total is read as a Python number."""
    if not is_integer(counts.dtype):
        raise DTypeError(f"repeat needs integer counts, but got {counts.dtype}.")
    counts = Check(ArgumentError, "repeat needs counts of 0 or more, not {}.")(counts, counts >= 0)
    counts = counts.astype(int64).broadcast_to(length)
    return searchsorted(counts.cumsum(), positions(int(counts.sum())), "right")
