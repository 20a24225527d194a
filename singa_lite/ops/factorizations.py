"""Operators that LAPACK computes, on the matrices in the last two axes.

In the gradients, ' is the transpose. Those of eigenvectors and singular vectors divide by the gaps
between the values. Where a gap is 0 the vectors are not unique, and that term is left out.
"""

import math
from dataclasses import dataclass

from singa_lite import backend
from singa_lite.backend import Array, Span
from singa_lite.core.operator import Floating, Grads
from singa_lite.core.tensor import Tensor
from singa_lite.dtypes import is_complex
from singa_lite.ops.axes import positions
from singa_lite.ops.logic import where
from singa_lite.ops.numpy_functions import tril
from singa_lite.ops.shapes import cat, swapped_axes

__all__ = ["QR", "SVD", "Cholesky", "Eig", "Eigh", "SLogDet", "SingularValues", "Solve"]

Factors = tuple[Tensor, ...]


def identity_like(x: Tensor) -> Tensor:
    """The identity matrix with as many columns as x."""
    n = x.shape[-1]
    return (positions(n, 0, 2) == positions(n)).astype(x.dtype)


def _part(packed: Array, axis: int, start: int, length: int) -> Array:
    region = backend.along(packed.shape, packed.ndim + axis, Span(start, length))
    return backend.slice(packed, region=region)


def _from_row(packed: Array, start: int, shape: backend.Shape) -> Array:
    """An array of `shape` for each matrix, out of the first row of a primitive's result."""
    elements = _part(_part(packed, -2, 0, 1), -1, start, math.prod(shape))
    return backend.reshape(elements, shape=(*packed.shape[:-2], *shape))


def _real(x: Array) -> Array:
    return backend.real(x) if is_complex(x.dtype) else x


def _transposed(x: Array) -> Array:
    return backend.transpose(x, axes=swapped_axes(x.ndim, -1, -2))


def _over(a: Tensor, b: Tensor) -> Tensor:
    """a / b, and 0 where b is 0."""
    return where(b == 0, 0, a / where(b == 0, 1, b))


def _gaps(values: Tensor) -> Tensor:
    """y[i, j] = values[j] - values[i]."""
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def _leading_columns(dq: Tensor, q: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first k columns of an orthogonal matrix, after their gradient.

    The other columns complete the basis and turn with the first, so their gradient is passed on.
    """
    return dq[..., :k] - q[..., k:] @ (dq[..., k:].mT @ q[..., :k]), q[..., :k]


class Solve(Floating):
    """The matrices x with a @ x = b."""

    keeps = ("y", "a")
    forward = backend.solve

    def backward(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Grads:
        db = self(a.mT, dy)
        return -db @ y.mT if a.requires_grad else None, db


class SLogDet(Floating):
    """The sign of the determinant, and the logarithm of its magnitude."""

    keeps = ("x",)
    non_differentiable = (0,)

    def forward(self, x: Array) -> tuple[Array, Array]:
        packed = backend.slogdet(x)
        return _from_row(packed, 0, ()), _real(_from_row(packed, 1, ()))

    def backward(self, dy: Factors, y: Factors, x: Tensor) -> Grads:
        return (dy[1].unsqueeze((-2, -1)) * Solve()(x.mT, identity_like(x)),)


class Cholesky(Floating):
    """The lower triangular y with y @ y' = x, for a positive definite x."""

    keeps = ("y",)
    forward = backend.cholesky

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        lower = tril(y.mT @ dy)
        symmetric = (lower + tril(lower, -1).mT) / 2
        return (Solve()(y.mT, Solve()(y.mT, symmetric).mT),)


class Eigh(Floating):
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns."""

    keeps = ("y",)

    def forward(self, x: Array) -> tuple[Array, Array]:
        packed, n = backend.eigh(x), x.shape[-1]
        return _real(_from_row(packed, 0, (n,))), _part(packed, -2, 1, n)

    def backward(self, dy: Factors, y: Factors, x: Tensor) -> Grads:
        (d_values, d_vectors), (values, vectors) = dy, y
        turn = vectors.mT @ d_vectors
        inner = _over(turn - turn.mT, 2 * _gaps(values)) + identity_like(x) * d_values.unsqueeze(-2)
        return (vectors @ inner @ vectors.mT,)


class Eig(Floating):
    """The eigenvalues of a square matrix, and its eigenvectors as columns. Both are complex."""

    def forward(self, x: Array) -> tuple[Array, Array]:
        packed, n = backend.eig(x), x.shape[-1]
        return _from_row(packed, 0, (n,)), _part(packed, -2, 1, n)


@dataclass(frozen=True)
class QR(Floating):
    """Orthonormal columns q and an upper triangular r with q @ r = x. A `complete` q is square."""

    complete: bool = False
    keeps = ("y",)

    def forward(self, x: Array) -> tuple[Array, Array]:
        packed = backend.qr(x, complete=self.complete)
        m, n = x.shape[-2:]
        return _part(packed, -2, 0, m), _transposed(_part(packed, -2, m, n))

    def backward(self, dy: Factors, y: Factors, x: Tensor) -> Grads:
        k = min(x.shape[-2:])
        dq, q = _leading_columns(dy[0], y[0], k)
        dr, r = dy[1][..., :k, :], y[1][..., :k, :]
        # The columns of a wide x beyond the first k have no say in q. They are q @ r[:, k:].
        dq = dq + q @ (r[..., k:] @ dr[..., k:].mT)
        lower = tril(r[..., :k] @ dr[..., :k].mT - dq.mT @ q)
        leading = Solve()(r[..., :k], (dq + q @ (lower + tril(lower, -1).mT)).mT).mT
        return (cat([leading, q @ dr[..., k:]], -1),)


@dataclass(frozen=True)
class SVD(Floating):
    """u, the descending s and vh, with (u * s) @ vh = x. If `complete`, u and vh are square."""

    complete: bool = False
    keeps = ("y",)

    def forward(self, x: Array) -> tuple[Array, Array, Array]:
        packed = backend.svd(x, vectors=True, complete=self.complete)
        m, n = x.shape[-2:]
        k = min(m, n)
        columns, rows = (m, n) if self.complete else (k, k)
        u, vh = _from_row(packed, k, (m, columns)), _from_row(packed, k + m * columns, (rows, n))
        return u, _real(_from_row(packed, 0, (k,))), vh

    def backward(self, dy: Factors, y: Factors, x: Tensor) -> Grads:
        k = min(x.shape[-2:])
        ds, s = dy[1].unsqueeze(-2), y[1].unsqueeze(-2)
        du, u = _leading_columns(dy[0], y[0], k)
        dv, v = _leading_columns(dy[2].mT, y[2].mT, k)
        turn_u, turn_v = u.mT @ du, v.mT @ dv
        turns = (turn_u - turn_u.mT) * s + s.mT * (turn_v - turn_v.mT)
        inner = _over(turns, _gaps(y[1]) * (s + s.mT)) + identity_like(s) * ds
        # Only the longer side has directions that its k vectors do not span.
        if x.shape[-2] > x.shape[-1]:
            return ((u @ inner + _over(du - u @ turn_u, s)) @ v.mT,)
        if x.shape[-2] < x.shape[-1]:
            return (u @ (inner @ v.mT + _over(dv - v @ turn_v, s).mT),)
        return (u @ inner @ v.mT,)


class SingularValues(Floating):
    """The s of SVD, which costs far less alone."""

    keeps = ("x",)

    def forward(self, x: Array) -> Array:
        packed = backend.svd(x, vectors=False, complete=False)
        return _real(_from_row(packed, 0, packed.shape[-1:]))

    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        u, _, vh = SVD().apply(x)
        return ((u * dy.unsqueeze(-2)) @ vh,)
