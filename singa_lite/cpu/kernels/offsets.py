"""Tables of the offsets of an array's elements, through which products walk several axes as one.

For fixed sizes a table is a constant. Otherwise each run fills it, which takes far less time than
any product that reads it.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from operator import mul

import numpy as np

from singa_lite.backend.sizes import Dim, Size
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.buffers import Buffer
from singa_lite.cpu.language.expressions import Expr
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.runtime.launch import Launch, Steps
from singa_lite.cpu.runtime.views import Dims, Lattice, Storage, View, coalesce
from singa_lite.dtypes import int64


def offsets(view: View, axes: Iterable[int]) -> View:
    """The offset of every position along `axes`, in row-major order."""
    (part,) = coalesce([view], axes)
    return _table(Lattice(part.shape, part.strides))


@lru_cache(maxsize=512)  # Equal tables are one storage, and so are stored or filled once.
def _table(lattice: Lattice) -> View:
    if any(isinstance(n, Size) for n in lattice.shape + lattice.strides):
        table = View.new([View.new(lattice.shape, int64).size], int64)
        table.storage.lattice = lattice
        return table
    listed = np.zeros(1, int64)
    for n, stride in zip(*lattice):
        listed = np.add.outer(listed, np.arange(int(n)) * int(stride)).ravel()
    return View.constant(listed)


def with_tables_filled(steps: Steps) -> Steps:
    """`steps`, with a launch that fills each varying table ahead of its first reader."""
    filled: set[Storage] = set()
    result: Steps = []
    for step in steps:
        for view in step.views():
            if (lattice := view.storage.lattice) is not None and view.storage not in filled:
                filled.add(view.storage)
                dense = View.new(lattice.shape, int64)
                filling = ramp(view.strided(dense.shape, dense.strides), 0, lattice.strides)
                result += [replace(launch, label="offsets") for launch in filling]
        result.append(step)
    return result


def _ramp(k: Kernel, y: Buffer, base: Expr, slopes: list[Expr], *, lanes: int) -> None:
    for outer, first, last in k.runs():
        start = sum(map(mul, outer, slopes), base)
        for at in k.vectors(first, last, lanes):
            y[*outer, at] = ((k.lane_numbers(lanes) + at.start) * slopes[-1] + start).astype(
                y.dtype
            )


def ramp(y: View, base: Dim, slopes: Dims) -> list[Launch]:
    """y[i, j, ...] = base + i * slopes[0] + j * slopes[1] + ..."""
    settings = {"lanes": targets.current().lanes(int64)}
    return [Launch(_ramp, y.shape, [y, base, slopes], settings, y.size // 4)]
