"""Fourier transforms. A complex number is a last axis of two floats."""

import math

import numpy as np

from onnx_io.errors import ModelError
from onnx_io.limits import check_size
from onnx_io.operators.axes import filled, moved_axis, resized
from onnx_io.table import Node, number, reads
from singa_lite import Tensor, backend, dtypes
from singa_lite import autograd as ag

Complex = tuple[Tensor, Tensor]

_LONGEST_DIRECT = 64


def _roots(rows: int, columns: int, length: int, like: Tensor) -> Complex:
    """exp(-2 pi i * row * column / length), exactly zero where it should be."""
    check_size((rows, columns), dtypes.float64)
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    parts = np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)
    real, imaginary = (Tensor(np.where(abs(p) < 1e-14, 0, p), like.dtype) for p in parts)
    return real, imaginary


def _transform(real: Tensor, imaginary: Tensor) -> Complex:
    """The DFT of the last axis: a matrix product, after Cooley and Tukey's splitting if long."""
    *batch, n = real.shape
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


def _parts(x: Tensor) -> Complex:
    if not dtypes.is_float(x.dtype):
        raise ModelError(f"It needs floats, but got {x.dtype}.")
    if x.shape[-1] not in (1, 2):
        raise ModelError(f"It needs a last axis of 1 for real or 2 for complex, but got {x.shape}.")
    x = x.astype(dtypes.promote(x.dtype, dtypes.float32))
    return x[..., 0], x[..., 1] if x.shape[-1] == 2 else filled(0, x, x.shape[:-1])


def _spectrum(x: Tensor, onesided: bool) -> Tensor:
    """(..., n, 1 or 2) to (..., n, 2), or to its first half."""
    y = ag.stack(_transform(*_parts(x)), -1).astype(x.dtype)
    return y[..., : x.shape[-2] // 2 + 1, :] if onesided else y


def _signal(x: Tensor, length: int, onesided: bool) -> Tensor:
    """The inverse of `_spectrum`. Swapping the two parts conjugates the transform."""
    if onesided:  # The missing half mirrors the given one, and so doubles its real part.
        mirrored = np.array([1 + (0 < 2 * k < length) for k in range(length // 2 + 1)])
        x = resized(x, -2, len(mirrored)) * mirrored[:, None]
    imaginary, real = _transform(*_parts(resized(x, -2, length))[::-1])
    return (ag.stack([real] if onesided else [real, imaginary], -1) / length).astype(x.dtype)


@reads("DFT")
def read_dft(
    node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None
) -> Tensor:
    along = backend.normalize_axis(number(axis, -2) if node.opset >= 20 else node["axis"], x.ndim)
    x, onesided = moved_axis(x, along, -2), node["onesided"]
    n = number(length, 2 * x.shape[-2] - 2 if node["inverse"] and onesided else x.shape[-2])
    check_size((*x.shape[:-2], n), dtypes.float64)
    y = _signal(x, n, onesided) if node["inverse"] else _spectrum(resized(x, -2, n), onesided)
    return moved_axis(y, -2, along)


@reads("STFT")
def read_stft(
    node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    x = x.unsqueeze(2) if x.ndim == 2 else x  # PyTorch leaves that axis out for a real signal.
    n = number(length, x.shape[1] if window is None else window.size)
    frames = ag.Unfold(backend.Window((n,), (number(step),), (1,), (0, 0)))(x.swapaxes(1, 2))
    frames = frames if window is None else frames * window
    return _spectrum(moved_axis(frames, 1, -1), node["onesided"])
