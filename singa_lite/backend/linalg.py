"""LAPACK's factorisations of the matrices in the last two axes.

A primitive has one result, so several factors are packed into one matrix.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from singa_lite.backend.array import Array, NumpyArray
from singa_lite.backend.elementwise import broadcast_shapes
from singa_lite.backend.primitive import Primitive, Spec, common_dtype
from singa_lite.dtypes import complex64, promote
from singa_lite.errors import DTypeError, ShapeError

__all__ = ["OnMatrices", "cholesky", "eig", "eigh", "qr", "slogdet", "solve", "svd"]


class OnMatrices(Primitive):
    """Works on each matrix alone. It raises NumPy's LinAlgError for one that it cannot factor."""

    can_fail = True


def _on_matrices(numpy: Callable[..., Any]) -> Callable[[Callable[..., Spec]], OnMatrices]:
    return lambda rule: OnMatrices(rule.__name__, rule, numpy)


def _sides(x: Array) -> tuple[int, int]:
    if x.ndim < 2:
        raise ShapeError(f"needs matrices, but got {x.shape}.")
    if x.dtype.char not in "fdFD":
        raise DTypeError(f"needs float32, float64 or complex numbers, but got {x.dtype}.")
    return x.shape[-2], x.shape[-1]


def _side(x: Array) -> int:
    rows, columns = _sides(x)
    if rows != columns:
        raise ShapeError(f"needs square matrices, but got {x.shape}.")
    return rows


def _stacked(values: NumpyArray, vectors: NumpyArray) -> NumpyArray:
    return np.concatenate([values[..., None, :], vectors], -2)


@_on_matrices(np.linalg.solve)
def solve(a: Array, b: Array) -> Spec:
    """The x with a @ x = b. The leading axes broadcast."""
    if _side(a) != _sides(b)[0]:
        raise ShapeError(f"needs as many rows in {b.shape} as in {a.shape}.")
    return Spec((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), common_dtype(a, b))


@_on_matrices(np.linalg.cholesky)
def cholesky(x: Array) -> Spec:
    """The lower triangular factor."""
    _side(x)
    return Spec(x.shape, x.dtype)


@_on_matrices(lambda x: np.stack(np.linalg.slogdet(x), -1)[..., None, :])
def slogdet(x: Array) -> Spec:
    """One row: the determinant's sign, and the logarithm of its magnitude."""
    _side(x)
    return Spec((*x.shape[:-2], 1, 2), x.dtype)


@_on_matrices(lambda x: _stacked(*np.linalg.eigh(x)))
def eigh(x: Array) -> Spec:
    """Of a Hermitian matrix: a row of eigenvalues in ascending order, each above its vector."""
    n = _side(x)
    return Spec((*x.shape[:-2], n + 1, n), x.dtype)


@_on_matrices(lambda x: _stacked(*np.linalg.eig(x)))
def eig(x: Array) -> Spec:
    """Of any square matrix: a row of eigenvalues, each above its vector. They are complex."""
    return Spec(eigh.rule(x).shape, promote(x.dtype, complex64))


def _qr(x: NumpyArray, *, complete: bool) -> NumpyArray:
    q, r = np.linalg.qr(x, "complete" if complete else "reduced")
    return np.concatenate([q, r.mT], -2)


@_on_matrices(_qr)
def qr(x: Array, *, complete: bool) -> Spec:
    """Q above the transpose of R."""
    m, n = _sides(x)
    return Spec((*x.shape[:-2], m + n, m if complete else min(m, n)), x.dtype)


def _svd(x: NumpyArray, *, vectors: bool, complete: bool) -> NumpyArray:
    if not vectors:
        return np.linalg.svdvals(x)[..., None, :]
    u, s, vh = np.linalg.svd(x, full_matrices=complete)
    rows = [f.reshape(*s.shape[:-1], 1, f.shape[-2] * f.shape[-1]) for f in (u, vh)]
    return np.concatenate([s[..., None, :], *rows], -1)


@_on_matrices(_svd)
def svd(x: Array, *, vectors: bool, complete: bool) -> Spec:
    """One row: the singular values, and with `vectors` the elements of U and then those of Vh."""
    m, n = _sides(x)
    k = min(m, n)
    elements = m * m + n * n if complete else (m + n) * k
    return Spec((*x.shape[:-2], 1, k + elements if vectors else k), x.dtype)
