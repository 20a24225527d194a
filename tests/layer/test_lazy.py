"""A layer with all its sizes has its parameters at once, and a lazy one acts as if it had them."""

import copy
import pickle

import numpy as np
import pytest

import singa_lite
from singa_lite import Parameter, Tensor, initializer, layer, models, opt, tensor
from singa_lite.errors import ArgumentError, ShapeError
from tests.checks import assert_close

X = np.random.default_rng(0).standard_normal((2, 4, 4, 4), np.float32)
COPIES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x, 0))]


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: layer.Linear(4, 3), X),
        (lambda: layer.Conv2d(4, 6, 3, group=2), X),
        (lambda: layer.ConvTranspose2d(4, 3, 2), X),
        (lambda: layer.SeparableConv2d(4, 3, 3), X),
        (lambda: layer.BatchNorm2d(4).eval(), X),
        (lambda: layer.LayerNorm((4, 4)), X),
        (lambda: layer.RMSNorm(4), X),
        (lambda: layer.GroupNorm(2, 4), X),
        (lambda: layer.InstanceNorm(4, affine=True), X),
        (lambda: layer.LSTM(4, 3, 2, bidirectional=True), X[0]),
        (lambda: layer.RNN(4, 3, bias=False), X[0]),
        (lambda: layer.TransformerEncoderLayer(4, 2, 8), X[0]),
        (lambda: models.GPT2(5, 4, 1, 2, 4).eval(), [[1, 2]]),
        (lambda: models.LSTMLanguageModel(5, 4, 3).eval(), [[1, 2]]),
    ],
)
def test_the_first_call_of_a_sized_layer_changes_no_state(make, x):
    net = make()
    before = {name: (state, state.numpy()) for name, state in net.get_states().items()}
    net(x)
    assert before and list(before) == list(net.get_states())
    for name, state in net.get_states().items():
        assert state is before[name][0]
        np.testing.assert_array_equal(state, before[name][1])


def test_the_first_input_refits_only_weights_that_nobody_has_set():
    drawn, loaded = layer.Linear(9, 3).freeze("W"), layer.Linear(9, 3)
    W = drawn.W
    drawn(Tensor(X, np.float64))
    assert drawn.W is W and (W.shape, W.dtype, W.requires_grad) == ((4, 3), np.float64, False)
    loaded.set_params({"W": np.ones((9, 3))})
    with pytest.raises(ShapeError, match=r"W of shape \(4, 3\).*given \(9, 3\)"):
        loaded(X)


class Late(layer.Layer):
    """Its first call makes a parameter of each random kind, and a layer that is lazy in turn."""

    def initialize(self, x):
        self.gain = Parameter(tensor.randn(x.shape[-1]))
        self.shift = Parameter(initializer.uniform(x.shape[-1:]))
        self.inner = layer.Linear(3)

    def forward(self, x):
        return self.inner(x * self.gain + self.shift)


def lazy():
    return layer.Sequential(layer.Conv2d(2, 1), Late(), layer.Linear(3), layer.Linear(3))


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("run", [lambda net: net, singa_lite.jit])
def test_copies_of_a_lazy_network_draw_the_same_weights(duplicate, run):
    net = lazy()
    twin = duplicate(net)
    y = run(net)(X)
    assert_close([twin(X), duplicate(twin)(X)], [y, y])
    assert twin[2].W is not net[2].W and not np.allclose(net[2].W, net[3].W)
    assert not np.allclose(duplicate(lazy())(X), y)


def test_a_seed_after_construction_settles_a_lazy_layer():
    nets, outputs = [lazy(), lazy()], []
    for net in nets:
        singa_lite.seed(0)
        outputs.append(net(X))
    assert_close(*outputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.freeze(),
        lambda net: net.freeze("1", "*.b"),
        lambda net: net.freeze("1.inner.W", "0.W"),
        lambda net: net.freeze().unfreeze("*.gain", "3"),
        lambda net: (net.freeze(), net[1].unfreeze("inner")),
        lambda net: (net[2].freeze(), net.unfreeze("*.W")),
    ],
)
def test_freezing_before_the_first_call_is_freezing_after_it(change):
    early, late = lazy(), lazy()
    change(early)
    early, frozen = copy.deepcopy(early), [part.is_frozen() for part in early.layers]
    early(X), late(X)
    change(late)
    trains = [{n: p.requires_grad for n, p in net.get_params().items()} for net in (early, late)]
    assert trains[0] == trains[1]
    assert frozen[::2] == [part.is_frozen() for part in late.layers[::2]]


def test_a_pattern_that_matches_nothing_raises_as_soon_as_that_is_known():
    for pattern in "0.weight", "head", "7.*":
        with pytest.raises(ArgumentError, match="matches nothing"):
            lazy().freeze(pattern)
    net = lazy().freeze("1.gian")
    with pytest.raises(ArgumentError, match=r"'1\.gian' matches nothing"):
        net(X)


def test_patterns_know_aliases():
    class Renamed(layer.Linear):
        def aliases(self):
            return {"W": ["dense.weight"]}

    net = layer.Sequential(Renamed(4, 2), layer.Linear(2, 2)).freeze("0.dense")
    assert [p.requires_grad for p in net.get_params().values()] == [False, True, True, True]
    assert layer.add_lora(net, "*.weight") == ["0.W"]


@pytest.mark.parametrize("run", [lambda step: step, singa_lite.jit])
def test_a_lazy_network_joins_params_except_for_what_is_frozen(run):
    net = lazy().freeze("2")
    start, optimizer = copy.deepcopy(net), opt.SGD(0.1, params=net)
    run(lambda: optimizer((net(X) ** 2).mean()))()
    start(X)
    pairs = zip(net.get_params().items(), start.get_params().values())
    assert [name for (name, p), old in pairs if np.array_equal(p, old)] == ["2.W", "2.b"]
