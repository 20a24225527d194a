"""The short-time Fourier transform. As in `dft`, a complex number is a last axis of two floats."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from singa_lite import dtypes
from singa_lite.backend import Window
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.axes import padded
from singa_lite.ops.fourier import dft
from singa_lite.ops.padding import PadMode, pad
from singa_lite.ops.pooling import Unfold
from singa_lite.ops.rearranging import moveaxis

__all__ = ["hann_window", "stft"]


def hann_window(length: int, periodic: bool = True, dtype: DTypeLike = dtypes.float32) -> Tensor:
    """The raised cosine that `stft` usually takes. Unless `periodic`, it ends in a zero too."""
    return Tensor(
        np.hanning(length + 1)[:-1] if periodic and length > 1 else np.hanning(length), dtype
    )


def frame_spectra(
    x: Tensor, frame_length: int, hop_length: int, window: Tensor | None, onesided: bool
) -> Tensor:
    """Signals (batch, time, 1 or 2) to the spectra (batch, frames, frequencies, 2)."""
    frames = Unfold(Window((frame_length,), (hop_length,), (1,), (0, 0)))(x.swapaxes(1, 2))
    frames = frames if window is None else frames * window
    return dft(moveaxis(frames, 1, -1), onesided=onesided)


def stft(
    x: ArrayLike,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ArrayLike | None = None,
    center: bool = True,
    pad_mode: PadMode = "reflect",
    normalized: bool = False,
    onesided: bool = True,
) -> Tensor:
    """Real signals (..., time) to the spectra of their frames, (..., frequencies, frames, 2).

    A frame of `n_fft` samples starts every `hop_length`, by default n_fft // 4. It is multiplied by
    `window`, which has `win_length` elements and lies in the frame's middle. `center` pads the
    signal by half a frame at each end. `normalized` divides by sqrt(n_fft), and `onesided` keeps
    the first n_fft // 2 + 1 frequencies.
    """
    x = as_tensor(x)
    hop_length = n_fft // 4 if hop_length is None else hop_length
    win_length = n_fft if win_length is None else win_length
    if hop_length < 1 or not 0 < win_length <= n_fft:
        raise ArgumentError(
            f"stft needs a positive hop_length, and a win_length from 1 to n_fft={n_fft}, but got "
            f"{hop_length} and {win_length}."
        )
    taper = as_tensor(np.ones(win_length) if window is None else window).astype(x.dtype)
    if taper.shape != (win_length,):
        raise ShapeError(f"stft needs a window of win_length={win_length}, but got {taper.shape}.")
    margin = n_fft // 2 if center else 0
    if not x.ndim or x.shape[-1] + 2 * margin < n_fft:
        raise ShapeError(f"stft needs (..., time) that fills a frame of {n_fft}, not {x.shape}.")
    signals = x.reshape(math.prod(x.shape[:-1]), x.shape[-1], 1)
    signals = pad(signals, pad_mode, (0, margin, 0) * 2) if center else signals
    before = (n_fft - win_length) // 2
    taper = padded(taper, 0, before, n_fft - win_length - before)
    spectra = frame_spectra(signals, n_fft, hop_length, taper, onesided).swapaxes(1, 2)
    spectra = spectra / math.sqrt(n_fft) if normalized else spectra
    return spectra.reshape(*x.shape[:-1], *spectra.shape[1:])
