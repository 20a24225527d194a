"""Small rearrangements of one axis, which operators that are spelled in others share."""

from singa_lite import backend
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.ops.padding import pad
from singa_lite.ops.sizes import Arange


def padded(x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    """x widened along one axis. A negative width crops."""
    widths = [0] * (2 * x.ndim)
    axis = backend.normalize_axis(axis, x.ndim)
    widths[axis], widths[x.ndim + axis] = before, after
    return pad(x, "constant", widths, value) if before or after else x


def resized(x: Tensor, axis: int, length: int) -> Tensor:
    """x cropped or padded with zeros at the end of `axis`."""
    return padded(x, axis, 0, length - x.shape[axis])


def positions(length: int, axis: int = 0, rank: int = 1) -> Tensor:
    """0, 1, ... along one of `rank` axes."""
    axis = backend.normalize_axis(axis, rank)
    return Arange(0, length)().reshape([length if a == axis else 1 for a in range(rank)])


def filled(value: float, like: Tensor, shape: backend.Shape) -> Tensor:
    return as_tensor(value).astype(like.dtype).broadcast_to(shape)


def with_size(shape: backend.Shape, axis: int, size: int) -> backend.Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
