"""The discrete Fourier transform. A complex number is a last axis of two floats."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.axes import filled, positions, resized
from singa_lite.ops.indexing import Gather
from singa_lite.ops.logic import where
from singa_lite.ops.normalization import widened
from singa_lite.ops.rearranging import moveaxis
from singa_lite.ops.shapes import stack

__all__ = ["DFT", "dft"]

Complex = tuple[Tensor, Tensor]
"""The real parts and the imaginary parts."""

_LONGEST_DIRECT = 64
"""Up to this length, one matrix product is quicker than two shorter transforms."""


@dataclass(frozen=True)
class DFT(Composite, cached=True):
    """y[k] = sum over t of x[t] * exp(-2 pi i k t / length), along `axis`. See `dft`."""

    length: int | None = None
    axis: int = -2
    inverse: bool = False
    onesided: bool = False

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[-1] not in (1, 2):
            raise ShapeError(
                f"needs a last axis of 1 for real or 2 for complex, but got {x.shape}. "
                "For a real signal, pass x[..., None]."
            )
        axis = backend.normalize_axis(self.axis, x.ndim)
        if axis == x.ndim - 1:
            raise ArgumentError("needs an axis before the last, which holds a number's two parts.")
        wide = moveaxis(widened(x), axis, -2)
        length = self.length
        if length is None:
            length = 2 * x.shape[axis] - 2 if self.inverse and self.onesided else x.shape[axis]
        if length < 1:
            raise ArgumentError(f"needs a positive length, but got {length}.")
        y = (_signal if self.inverse else _spectrum)(wide, int(length), self.onesided)
        return moveaxis(y, -2, axis).astype(x.dtype)


def _spectrum(x: Tensor, length: int, onesided: bool) -> Tensor:
    """(..., n, 1 or 2) to (..., length, 2), or to its first half."""
    y = stack(_transform(*_parts(resized(x, -2, length))), -1)
    return y[..., : length // 2 + 1, :] if onesided else y


def _signal(x: Tensor, length: int, onesided: bool) -> Tensor:
    """The inverse of `_spectrum`. Swapping the two parts before and after reverses a transform."""
    if onesided:  # The missing half mirrors the given one, and so doubles its real part.
        x = resized(x, -2, length // 2 + 1)
        k = positions(length // 2 + 1, 0, 2)
        x = where((k > 0) & (2 * k < length), 2 * x, x)
    imaginary, real = _transform(*_parts(resized(x, -2, length))[::-1])
    return stack([real] if onesided else [real, imaginary], -1) / length


def _parts(x: Tensor) -> Complex:
    return x[..., 0], x[..., 1] if x.shape[-1] == 2 else filled(0, x, x.shape[:-1])


def _transform(real: Tensor, imaginary: Tensor) -> Complex:
    """The DFT of the last axis: a matrix product, after Cooley and Tukey's splitting if long."""
    batch, n = real.shape[:-1], int(real.shape[-1])
    rows = max((d for d in range(1, math.isqrt(n) + 1) if n % d == 0), default=1)
    if n <= _LONGEST_DIRECT or rows == 1:
        cos, sin = _roots(n, n, n, real)
        return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
    a, b = _transform(
        *[x.reshape(*batch, rows, n // rows).swapaxes(-1, -2) for x in (real, imaginary)]
    )
    cos, sin = _roots(n // rows, rows, n, real)
    a, b = _transform(*[x.swapaxes(-1, -2) for x in (a * cos - b * sin, a * sin + b * cos)])
    return a.swapaxes(-1, -2).reshape(*batch, n), b.swapaxes(-1, -2).reshape(*batch, n)


def _roots(rows: int, columns: int, length: int, like: Tensor) -> Complex:
    """exp(-2 pi i * row * column / length), exactly zero where it should be."""
    powers = positions(rows, 0, 2) * positions(columns, 1, 2) % length
    angles = 2 * np.pi * np.arange(length) / length
    real, imaginary = (
        Gather()(Tensor(np.where(abs(part) < 1e-14, 0, part), like.dtype), powers)
        for part in (np.cos(angles), -np.sin(angles))
    )
    return real, imaginary


def dft(
    x: ArrayLike,
    length: int | None = None,
    axis: int = -2,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    """The Fourier transform along `axis` of x, which is (..., 1) if real and (..., 2) if complex.

    The signal is cropped or padded with zeros to `length`. `onesided` keeps the first
    length // 2 + 1 frequencies, as NumPy's rfft does; with `inverse` it takes those and gives a
    real signal (..., 1), as irfft does.
    """
    return DFT(length, axis, inverse, onesided)(x)
