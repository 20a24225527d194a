"""NumPy's `x[index]`, spelled with Slice and Gather."""

from typing import Any

import numpy as np

from singa_lite.backend import Shape, Size
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.dtypes import bool_, int64
from singa_lite.errors import BoundsError
from singa_lite.ops.checks import CheckBounds
from singa_lite.ops.indexing import Gather, NonZero, Scatter, Slice
from singa_lite.ops.sizes import Arange

__all__ = ["replace_at", "subscript"]

_FAR = np.iinfo(int64).max


def subscript(x: Tensor, index: Any) -> Tensor:
    """x[index]."""
    parts = _parts_of(index)
    arrays = any(isinstance(part, Tensor) for part in parts)
    picking = [i for i, part in enumerate(parts) if isinstance(part, Tensor | int | Size)]
    adjacent = not picking or picking[-1] - picking[0] == len(picking) - 1
    x, parts = _one_part_per_axis(x, parts)

    cuts, dropped, picks = [], [], {}
    for axis, part in enumerate(parts):
        if isinstance(part, slice):
            cuts += [] if _is_whole(part) else [(*_bounds(part), axis)]
        elif arrays:
            picks[axis] = as_tensor(part)
        else:
            _check_position(x, axis, part)
            cuts.append((part, _FAR if part == -1 else part + 1, 1, axis))
            dropped.append(axis)
    if cuts or not picks:
        starts, ends, steps, axes = zip(*cuts) if cuts else [()] * 4
        x = Slice(starts, ends, axes, steps)(x)
    if picks:
        return _pick(x, picks, in_place=adjacent)
    return x.squeeze(dropped) if dropped else x


def replace_at(x: Tensor, index: Any, value: Any) -> Tensor:
    """A copy of x with `x[index] = value`. Unlike the assignment, it has a gradient."""
    updates = as_tensor(value, like=x.dtype).astype(x.dtype)
    widened, parts = _one_part_per_axis(x, _parts_of(index))
    chosen = {axis: part for axis, part in enumerate(parts) if not _is_whole(part)}
    has_arrays = any(isinstance(part, Tensor) for part in parts)
    if widened.ndim == x.ndim and (len(chosen) == 1 or (chosen and not has_arrays)):
        return _replaced_along(x, chosen, updates)
    positions = subscript(Arange(0, x.size)().reshape(x.shape), index)
    return Scatter()(x.flatten(), positions, _fitted(updates, positions.shape)).reshape(x.shape)


def _replaced_along(x: Tensor, chosen: dict[int, Any], updates: Tensor) -> Tensor:
    """One Scatter for each of the `chosen` axes. Graph mode does the outermost in place."""
    *earlier, (axis, part) = chosen.items()
    if isinstance(part, slice):
        positions = subscript(Arange(0, x.shape[axis])(), part)
    else:
        if not isinstance(part, Tensor):
            _check_position(x, axis, part)
        positions = as_tensor(part)
    if earlier:
        updates = _replaced_along(Gather(axis)(x, positions), dict(earlier), updates)
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return Scatter(axis)(x, positions, _fitted(updates, shape))


def _fitted(updates: Tensor, shape: Shape) -> Tensor:
    """Broadcast to `shape`. As in NumPy, they may have more leading axes of size 1."""
    surplus = range(updates.ndim - len(shape))
    return (updates.squeeze(surplus) if surplus else updates).broadcast_to(shape)


def is_basic(index: Any) -> bool:
    """Whether NumPy would answer `index` with a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(part, Tensor | np.ndarray | list | tuple | range) for part in parts)


def _parts_of(index: Any) -> list[Any]:
    return [_as_part(part) for part in (index if isinstance(index, tuple) else (index,))]


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _check_position(x: Tensor, axis: int, position: int) -> None:
    if not -x.shape[axis] <= position < x.shape[axis]:
        raise BoundsError(f"Index {position} is out of range for axis {axis} of {x.shape}.")


def _as_part(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, int | np.integer | Size) and not isinstance(part, bool):
        return sizes_of([part])[0]
    if isinstance(part, list | tuple | range) and not part:
        part = np.zeros(0, int64)
    tensor = as_tensor(part)
    if tensor.dtype.kind not in "iub":
        raise BoundsError(f"An index must be integers or bools, but got {tensor.dtype}.")
    return tensor


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == bool_


def _one_part_per_axis(x: Tensor, parts: list[Any]) -> tuple[Tensor, list[Any]]:
    """Insert the new axes, spell out the ellipsis, and turn masks into positions."""
    used = sum(p.ndim if _is_mask(p) else p is not None and p is not ... for p in parts)
    if used > x.ndim or sum(part is ... for part in parts) > 1:
        raise BoundsError(f"There are too many indices for a tensor of shape {x.shape}.")
    result: list[Any] = []
    for part in parts:
        if part is None or (_is_mask(part) and not part.ndim):
            x, used = x.unsqueeze(len(result)), used + 1
            part = slice(None) if part is None else part.reshape(1)
        if part is ...:
            result += [slice(None)] * (x.ndim - used)
        elif _is_mask(part):
            covered = x.shape[len(result) :][: part.ndim]
            if part.shape != covered:
                raise BoundsError(f"A mask of shape {part.shape} cannot index axes {covered}.")
            result += list(NonZero()(part))
        else:
            result.append(part)
    return x, result


def _bounds(part: slice) -> tuple[int, ...]:
    step = 1 if part.step is None else part.step
    defaults = (0, _FAR) if step > 0 else (-1, -_FAR)
    given = (part.start, part.stop, step)
    bounds = [default if n is None else n for n, default in zip(given, (*defaults, 1))]
    return sizes_of(bounds)


def _pick(x: Tensor, picks: dict[int, Tensor], in_place: bool) -> Tensor:
    """Index with arrays. Their axes land where they stood if `in_place`, and else in front."""
    axes = list(picks)
    first = axes[0] if in_place else 0
    if len(axes) == 1 and first == axes[0]:
        return Gather(first)(x, picks[first])
    flat, length = as_tensor(0), 1
    for axis, indices in picks.items():
        n = x.shape[axis]
        flat = flat * n + CheckBounds(-n, n, f"Axis {axis} needs indices")(indices)
        length = length * n
    rest = [axis for axis in range(x.ndim) if axis not in picks]
    x = x.transpose(*rest[:first], *axes, *rest[first:])
    x = x.reshape(*x.shape[:first], length, *x.shape[first + len(axes) :])
    return Gather(first)(x, flat)
