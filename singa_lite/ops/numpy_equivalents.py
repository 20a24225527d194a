"""NumPy's functions in our operators, for `np.concatenate(tensors)` and the like to call."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.core.numpy_protocols import EQUIVALENTS
from singa_lite.core.tensor import Axes, Tensor, as_tensor, sizes_of
from singa_lite.ops import einsum, logic, numpy_functions, selection, shapes, tiling


def _concatenate(arrays: Sequence[ArrayLike], axis: int | None = 0) -> Tensor:
    parts = [as_tensor(x).flatten() if axis is None else x for x in arrays]
    return shapes.cat(parts, axis or 0)


def _with_rank(x: ArrayLike, rank: int) -> Tensor:
    tensor = as_tensor(x)
    return tensor.reshape(*[1] * (rank - tensor.ndim), *tensor.shape)


def _hstack(tup: Sequence[ArrayLike]) -> Tensor:
    parts = [_with_rank(x, 1) for x in tup]
    return shapes.cat(parts, 0 if parts[0].ndim == 1 else 1)


def _moveaxis(a: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    # An empty array whose size along each axis is that axis's number shows where each one goes.
    return a.transpose(np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


def _splitting(split: Callable[..., Sequence[np.ndarray]]) -> Callable[..., list[Tensor]]:
    def pieces(ary: Tensor, indices_or_sections: ArrayLike, axis: int = 0) -> list[Tensor]:
        axis = backend.normalize_axis(axis, ary.ndim)
        runs = split(np.arange(ary.shape[axis]), indices_or_sections)
        cuts = [slice(run[0], run[-1] + 1) if len(run) else slice(0) for run in runs]
        return [ary[(*[slice(None)] * axis, cut)] for cut in cuts]

    return pieces


def _reduction(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return method(a, axis, keepdims)

    return reduced


def _spread(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def spread(a: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return method(a, axis, keepdims, ddof)

    return spread


def _norm(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    squares = (x * x).sum(axis, keepdims)
    is_zero = squares == 0  # The root's slope is infinite there.
    return logic.where(is_zero, 0, logic.where(is_zero, 1, squares).sqrt())


def _dot(a: ArrayLike, b: ArrayLike) -> Tensor:
    left, right = as_tensor(a), as_tensor(b)
    if not left.ndim or not right.ndim:
        return left * right
    if right.ndim <= 2:
        return left @ right
    columns = _moveaxis(right, -2, 0)
    product = left @ columns.reshape(columns.shape[0], math.prod(columns.shape[1:]))
    return product.reshape(*left.shape[:-1], *columns.shape[1:])


EQUIVALENTS |= {
    np.concatenate: _concatenate,
    np.stack: lambda arrays, axis=0: shapes.stack(arrays, axis),
    np.hstack: _hstack,
    np.vstack: lambda tup: shapes.cat([_with_rank(x, 2) for x in tup]),
    np.split: _splitting(np.split),
    np.array_split: _splitting(np.array_split),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.ravel(),
    np.transpose: lambda a, axes=None: a.transpose(() if axes is None else axes),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.moveaxis: _moveaxis,
    np.squeeze: lambda a, axis=None: a.squeeze(axis),
    np.expand_dims: lambda a, axis: a.unsqueeze(axis),
    np.broadcast_to: lambda array, shape: array.broadcast_to(shape),
    np.flip: lambda m, axis=None: numpy_functions.flip(m, axis),
    np.tile: lambda A, reps: tiling.tile(_with_rank(A, len(sizes_of([reps]))), reps),
    np.repeat: lambda a, repeats, axis=None: a.repeat(repeats, axis),
    np.take: lambda a, indices, axis=None: a.take(indices, axis),
    np.copy: lambda a: a.copy(),
    np.tril: lambda m, k=0: numpy_functions.tril(m, k),
    np.triu: lambda m, k=0: numpy_functions.triu(m, k),
    np.sort: lambda a, axis=-1: selection.sort(a.ravel() if axis is None else a, axis or 0),
    np.where: lambda condition, x, y: logic.where(as_tensor(condition).astype(bool), x, y),
    np.clip: lambda a, a_min, a_max: as_tensor(a).clip(a_min, a_max),
    np.sum: _reduction(Tensor.sum),
    np.mean: _reduction(Tensor.mean),
    np.prod: _reduction(Tensor.prod),
    np.max: _reduction(Tensor.max),
    np.amax: _reduction(Tensor.max),
    np.min: _reduction(Tensor.min),
    np.amin: _reduction(Tensor.min),
    np.var: _spread(Tensor.var),
    np.std: _spread(Tensor.std),
    np.cumsum: lambda a, axis=None: a.cumsum(axis),
    np.linalg.norm: _norm,
    np.dot: _dot,
    np.outer: lambda a, b: as_tensor(a).reshape(-1, 1) * as_tensor(b).ravel(),
    np.einsum: einsum.einsum,
}
