"""The standard's linear algebra extension."""

from singa_lite import autograd as ag
from singa_lite.array_api import statistics
from singa_lite.core.tensor import Axes, Tensor
from singa_lite.dtypes import DType
from singa_lite.ops.contractions import AxisPairs
from singa_lite.ops.linalg import Eigen, QRFactors, SignAndLog, SVDFactors

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    return ag.cholesky(x, upper)


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    return ag.cross(x1, x2, axis)


def det(x: Tensor, /) -> Tensor:
    return ag.det(x)


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    return ag.diagonal(x, offset)


def eig(x: Tensor, /) -> Eigen:
    return ag.eig(x)


def eigh(x: Tensor, /) -> Eigen:
    return ag.eigh(x)


def eigvals(x: Tensor, /) -> Tensor:
    return ag.eig(x).eigenvalues


def eigvalsh(x: Tensor, /) -> Tensor:
    return ag.eigh(x).eigenvalues


def inv(x: Tensor, /) -> Tensor:
    return ag.inv(x)


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    return ag.matmul(x1, x2)


def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    return ag.matrix_norm(x, keepdims, ord)


def matrix_power(x: Tensor, n: int, /) -> Tensor:
    return ag.matrix_power(x, n)


def matrix_rank(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    return ag.matrix_rank(x, rtol)


def matrix_transpose(x: Tensor, /) -> Tensor:
    return x.mT


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    return ag.outer(x1, x2)


def pinv(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    return ag.pinv(x, rtol)


def qr(x: Tensor, /, *, mode: str = "reduced") -> QRFactors:
    return ag.qr(x, mode)


def slogdet(x: Tensor, /) -> SignAndLog:
    return ag.slogdet(x)


def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    return ag.solve(x1, x2)


def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVDFactors:
    return ag.svd(x, full_matrices)


def svdvals(x: Tensor, /) -> Tensor:
    return ag.svdvals(x)


def tensordot(x1: Tensor, x2: Tensor, /, *, axes: AxisPairs = 2) -> Tensor:
    return ag.tensordot(x1, x2, axes)


def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    return statistics.sum(ag.diagonal(x, offset), axis=-1, dtype=dtype)


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    return ag.vecdot(x1, x2, axis)


def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    return ag.vector_norm(x, axis, keepdims, ord)
