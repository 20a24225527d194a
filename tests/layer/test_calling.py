"""`call_with`: a layer with other tensors than its own."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from singa_lite import Parameter, Tensor, autograd, jit, layer, model, opt
from singa_lite.errors import ShapeError, StateError
from tests.checks import assert_close

X = Tensor(np.random.default_rng(0).standard_normal((4, 3)), np.float32)


class Tangled(layer.Layer):
    """It has a tie, a layer that only a closure holds, statistics, and a note of its last input."""

    def __init__(self):
        self.W = Parameter(np.arange(9, dtype=np.float32).reshape(3, 3) / 9)
        self.tied = self.W.T
        inner = layer.Linear(3)
        self.block = lambda x: inner(x).tanh()
        self.norm = layer.BatchNorm()
        self.lock = threading.Lock()

    def forward(self, x, scale=1):
        self.rows = len(x)
        return self.norm(self.block(x @ self.W) @ self.tied) * scale


@pytest.fixture
def net():
    net = Tangled()
    net(X[:2])
    return net


def values(tensors):
    return [x.numpy() for x in tensors.values()]


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_it_acts_as_a_layer_with_those_parameters_and_writes_nothing(net, wrap):
    before = values(net.get_states())
    twin = copy.deepcopy(net, {id(net.lock): net.lock})
    call = wrap(lambda params: layer.call_with(net, params, X, scale=2))
    for shift in 0.5, 1.5:
        params = {name: p * 2 + shift for name, p in net.get_params().items()}
        twin.set_params(params)
        got, want = call(params), twin(X, scale=2)
        assert_close(got, want)
        assert_close(
            autograd.grad(got.sin().sum(), params.values()),
            autograd.grad(want.sin().sum(), twin.get_params().values()),
            1e-3,
        )
    assert_close(values(net.get_states()), before, 0)
    assert net.rows == 2


def test_the_rest_are_the_layers_own_and_given_statistics_are_updated(net):
    mean, twin = Tensor(net.norm.running_mean), copy.deepcopy(net, {id(net.lock): net.lock})
    layer.call_with(net, {"norm.running_mean": mean}, X).sin().sum().backward()
    twin(X).sin().sum().backward()
    assert_close([mean, net.W.grad], [twin.norm.running_mean, twin.W.grad])


def test_a_model_takes_no_step_and_its_helpers_use_the_given_parameters():
    class Net(model.Model):
        def __init__(self):
            self.linear = layer.Linear(2, bias=False)
            self.parts = SimpleNamespace(linear=self.linear, lock=threading.Lock())
            self.compiled = jit(self.linear)
            self.set_optimizer(opt.Adam())

        def forward(self, x):
            seen.append(self.optimizer)
            return self.parts.linear(x) + self.compiled(x)

        def train_one_batch(self, x):
            self.optimizer(self.forward(x).sum())

    seen, net, W = [], Net(), np.ones((3, 2))
    net.compile([X], use_graph=True)
    net(X)
    assert_close(layer.call_with(net, {"linear.W": W}, X), 2 * X @ W)
    assert seen[-1] is net.optimizer


def test_threads_that_overlap_each_see_their_own_parameters():
    barrier = threading.Barrier(2, timeout=10)

    class Waiting(layer.Layer):
        def __init__(self):
            self.w = Parameter([0.0])

        def forward(self):
            barrier.wait()
            seen = self.w.item()
            barrier.wait()
            return seen

    net = Waiting()
    with ThreadPoolExecutor(2) as pool:
        seen = pool.map(lambda w: layer.call_with(net, {"w": np.array([w])}), [1, 2])
        assert [*seen] == [1, 2]


def test_mistakes(net):
    with pytest.raises(StateError, match=r"\['w'\] are not among"):
        layer.call_with(net, {"w": net.W}, X)
    with pytest.raises(ShapeError, match=r"W has shape \(3, 3\)"):
        layer.call_with(net, {"W": X}, X)
    with pytest.raises(StateError, match="first call"):
        layer.call_with(layer.Linear(2), {}, X)
