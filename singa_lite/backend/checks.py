"""Errors that depend on values, and not just on shapes."""

import numpy as np

from singa_lite.backend.array import Array, NumpyArray
from singa_lite.backend.counting import scalar
from singa_lite.backend.elementwise import add, bitwise_and, cast, less, less_equal, where
from singa_lite.backend.primitive import Spec, primitive
from singa_lite.dtypes import bool_, int64, is_integer
from singa_lite.errors import BoundsError, DTypeError, ShapeError

__all__ = ["check", "check_bounds"]


def _check(
    x: NumpyArray, holds: NumpyArray, *details: NumpyArray, error: type[Exception], message: str
) -> NumpyArray:
    if np.count_nonzero(holds) < holds.size:
        shown = [np.broadcast_to(array, x.shape)[~holds][0] for array in (x, *details)]
        raise error(message.format(*shown))
    return x


@primitive(_check)
def check(x: Array, holds: Array, *details: Array, error: type[Exception], message: str) -> Spec:
    """x, if `holds` is true all over. Whatever reads the result therefore runs after the check.

    Otherwise it raises `error`. The `message` is formatted with the first element of x that fails,
    and with the elements of `details` at that place.
    """
    if (holds.shape, holds.dtype) != (x.shape, bool_):
        raise ShapeError(f"needs a bool condition of shape {x.shape}, but got {holds.shape}.")
    return Spec(x.shape, x.dtype)


check.can_fail = True


def check_bounds(indices: Array, *, low: int, high: int, subject: str) -> Array:
    """The indices as int64, negative ones counted back from `high`; or a BoundsError.

    `subject` starts the message, as in "Gather needs indices": a compiled step raises it long
    after the operator has returned.
    """
    if not is_integer(indices.dtype):
        raise DTypeError(f"needs integer indices, but got {indices.dtype}.")
    wide = indices if indices.dtype == int64 else cast(indices, dtype=int64)
    # The largest unsigned integers turn negative when they are widened.
    lowest = low if indices.dtype.kind == "i" else max(low, 0)
    holds = bitwise_and(less_equal(lowest, wide), less(wide, high))
    start = subject.replace("{", "{{").replace("}", "}}")
    details = indices, scalar(low, int64), scalar(high - 1, int64)
    message = start + " from {2} to {3}, but got {1}."
    checked = check(wide, holds, *details, error=BoundsError, message=message)
    return checked if lowest >= 0 else where(less(checked, 0), add(checked, high), checked)
