import numpy as np
import pytest

from singa_lite import autograd as ag
from singa_lite.errors import ShapeError
from tests.checks import assert_close

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 1000), {"n_fft": 400, "hop_length": 160}),
        ((50,), {"n_fft": 16, "center": False, "normalized": True}),
        ((1, 50), {"n_fft": 15, "win_length": 8, "onesided": False, "pad_mode": "constant"}),
    ],
)
def test_stft_is_pytorchs(shape, settings):
    x = np.random.default_rng(0).standard_normal(shape, "f")
    length = settings.get("win_length", settings["n_fft"])
    window = torch.hann_window(length)
    want = torch.stft(torch.tensor(x), window=window, return_complex=True, **settings)
    assert_close(ag.stft(x, window=ag.hann_window(length), **settings), torch.view_as_real(want))


@pytest.mark.parametrize("length", [0, 1, 2, 7])
@pytest.mark.parametrize("periodic", [False, True])
def test_hann_window_is_pytorchs(length, periodic):
    assert_close(ag.hann_window(length, periodic), torch.hann_window(length, periodic))


def test_a_signal_must_fill_a_frame():
    with pytest.raises(ShapeError, match="fills a frame"):
        ag.stft(np.zeros(7, "f"), 8, center=False)
