"""Operators that repeat a tensor, or move blocks of it between axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from singa_lite import backend
from singa_lite.backend import Shape
from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.searching import repeated_positions

__all__ = [
    "DepthToSpace", "SpaceToDepth", "Tile", "depth_to_space", "expand", "repeat", "space_to_depth",
    "tile",
]  # fmt: skip


@dataclass(frozen=True)
class Tile(Composite, cached=True):
    """x repeated whole, `repeats[i]` times along axis i."""

    repeats: Shape
    size_fields = ("repeats",)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.repeats) != x.ndim or any(count < 0 for count in self.repeats):
            raise ShapeError(f"needs a count of 0 or more for each axis of {x.shape}.")
        pairs = list(zip(self.repeats, x.shape))
        spread = x.reshape([n for _, size in pairs for n in (1, size)])
        repeated = spread.broadcast_to([n for pair in pairs for n in pair])
        return repeated.reshape([count * size for count, size in pairs])


@dataclass(frozen=True)
class Blocks(Composite):
    """In the deep form, `mode` "DCR" has the block's position before the channel, "CRD" after."""

    blocksize: int
    mode: str = "DCR"

    def check(self, x: Tensor, multiples: Shape) -> None:
        if self.blocksize < 1 or self.mode not in ("DCR", "CRD"):
            raise ArgumentError("needs a positive blocksize, and a mode of 'DCR' or 'CRD'.")
        if x.ndim != 4 or any(n % m for n, m in zip(x.shape[1:], multiples)):
            raise ShapeError(f"needs (N, C, H, W) in multiples of {multiples}, but got {x.shape}.")


class DepthToSpace(Blocks, cached=True):
    """(N, C * b * b, H, W) to (N, C, H * b, W * b). PyTorch's pixel shuffle is mode "CRD"."""

    def forward(self, x: Tensor) -> Tensor:
        b = self.blocksize
        self.check(x, (b * b, 1, 1))
        n, depth, h, w = x.shape
        c = depth // (b * b)
        if self.mode == "DCR":
            blocks = x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
        else:
            blocks = x.reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
        return blocks.reshape(n, c, h * b, w * b)


class SpaceToDepth(Blocks, cached=True):
    """(N, C, H * b, W * b) to (N, C * b * b, H, W)."""

    def forward(self, x: Tensor) -> Tensor:
        b = self.blocksize
        self.check(x, (1, b, b))
        (n, c), h, w = x.shape[:2], x.shape[2] // b, x.shape[3] // b
        order = (0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return x.reshape(n, c, h, b, w, b).transpose(order).reshape(n, c * b * b, h, w)


def tile(x: Any, repeats: int | Sequence[int]) -> Tensor:
    """NumPy's `tile`: x repeated whole, with `repeats` aligned to the last axes."""
    x, counts = as_tensor(x), sizes_of([repeats])
    x = x.unsqueeze(range(len(counts) - x.ndim)) if len(counts) > x.ndim else x
    return Tile((1,) * (x.ndim - len(counts)) + counts)(x)


def repeat(x: Tensor, repeats: int | Sequence[int] | Tensor, axis: int | None = None) -> Tensor:
    """NumPy's `repeat`: each element `repeats` times along `axis`, or flattened for None.

    `repeats` may also hold a count for each element.
    """
    x = as_tensor(x).flatten() if axis is None else as_tensor(x)
    axis = backend.normalize_axis(axis or 0, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not isinstance(repeats, int | np.integer | backend.Size):
        return x.take(repeated_positions(as_tensor(repeats), length), axis)
    repeated = x.unsqueeze(axis + 1).broadcast_to(*before, length, repeats, *after)
    return repeated.reshape(*before, length * repeats, *after)


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """x broadcast against `shape`, in which 1 or -1 keeps a size."""
    x, sizes = as_tensor(x), sizes_of([shape])
    have, want = ((1,) * (max(x.ndim, len(sizes)) - len(s)) + s for s in (x.shape, sizes))
    return x.broadcast_to([n if type(m) is int and abs(m) == 1 else m for n, m in zip(have, want)])


def depth_to_space(x: Any, blocksize: int, mode: str = "DCR") -> Tensor:
    """(N, C * b * b, H, W) to (N, C, H * b, W * b)."""
    return DepthToSpace(blocksize, mode)(x)


def space_to_depth(x: Any, blocksize: int, mode: str = "DCR") -> Tensor:
    """(N, C, H * b, W * b) to (N, C * b * b, H, W)."""
    return SpaceToDepth(blocksize, mode)(x)
