"""Linear algebra."""

from onnx_io.builder import Builder
from onnx_io.table import Node, reads, writes
from singa_lite import Tensor, backend, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.axes import filled, positions
from singa_lite.ops.factorizations import identity_like


@reads("Det")
def read_det(node: Node, x: Tensor) -> Tensor:
    return ag.det(x)


@writes(ag.Det, since=11)
def write_det(builder: Builder, op: ag.Det, x: str) -> str | None:
    runs_in_onnxruntime = builder.dtype(x) == dtypes.float32
    return builder.node("Det", x) if runs_in_onnxruntime else None


# ONNX has no other linear algebra. Direct methods are written out, one step for each column, so
# the size of the matrices is fixed in the file. Eigenvalues and singular values have none.


@writes(ag.Solve, since=11)
def write_solve(builder: Builder, op: ag.Solve, *inputs: str) -> str:
    a, b = builder.inputs
    batch = backend.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    augmented = ag.cat([x.broadcast_to((*batch, *x.shape[-2:])) for x in (a, b)], -1)
    return builder.name_of(_eliminated(augmented)[0][..., a.shape[-1] :])


@writes(ag.SLogDet, since=11)
def write_slogdet(builder: Builder, op: ag.SLogDet, x: str) -> list[str]:
    pivots = _eliminated(builder.inputs[0])[1]
    return [builder.name_of(y) for y in (ag.sign(pivots).prod(-1), abs(pivots).log().sum(-1))]


def _eliminated(x: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan elimination: the reduced x, and pivots whose product is the determinant."""
    n = int(x.shape[-2])
    rows, pivots = positions(n, 0, 2), [filled(1, x, (*x.shape[:-2], 1))]
    for i in range(n):
        chosen = i + abs(x[..., i:, i : i + 1]).argmax(-2, keepdims=True)
        row = ag.take_along_axis(x, chosen, -2)
        x = ag.where(rows == chosen, x[..., i : i + 1, :], x)
        pivot = row[..., i : i + 1]
        pivots.append(ag.where(chosen == i, pivot, -pivot).squeeze(-1))
        row = row / pivot
        x = ag.where(rows == i, row, x - x[..., i : i + 1] * ag.where(pivot == 0, 0, row))
    return x, ag.cat(pivots, -1)


@writes(ag.Cholesky)
def write_cholesky(builder: Builder, op: ag.Cholesky, name: str) -> str:
    [x] = builder.inputs
    n = int(x.shape[-1])
    columns = []
    for i in range(n):
        column = x[..., i : i + 1] / x[..., i : i + 1, i : i + 1].sqrt()
        columns.append(ag.where(positions(n, 0, 2) >= i, column, 0))
        x = x - columns[-1] * columns[-1].mT
    return builder.name_of(ag.cat(columns, -1))


@writes(ag.QR)
def write_qr(builder: Builder, op: ag.QR, name: str) -> list[str]:
    """Householder reflections, with LAPACK's choice of signs."""
    [r] = builder.inputs
    m, n = map(int, r.shape[-2:])
    rows = positions(m, 0, 2)
    q = identity_like(r.mT).broadcast_to((*r.shape[:-1], m))
    for i in range(min(m - 1, n)):
        head, below = r[..., i : i + 1, i : i + 1], ag.where(rows > i, r[..., i : i + 1], 0)
        rest = ag.vector_norm(below, -2, keepdims=True)
        normal = ag.where(rows == i, head + ag.copysign(ag.hypot(head, rest), head), below)
        normal = ag.where(rest == 0, 0, normal / ag.vector_norm(normal, -2, keepdims=True))
        q, r = q - 2 * (q @ normal) @ normal.mT, r - 2 * normal @ (normal.mT @ r)
    k = m if op.complete else min(m, n)
    return [builder.name_of(y) for y in (q[..., :k], ag.triu(r[..., :k, :]))]
