"""`+=` and item assignment on the tape, against PyTorch."""

import numpy as np
import onnxruntime
import pytest
import torch

import onnx_io
from singa_lite import Parameter, Tensor, autograd, jit, layer, tensor, vmap
from singa_lite.core.transaction import transaction
from singa_lite.errors import GradientError
from tests.checks import assert_close

X = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)


def terms(x, zeros):
    loss = (x * x).sum()
    loss += 3 * x[0, 1]
    loss /= 2
    return loss


def rows(x, zeros):
    out = zeros((2, 3))
    for i in range(3):
        out[i % 2] += x[i] * x[0]
    return out


def through_views(x, zeros):
    h = x * 2
    flat, before = h.reshape(-1), h + 1
    h += x.tanh()
    flat[2:5] *= 3
    h.T[0] -= x[1]
    return h * before


def overwritten(x, zeros):
    h = x + 1
    h[0] = 0
    h[[2, 1], [0, 1]] += x[0, :2]
    h.detach()[2, 2] = 5
    return h * h


FUNCTIONS = [terms, rows, through_views, overwritten]


@pytest.mark.parametrize("mode", [lambda f: f, jit], ids=["eager", "graph"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_value_and_gradient(function, mode):
    theirs = torch.tensor(X, requires_grad=True)
    want = function(theirs, torch.zeros)
    want.sum().backward()
    forward = mode(lambda x: function(x, tensor.zeros))
    whole = mode(lambda x: autograd.grad(function(x, tensor.zeros).sum(), x)[0])
    for _ in range(3):
        x = Parameter(X)
        y = forward(x)
        y.sum().backward()
        assert_close(y, want.detach().numpy())
        assert_close(x.grad, theirs.grad.numpy())
        assert_close(whole(x), theirs.grad.numpy())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_export(function):
    class Net(layer.Layer):
        def __init__(self):
            self.W = Parameter(X)

        def forward(self, x):
            return function(x * self.W, tensor.zeros)

    session = onnxruntime.InferenceSession(onnx_io.to_onnx(Net(), [X]).SerializeToString())
    (got,) = session.run(None, {session.get_inputs()[0].name: X + 1})
    assert_close(got, function(torch.tensor((X + 1) * X), torch.zeros).numpy())


@pytest.mark.parametrize("mode", [lambda f: f, jit, lambda f: jit(f, pure=True)])
def test_a_write_to_an_argument_reaches_the_callers_tape(mode):
    @mode
    def add_square(total, x):
        total += (x * x).sum()

    for _ in range(3):
        x, total = Parameter(X), tensor.zeros(())
        add_square(total, x)
        add_square(total, x)
        total.backward()
        assert_close(x.grad, 4 * X)


def test_a_retained_gradient_is_that_of_the_new_values():
    h = Parameter([1.0]) * 1
    h.retain_grad()
    h *= 3
    (h * 2).sum().backward()
    assert h.grad.tolist() == [2]


def test_an_undone_write_leaves_the_tape_too():
    total = Tensor(1.0)
    with transaction(commit=False):
        total += Parameter(2.0)
    assert total.item() == 1 and total.is_leaf and not total.requires_grad


def test_a_frozen_parameter_stays_a_leaf():
    frozen = Parameter(X, requires_grad=False)
    with pytest.raises(GradientError, match="Parameter"):
        frozen[0] += Parameter(X[0])
    assert_close(frozen, X)


def summed_in_a_loop(x):
    total = tensor.zeros(())

    def step(carry, element):
        total[...] += element * element
        return carry, element

    autograd.scan(step, tensor.zeros(()), x)
    return total


def rounded_in_a_branch(x):
    def straight_through(x):
        h = x + 1
        h.data = h.data.round()
        return h * x

    return autograd.cond(x.sum() < 9, straight_through, straight_through, x).sum()


@pytest.mark.parametrize("mode", [lambda f: f, jit], ids=["eager", "graph"])
@pytest.mark.parametrize(
    ("function", "want"), [(summed_in_a_loop, [0.6, 2.4]), (rounded_in_a_branch, [1.3, 3.2])]
)
@pytest.mark.filterwarnings("ignore::singa_lite.errors.EagerFallbackWarning")
def test_a_write_in_a_body_keeps_its_gradient(function, want, mode):
    compiled = mode(function)
    for _ in range(3):
        x = Parameter([0.3, 1.2])
        compiled(x).backward()
        assert_close(x.grad, np.float32(want))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_vmap(function):
    ours, theirs = Parameter([X, X + 1]), torch.tensor(np.stack([X, X + 1]), requires_grad=True)
    vmap(lambda x: function(x, tensor.zeros))(ours).sum().backward()
    sum(function(x, torch.zeros).sum() for x in theirs).backward()
    assert_close(ours.grad, theirs.grad.numpy())
