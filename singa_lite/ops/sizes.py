"""Operators between sizes and tensors. In graph mode and in an exported file, sizes stay free."""

from dataclasses import dataclass

import numpy as np

from singa_lite import backend
from singa_lite.backend import Array
from singa_lite.core.operator import Builtin
from singa_lite.dtypes import int64
from singa_lite.errors import ArgumentError

__all__ = ["Arange", "ShapeOf"]


class ShapeOf(Builtin):
    """x's shape, as a 1-D int64 tensor."""

    def forward(self, x: Array) -> Array:
        if not backend.varies(x.shape):
            return np.array(x.shape, int64)
        sizes = [backend.reshape(backend.scalar(n, int64), shape=(1,)) for n in x.shape]
        return backend.concatenate(*sizes, axis=0)


@dataclass(frozen=True)
class Arange(Builtin):
    """The int64 values of `range(start, limit, delta)`."""

    start: int
    limit: int
    delta: int = 1
    size_fields = ("start", "limit")

    def forward(self) -> Array:
        if not (delta := int(self.delta)):
            raise ArgumentError("needs a step other than 0.")
        y = backend.iota(length=backend.count_of(self.start, self.limit, delta), dtype=int64)
        y = y if delta == 1 else backend.multiply(y, delta)
        return y if backend.same(self.start, 0) else backend.add(y, self.start)
