"""Kernels whose positions come from data. Each checks them before it touches memory."""

from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.buffers import Buffer
from singa_lite.cpu.language.expressions import Expr
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.varying import ceil_div
from singa_lite.cpu.runtime.views import View, is_long
from singa_lite.dtypes import int64

_COLUMNS = 256


def _checked(k: Kernel, index: Expr, low: Expr, high: Expr) -> Expr:
    signed, index = index.dtype.kind == "i", index.astype(int64)
    k.fail_if((index < (low if signed else k.max(low, 0))) | (index >= high))
    return k.where(index < 0, index + high, index)


def _check(k: Kernel, holds: Buffer) -> None:
    for (i,) in k.parallel():
        k.fail_if(~holds[i])


def _take(k: Kernel, x: Buffer, indices: Buffer, y: Buffer, *, lanes: int) -> None:
    for outer, i in k.parallel():
        row = _checked(k, indices[i], -x.shape[1], x.shape[1])
        for at in k.vectors(0, x.shape[2], lanes):
            y[outer, i, at] = x[outer, row, at]


def _scatter(
    k: Kernel, y: Buffer, indices: Buffer, updates: Buffer, *, lanes: int, add: bool
) -> None:
    """Indices may repeat, so threads share out the other axes."""
    for (outer,), first, last in k.runs():
        for i in k.range(indices.shape[0]):
            row = y.at(outer, _checked(k, indices[i], -y.shape[1], y.shape[1]))
            for at in k.vectors(first * _COLUMNS, k.min(last * _COLUMNS, y.shape[2]), lanes):
                row[at] = row[at] + updates[outer, i, at] if add else updates[outer, i, at]


def check(holds: View) -> list[Launch]:
    """Fails unless all of the 1-D `holds` is true."""
    return [Launch(_check, holds.shape, [holds], {}, holds.size)]


def _lanes(x: View) -> int:
    return targets.current().lanes(x.dtype) if is_long(x.shape[2]) else 1


def take(x: View, indices: View, y: View) -> list[Launch]:
    """y[:, i, :] = x[:, indices[i], :]."""
    settings = {"lanes": _lanes(x)}
    return [Launch(_take, y.shape[:2], [x, indices, y], settings, 4 * y.size // _lanes(x))]


def scatter(y: View, indices: View, updates: View, add: bool) -> list[Launch]:
    """y[:, indices[i], :] = updates[:, i, :], or with `add` +=."""
    grid, settings = (y.shape[0], ceil_div(y.shape[2], _COLUMNS)), {"lanes": _lanes(y), "add": add}
    return [Launch(_scatter, grid, [y, indices, updates], settings, 6 * updates.size // _lanes(y))]
