"""Running products and differences along an axis."""

from numpy.typing import ArrayLike

from singa_lite import backend, dtypes
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import ArgumentError
from singa_lite.ops.axes import padded, with_size
from singa_lite.ops.rearranging import along
from singa_lite.ops.shapes import cat

__all__ = ["cumprod", "diff"]


def running_products(x: Tensor, axis: int) -> Tensor:
    """Products of 2, 4, 8... neighbours in turn, so that no gradient has to divide by a zero."""
    y, reach = x.copy(), 1
    while reach < x.shape[backend.normalize_axis(axis, x.ndim)]:
        y, reach = y * padded(y, axis, reach, -reach, value=1), 2 * reach
    return y


def cumprod(x: ArrayLike, axis: int | None = None) -> Tensor:
    """Running products along `axis`, or of the flattened tensor for None."""
    x = as_tensor(x).flatten() if axis is None else as_tensor(x)
    if dtypes.is_float(x.dtype):
        # The product of a run in the middle can overflow although none from the start does.
        return running_products(x.astype(dtypes.float64), axis or 0).astype(x.dtype)
    is_narrow = x.dtype.kind in "iub" and x.itemsize < 8
    return running_products(x.astype(dtypes.int64) if is_narrow else x, axis or 0)


def diff(
    x: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Tensor:
    """x[i + 1] - x[i] along `axis`, `n` times over, after joining on `prepend` and `append`."""
    if n < 0:
        raise ArgumentError(f"diff needs an n of 0 or more, not {n}.")
    x = as_tensor(x)
    edge = with_size(x.shape, backend.normalize_axis(axis, x.ndim), 1)
    parts = [as_tensor(part, like=x.dtype) for part in (prepend, x, append) if part is not None]
    y = cat([part if part.ndim else part.broadcast_to(edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = along(y, axis, slice(1, None)), along(y, axis, slice(-1))
        y = later ^ earlier if y.dtype == dtypes.bool_ else later - earlier
    return y
