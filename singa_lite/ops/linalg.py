"""Functions of square matrices."""

from numpy.typing import ArrayLike

from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor
from singa_lite.errors import ShapeError
from singa_lite.ops.axes import filled, positions
from singa_lite.ops.logic import where
from singa_lite.ops.normalization import widened
from singa_lite.ops.selection import take_along_axis

__all__ = ["Det", "det"]


class Det(Composite, cached=True):
    """The determinants (...) of matrices (..., n, n), by Gaussian elimination.

    Each pivot is the largest entry left, so a zero pivot comes as late as it can. That keeps the
    gradient of a singular matrix right.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ShapeError(f"needs square matrices, but got {x.shape}.")
        rest, batch = widened(x), x.shape[:-2]
        product = filled(1, rest, (*batch, 1, 1))
        for n in range(x.shape[-1], 0, -1):
            largest = abs(rest).reshape(*batch, 1, n * n).argmax(-1, keepdims=True)
            for axis, chosen in (-2, largest // n), (-1, largest % n):
                own = positions(n, axis, 2)
                swapped = where(own == 0, chosen, where(own == chosen, 0, own))
                rest = take_along_axis(rest, swapped.broadcast_to(rest.shape), axis)
                product = where(chosen == 0, product, -product)
            pivot = rest[..., :1, :1]
            product = product * pivot
            divisor = where(pivot == 0, 1, pivot)
            rest = rest[..., 1:, 1:] - rest[..., 1:, :1] * rest[..., :1, 1:] / divisor
        return product.reshape(batch).astype(x.dtype)


def det(x: ArrayLike) -> Tensor:
    """The determinant of each matrix in x (..., n, n)."""
    return Det()(x)
