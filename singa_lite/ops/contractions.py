"""Products of vectors and tensors, other than the matrix product that they are written in."""

import math
from collections.abc import Sequence

from numpy.typing import ArrayLike

from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.errors import ShapeError
from singa_lite.ops.rearranging import moveaxis, unstack
from singa_lite.ops.reductions import ReduceSum
from singa_lite.ops.shapes import stack

__all__ = ["cross", "outer", "tensordot", "vecdot"]

AxisPairs = int | tuple[Sequence[int], Sequence[int]]


def tensordot(a: ArrayLike, b: ArrayLike, axes: AxisPairs = 2) -> Tensor:
    """The sum of products over the last `axes` axes of a and the first of b, or over two lists."""
    a, b = as_tensor(a), as_tensor(b)
    listed = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    of_a, of_b = (sizes_of([side]) for side in listed)
    count = len(of_a)
    left, right = moveaxis(a, of_a, range(-count, 0)), moveaxis(b, of_b, range(len(of_b)))
    rows, inner = left.shape[: a.ndim - count], left.shape[a.ndim - count :]
    if inner != right.shape[: len(of_b)]:
        raise ShapeError(f"tensordot needs axes {of_a} of {a.shape} to match {of_b} of {b.shape}.")
    columns, depth = right.shape[count:], math.prod(inner)
    product = left.reshape(math.prod(rows), depth) @ right.reshape(depth, math.prod(columns))
    return product.reshape((*rows, *columns))


def _vectors_last(name: str, a: ArrayLike, b: ArrayLike, axis: int) -> tuple[Tensor, Tensor]:
    left, right = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    if left.shape[-1] != right.shape[-1]:
        lengths = f"{left.shape[-1]} and {right.shape[-1]}"
        raise ShapeError(f"{name} needs vectors of one length along axis {axis}, not {lengths}.")
    return left, right


def vecdot(a: ArrayLike, b: ArrayLike, axis: int = -1) -> Tensor:
    """The sum of conj(a) * b along `axis`. The other axes broadcast."""
    left, right = _vectors_last("vecdot", a, b, axis)
    return ReduceSum((-1,))(left.conj() * right)


def cross(a: ArrayLike, b: ArrayLike, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three along `axis`. The other axes broadcast."""
    left, right = _vectors_last("cross", a, b, axis)
    if left.shape[-1] != 3:
        raise ShapeError(f"cross needs vectors of 3 along axis {axis}, not {left.shape[-1]}.")
    (ax, ay, az), (bx, by, bz) = unstack(left, -1), unstack(right, -1)
    return stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)


def outer(a: ArrayLike, b: ArrayLike) -> Tensor:
    """y[i, j] = a[i] * b[j], with a and b flattened."""
    return as_tensor(a).flatten().unsqueeze(1) * as_tensor(b).flatten()
