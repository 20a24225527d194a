import numpy as np
import pytest

import onnx_io
from singa_lite import Tensor, jit
from singa_lite import autograd as ag
from singa_lite.errors import BoundsError, DTypeError, ShapeError, SingaError
from tests.checks import assert_close

torch = pytest.importorskip("torch")
X = np.arange(12, dtype="f").reshape(3, 4)


@pytest.mark.parametrize(("x", "value"), [(X, -np.inf), (X.astype(int), 7.0), (X > 4, 0)])
def test_masked_fill_keeps_the_dtype(x, value):
    mask = np.array([[True], [False], [True]])
    got, want = (
        Tensor(x).masked_fill(mask, value),
        torch.tensor(x).masked_fill(torch.tensor(mask), value),
    )
    np.testing.assert_array_equal(got.numpy(), want.numpy(), strict=True)


def test_index_add_is_pytorchs():
    indices, source = np.array([3, 3, 0]), X[:, :3]
    want = torch.tensor(X).index_add(-1, torch.tensor(indices), torch.tensor(source), alpha=2)
    assert_close(Tensor(X).index_add(-1, indices, source, alpha=2), want)


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_bincount_finds_its_length_on_every_call(wrap):
    count = wrap(lambda x: ag.bincount(x, minlength=3))
    for values in [1, 1, 0], [5, 1, 5], [0, 0, 0], [9, 2, 2], []:
        x = np.array(values, "i")
        assert_close(count(Tensor(x)), torch.bincount(torch.tensor(x), minlength=3))


def test_a_length_from_the_data_is_not_baked_into_a_file():
    with pytest.raises(SingaError):
        onnx_io.to_onnx(ag.bincount, [Tensor([1, 4])])


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (DTypeError, lambda: ag.masked_fill(X, X, 0)),
        (DTypeError, lambda: ag.masked_fill(X.astype(int), X > 0, -np.inf)),
        (DTypeError, lambda: ag.index_add(X.astype(int), 0, [0, 1, 2], X)),
        (BoundsError, lambda: ag.index_add(X, 0, [0, 1, 3], X)),
        (ShapeError, lambda: ag.index_add(X, 0, [0, 1], X)),
        (BoundsError, lambda: ag.bincount([1, -1])),
        (BoundsError, lambda: ag.bincount([1, 4], length=4)),
        (DTypeError, lambda: ag.bincount([0.5])),
        (ShapeError, lambda: ag.bincount([1, 2], [1.0])),
    ],
)
def test_bad_arguments_are_refused(error, call):
    with pytest.raises(error):
        call()
