"""A NumPy function keeps a tensor's gradient, or refuses it."""

import numpy as np
import pytest

import onnx_io
from singa_lite import Tensor, autograd
from singa_lite.core.numpy_protocols import EQUIVALENTS
from singa_lite.errors import GradientError
from tests.checks import as_list, assert_close, check_gradient, run_in_onnxruntime

X = np.random.default_rng(0).standard_normal((2, 3, 4))
UFUNCS = [f for f in EQUIVALENTS if isinstance(f, np.ufunc)]
FUNCTIONS = [f for f in EQUIVALENTS if f not in UFUNCS]
SEQUENCES = np.concatenate, np.stack, np.hstack, np.vstack
ARGUMENTS = {
    np.split: ([1, 1, 3], -1), np.array_split: (2, 1), np.reshape: ((4, -1),), np.swapaxes: (0, 2),
    np.moveaxis: (0, -1), np.expand_dims: (1,), np.broadcast_to: ((2, 2, 3, 4),),
    np.tile: ((2, 1, 1, 2),), np.repeat: (2, 1), np.take: ([0, 2], 1), np.clip: (-0.5, None),
    np.dot: (X.swapaxes(1, 2),), np.outer: (X[0, 0],), np.mean: (1,), np.std: ((0, 2),),
    np.roll: (2, 1), np.take_along_axis: (X.argsort(1), 1), np.tensordot: (X, ([0, 2], [0, 2])),
    np.broadcast_arrays: (X[0],), np.linalg.matrix_power: (-3,), np.linalg.solve: (X,),
    np.linalg.cross: (X[..., 1:],), np.linalg.norm: ("nuc", (2, 0), True), np.meshgrid: (X[0, 0],),
}  # fmt: skip


def called(function, x):
    if function in SEQUENCES:
        return function([x, X, x * 2])
    if function is np.where:
        return np.where(X > 0, x, 1.5)
    if function is np.einsum:
        return np.einsum("abc,abd->cd", x, x)
    if function.__module__ == "numpy.linalg":
        x = x @ x.mT
    return function(x, *ARGUMENTS.get(function, ()))


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_an_equivalent_has_numpys_values_and_a_gradient(function):
    x = Tensor(X, requires_grad=True)
    assert_close(called(function, x), called(function, X))
    assert all(type(y) is Tensor for y in as_list(called(function, x.detach())))
    if function is not np.imag:
        check_gradient(lambda x: called(function, x), [x])


@pytest.mark.parametrize(
    "call",
    [
        np.median,
        np.fft.rfft,
        np.cbrt,
        np.add.reduce,
        lambda x: np.pad(x, 1),
        lambda x: np.sum(x, dtype="f"),
    ],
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


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_a_ufunc_gives_numpys_values_as_a_tensor(ufunc):
    a = X[0, :, :3] if any("d" in types[0] for types in ufunc.types) else np.arange(3)
    arrays = [a, a[::-1]][: ufunc.nin]
    with np.errstate(invalid="ignore"):
        want = ufunc(*arrays)
    got = ufunc(*arrays[:-1], Tensor(arrays[-1]))
    assert type(got) is Tensor and got.dtype == want.dtype
    assert_close(got, want)


def test_numpy_on_the_left_of_an_operator_keeps_the_dtype_and_the_gradient():
    x = Tensor([0.1, 2.0], requires_grad=True)
    y = np.ones(2, np.float32) * x + np.float64(2) * x + np.int64(2) ** x
    assert y.dtype == np.float32 and (np.float64(0.1) == x).tolist() == [True, False]
    assert_close(autograd.grad(y.sum(), [x]), 3 + np.log(2) * 2 ** x.numpy())


def test_a_ufunc_never_writes_what_it_would_lose():
    x, total = Tensor([1.0, 2.0], requires_grad=True), np.zeros(2)
    with pytest.raises(GradientError):
        total += x
    with pytest.raises(GradientError):
        np.add.at(total, [0, 0], x)
    with pytest.raises(TypeError, match="cannot write to a Tensor"):
        np.exp(total, out=x.detach())
    total += x.detach()
    assert total.tolist() == [1, 2]


def test_rounding_leaves_integers_exact():
    assert np.floor(Tensor([2**40 + 1])).tolist() == [2**40 + 1]


def test_numpy_code_exports():
    def softplus(x):
        return np.mean(np.log1p(np.exp(np.concatenate([x, -x]))), axis=1)

    proto = onnx_io.to_onnx(softplus, [Tensor(X)])
    assert_close(run_in_onnxruntime(proto, [2 * X]), softplus(2 * X))


def test_a_list_of_tensors_does_not_lose_its_gradient_silently():
    x = Tensor([1.0, 2.0], requires_grad=True)
    with pytest.warns(UserWarning, match="drops their gradient"):
        np.sum([x, x])
    assert np.sum([x.detach(), x.detach()]) == np.array([x, x]).sum() == 6
