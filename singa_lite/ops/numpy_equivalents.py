"""NumPy's functions in our operators, for `np.concatenate(tensors)` and the like to call."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.core import gradient_flow
from singa_lite.core.numpy_protocols import EQUIVALENTS
from singa_lite.core.tensor import Axes, Tensor, as_tensor, sizes_of
from singa_lite.ops import (
    arithmetic,
    complex_numbers,
    contractions,
    einsum,
    floats,
    linalg,
    logic,
    matmul,
    norms,
    numpy_functions,
    rearranging,
    reductions,
    running,
    selection,
    shapes,
    tiling,
    unary,
)


def _with_rank(x: ArrayLike, rank: int) -> Tensor:
    tensor = as_tensor(x)
    return tensor.reshape(*[1] * (rank - tensor.ndim), *tensor.shape)


def _hstack(tup: Sequence[ArrayLike]) -> Tensor:
    parts = [_with_rank(x, 1) for x in tup]
    return shapes.cat(parts, 0 if parts[0].ndim == 1 else 1)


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


def _norm(
    x: Tensor, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    if ord is None:
        return norms.vector_norm(x, axis, keepdims)
    axes = range(x.ndim) if axis is None else sizes_of([axis])
    if len(axes) == 1 and not isinstance(ord, str):
        return norms.vector_norm(x, axes, keepdims, ord)
    norm = norms.matrix_norm(rearranging.moveaxis(x, axes, (-2, -1)), ord=ord)
    return norm.unsqueeze(axes) if keepdims else norm


def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return rearranging.diagonal(rearranging.moveaxis(a, (axis1, axis2), (-2, -1)), offset)


def _trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return _diagonal(a, offset, axis1, axis2).sum(-1)


def _svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True) -> object:
    return linalg.svd(a, full_matrices) if compute_uv else linalg.svdvals(a)


def _dot(a: ArrayLike, b: ArrayLike) -> Tensor:
    left, right = as_tensor(a), as_tensor(b)
    if not left.ndim or not right.ndim:
        return left * right
    return contractions.tensordot(left, right, ([-1], [max(right.ndim - 2, 0)]))


EQUIVALENTS |= {
    np.concatenate: lambda arrays, axis=0: rearranging.concatenate(arrays, axis),
    np.stack: lambda arrays, axis=0: shapes.stack(arrays, axis),
    np.hstack: _hstack,
    np.vstack: lambda tup: shapes.cat([_with_rank(x, 2) for x in tup]),
    np.split: _splitting(np.split),
    np.array_split: _splitting(np.array_split),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.ravel(),
    np.transpose: lambda a, axes=None: a.transpose(() if axes is None else axes),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.moveaxis: lambda a, source, destination: rearranging.moveaxis(a, source, destination),
    np.squeeze: lambda a, axis=None: a.squeeze(axis),
    np.expand_dims: lambda a, axis: a.unsqueeze(axis),
    np.broadcast_to: lambda array, shape: array.broadcast_to(shape),
    np.flip: lambda m, axis=None: numpy_functions.flip(m, axis),
    np.tile: lambda A, reps: tiling.tile(A, reps),
    np.repeat: lambda a, repeats, axis=None: as_tensor(a).repeat(repeats, axis),
    np.take: lambda a, indices, axis=None: as_tensor(a).take(indices, axis),
    np.copy: lambda a: a.copy(),
    np.tril: lambda m, k=0: numpy_functions.tril(m, k),
    np.triu: lambda m, k=0: numpy_functions.triu(m, k),
    np.sort: lambda a, axis=-1: selection.sort(a.ravel() if axis is None else a, axis or 0),
    np.where: lambda condition, x, y: logic.where(as_tensor(condition).astype(bool), x, y),
    np.clip: lambda a, a_min, a_max: as_tensor(a).clip(a_min, a_max),
    np.sum: _reduction(Tensor.sum),
    np.mean: _reduction(Tensor.mean),
    np.prod: _reduction(Tensor.prod),
    np.max: _reduction(reductions.reduce_max),
    np.amax: _reduction(reductions.reduce_max),
    np.min: _reduction(reductions.reduce_min),
    np.amin: _reduction(reductions.reduce_min),
    np.var: _spread(Tensor.var),
    np.std: _spread(Tensor.std),
    np.cumsum: lambda a, axis=None: a.cumsum(axis),
    np.linalg.norm: _norm,
    np.dot: _dot,
    np.outer: lambda a, b: contractions.outer(a, b),
    np.einsum: lambda subscripts, *operands: einsum.einsum(subscripts, *operands),
    np.cumprod: lambda a, axis=None: running.cumprod(a, axis),
    np.diff: lambda a, n=1, axis=-1, prepend=None, append=None: running.diff(
        a, n, axis, prepend, append
    ),
    np.roll: lambda a, shift, axis=None: rearranging.roll(a, shift, axis),
    np.unstack: lambda x, *, axis=0: rearranging.unstack(x, axis),
    np.take_along_axis: lambda arr, indices, axis=-1: selection.take_along_axis(
        arr if axis is not None else arr.ravel(), indices, axis or 0
    ),
    np.broadcast_arrays: rearranging.broadcast_arrays,
    np.meshgrid: rearranging.meshgrid,
    np.matrix_transpose: lambda x: x.mT,
    np.diagonal: _diagonal,
    np.trace: _trace,
    np.tensordot: contractions.tensordot,
    np.real: complex_numbers.real,
    np.imag: complex_numbers.imag,
    np.linalg.cholesky: lambda a, *, upper=False: linalg.cholesky(a, upper),
    np.linalg.cross: contractions.cross,
    np.linalg.det: linalg.det,
    np.linalg.eigh: linalg.eigh,
    np.linalg.eigvalsh: lambda a: linalg.eigh(a).eigenvalues,
    np.linalg.inv: linalg.inv,
    np.linalg.matrix_norm: norms.matrix_norm,
    np.linalg.matrix_power: linalg.matrix_power,
    np.linalg.pinv: linalg.pinv,
    np.linalg.qr: linalg.qr,
    np.linalg.slogdet: linalg.slogdet,
    np.linalg.solve: linalg.solve,
    np.linalg.svd: _svd,
    np.linalg.svdvals: linalg.svdvals,
    np.linalg.vector_norm: norms.vector_norm,
}

_UFUNCS = {
    unary: """
        abs acos acosh asin asinh atan atanh cos cosh exp expm1 fabs log log1p log2 log10
        negative reciprocal rint sign sin sinh sqrt square tan tanh
    """,
    logic: """
        bitwise_and bitwise_or bitwise_xor equal greater greater_equal invert left_shift less
        less_equal logical_and logical_not logical_or logical_xor not_equal right_shift
    """,
    floats: "atan2 copysign hypot isfinite isinf isnan logaddexp nextafter signbit",
    arithmetic: "add divide floor_divide maximum minimum mod multiply pow subtract",
    complex_numbers: "conj",
    contractions: "vecdot",
    gradient_flow: "positive",
    matmul: "matmul",
}
"""NumPy's ufuncs, by the module that has ours."""

_OUR_NAMES = {
    "divide": "div",
    "fabs": "abs",
    "floor_divide": "floor_div",
    "multiply": "mul",
    "positive": "identity",
    "rint": "rounde",
    "subtract": "sub",
}

EQUIVALENTS |= {
    getattr(np, name): getattr(module, _OUR_NAMES.get(name, name))
    for module, names in _UFUNCS.items()
    for name in names.split()
}
EQUIVALENTS |= {
    getattr(np, name): unary.keeping_integers(getattr(unary, name))
    for name in ("ceil", "floor", "trunc")
}
