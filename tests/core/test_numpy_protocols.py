"""A NumPy function keeps a tensor's gradient, or refuses it."""

import numpy as np
import pytest

from singa_lite import Tensor, autograd
from singa_lite.core.numpy_protocols import EQUIVALENTS
from singa_lite.errors import GradientError
from tests.checks import assert_close, check_gradient

X = np.random.default_rng(0).standard_normal((2, 3, 4))
SEQUENCES = np.concatenate, np.stack, np.hstack, np.vstack
ARGUMENTS = {
    np.split: ([1, 1, 3], -1), np.array_split: (2, 1), np.reshape: ((4, -1),), np.swapaxes: (0, 2),
    np.moveaxis: (0, -1), np.expand_dims: (1,), np.broadcast_to: ((2, 2, 3, 4),),
    np.tile: ((2, 1, 1, 2),), np.repeat: (2, 1), np.take: ([0, 2], 1), np.clip: (-0.5, None),
    np.dot: (X.swapaxes(1, 2),), np.outer: (X[0, 0],), np.mean: (1,), np.std: ((0, 2),),
}  # fmt: skip


def called(function, x):
    if function in SEQUENCES:
        return function([x, X, x * 2])
    if function is np.where:
        return np.where(X > 0, x, 1.5)
    if function is np.einsum:
        return np.einsum("abc,abd->cd", x, x)
    return function(x, *ARGUMENTS.get(function, ()))


@pytest.mark.parametrize("function", EQUIVALENTS, ids=lambda function: function.__name__)
def test_an_equivalent_has_numpys_values_and_a_gradient(function):
    x = Tensor(X, requires_grad=True)
    assert_close(called(function, x), called(function, X))
    assert_close(called(function, x.detach()), called(function, X))
    check_gradient(lambda x: called(function, x), [x])


@pytest.mark.parametrize(
    "call", [np.median, np.fft.rfft, lambda x: np.pad(x, 1), lambda x: np.sum(x, dtype="f")]
)
def test_any_other_function_refuses_to_drop_a_gradient(call):
    x = Tensor(X, requires_grad=True)
    with pytest.raises(GradientError, match="would drop this tensor's gradient"):
        call(x)
    with autograd.no_grad():
        np.testing.assert_array_equal(call(x), call(X))


def test_results_that_have_no_gradient_anyway_are_numpys():
    x = Tensor(X, requires_grad=True)
    assert np.argmax(x) == np.argmax(X) and np.allclose(x, X) and np.shape(x) == X.shape
    assert not np.zeros_like(x).any()
    assert type(np.concatenate([x.detach()] * 2)) is np.ndarray
