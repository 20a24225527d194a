"""Pooling to a given size. Of m windows over n cells, the i-th covers i n / m to (i + 1) n / m."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import ShapeError
from singa_lite.ops.arithmetic import minimum
from singa_lite.ops.indexing import Gather
from singa_lite.ops.logic import where
from singa_lite.ops.pooling import GlobalAveragePool
from singa_lite.ops.sizes import Arange

__all__ = ["adaptive_avg_pool", "adaptive_max_pool"]

OutputSize = int | Sequence[int | None]


def adaptive_avg_pool(x: Any, output_size: OutputSize) -> Tensor:
    """(N, C, *size) to (N, C, *output_size) by means. None keeps an axis as it is."""
    return _pooled(as_tensor(x), output_size, is_max=False)


def adaptive_max_pool(x: Any, output_size: OutputSize) -> Tensor:
    """(N, C, *size) to (N, C, *output_size) by maxima. None keeps an axis as it is."""
    return _pooled(as_tensor(x), output_size, is_max=True)


def _pooled(x: Tensor, output_size: OutputSize, is_max: bool) -> Tensor:
    sizes = list(output_size) if isinstance(output_size, Iterable) else [output_size] * (x.ndim - 2)
    if x.ndim < 3 or len(sizes) != x.ndim - 2 or any(m is not None and m < 1 for m in sizes):
        raise ShapeError(
            f"Adaptive pooling needs a positive size for each axis of {x.shape} after batch and "
            f"channels, but got {output_size}."
        )
    if all(m == 1 for m in sizes):
        return x.max(range(2, x.ndim), keepdims=True) if is_max else GlobalAveragePool()(x)
    return _AdaptivePool(tuple(sizes), is_max)(x)


@dataclass(frozen=True)
class _AdaptivePool(Composite, cached=True):
    sizes: tuple[int | None, ...]
    is_max: bool

    def forward(self, x: Tensor) -> Tensor:
        for axis, m in enumerate(self.sizes, 2):
            x = x if m is None else _pooled_along(x, axis, m, self.is_max)
        return x


def _pooled_along(x: Tensor, axis: int, m: int, is_max: bool) -> Tensor:
    n = x.shape[axis]
    if type(n) is int and n % m == 0:  # Not for a Size, which next time may not divide.
        windows = x.reshape(*x.shape[:axis], m, n // m, *x.shape[axis + 1 :])
        return windows.max(axis + 1) if is_max else windows.mean(axis + 1)
    i = Arange(0, m)().unsqueeze(1)
    start, last = i * n // m, ((i + 1) * n - 1) // m
    taps = start + Arange(0, n // m + 2)()
    windows = Gather(axis)(x, minimum(taps, last))
    if is_max:
        return windows.max(axis + 1)
    inside = (taps <= last).reshape(*taps.shape, *[1] * (x.ndim - axis - 1))
    return where(inside, windows, 0).sum(axis + 1) / inside.sum(1)
