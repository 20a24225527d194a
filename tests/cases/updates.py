"""Filling, adding and counting by index, and spectrograms."""

import numpy as np

from singa_lite import autograd as ag
from tests.cases import Case
from tests.cases.geometry import as_pairs

MASK = np.array([True, False, False, True])
INDICES = np.array([2, 0, 2, 3, 2])


def added(x, indices, source):
    y = x.copy()
    np.add.at(y, (slice(None), indices), 0.5 * source)
    return y


def spectrogram(x, window):
    x = np.pad(x, [(0, 0), (4, 4)], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(x, 8, 1)[:, ::3]
    return as_pairs(np.fft.rfft(frames * np.pad(window, (1, 2))).swapaxes(1, 2))


CASES = [
    Case(ag.masked_fill, [(3, 4), MASK, ()], lambda x, mask, value: np.where(mask, value, x)),
    Case(
        lambda x, indices, source: ag.index_add(x, 1, indices, source, 0.5),
        [(2, 4, 3), INDICES, (2, 5, 3)],
        added,
        "index_add",
    ),
    Case(lambda x: ag.bincount(x, length=6), [INDICES], lambda x: np.bincount(x, None, 6), "bins"),
    Case(lambda *xs: ag.bincount(*xs, length=4), [INDICES, (5,)], np.bincount, "weighted bins"),
    Case(lambda x, window: ag.stft(x, 8, 3, 5, window), [(2, 19), (5,)], spectrogram, "stft"),
]
