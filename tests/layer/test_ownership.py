"""A layer holds every weight that it trains."""

import numpy as np
import pytest

import singa_lite
from singa_lite import Parameter, Tensor, autograd, layer, opt
from singa_lite.errors import ArgumentError, GradientError, ShapeError, StateError
from tests.checks import assert_close
from tests.small_models import Net, X, Y


def test_a_list_after_the_input_stays_a_setting():
    class Repeat(layer.Layer):
        def forward(self, x, counts, mask):
            return x.dtype, counts, mask.shape

    assert Repeat()([0.5], [2, 3], [[True, False]]) == (np.float32, [2, 3], (1, 2))


@pytest.mark.parametrize(
    "grow",
    [
        lambda net: net.append(layer.Linear(2)),
        lambda net: net.__setitem__(3, layer.Linear(2)),
        lambda net: setattr(net[2], "spare", layer.Linear(2)),
    ],
)
def test_a_new_head_is_not_left_out_of_the_parameters(grow):
    net = Net()
    net.compile([X])
    grow(net)
    with pytest.raises(StateError, match="first call"):
        net.get_params()
    net.forward(X)
    assert net[-1].W in set(opt.SGD(params=net).params)


def test_weights_given_before_the_first_call_stay():
    first, second, misfit = layer.Linear(4), layer.Linear(4), layer.Linear(3)
    first(X)
    second.W = misfit.W = first.W
    assert_close(second(X), first(X))
    assert second.W is first.W
    with pytest.raises(ShapeError, match=r"W of shape \(4, 3\).*given \(4, 4\)"):
        misfit(X)


def test_a_parameter_is_not_replaced_by_something_that_cannot_train():
    linear = layer.Linear(4)
    linear(X)
    for values in X[:4], Tensor(X[:4]):
        with pytest.raises(ArgumentError, match="would stop training"):
            linear.W = values
    linear.W = Tensor(X[:4], requires_grad=True)
    assert linear.get_params()["W"] is linear.W


def test_a_scaled_parameter_that_nothing_holds_is_refused():
    class Scale(layer.Layer):
        def __init__(self):
            self.factor = Parameter([1.0]) * 0.1

        def forward(self, x):
            return x * self.factor

    with pytest.raises(GradientError, match="factor was computed from a parameter"):
        Scale()(X)


class Custom(Net):
    """Net, and then `extra(net, outputs)`."""

    def forward(self, x):
        return self.extra(self, super().forward(x))


def stored(net, layers):
    net.head = layers
    return layers


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize(
    "extra",
    [
        lambda net, x: layer.Linear(3)(x),
        lambda net, x: layer.PReLU()(x),
        lambda net, x: layer.Sequential(layer.ReLU(), layer.BatchNorm())(x),
        lambda net, x: stored(net, layer.Linear(3))(x),
        lambda net, x: stored(net, [layer.Linear(3)])[0](x),
    ],
)
def test_a_layer_that_forward_creates_on_each_call_is_refused(extra, use_graph):
    net = Custom()
    net.extra = extra
    with pytest.raises(StateError, match=r"Custom creates a new \w+ on each call"):
        net.fit(X, Y, batch_size=2, use_graph=use_graph)


@pytest.mark.parametrize("use_graph", [False, True])
def test_a_parameter_that_forward_creates_and_drops_is_pointed_out(use_graph):
    net = Custom()
    net.extra = lambda net, x: x * Parameter(2.0)
    with pytest.warns(UserWarning, match="Custom created a Parameter that nothing holds"):
        net.fit(X, Y, batch_size=2, use_graph=use_graph)


@pytest.mark.parametrize(
    "extra",
    [
        lambda net, x: layer.Sequential(layer.Tanh())(layer.LayerNorm(affine=False)(x)),
        lambda net, x: x + net[:](X),
        lambda net, x: (getattr(net, "head", None) or stored(net, layer.Linear(3)))(x),
    ],
)
def test_forward_may_create_a_layer_that_it_keeps_or_that_has_no_weights_of_its_own(extra):
    net = Custom()
    net.extra = extra
    assert np.isfinite(net.fit(X, Y, epochs=4)["loss"]).all()


def test_a_layer_that_checkpoints_would_leave_out_gets_a_warning():
    class Caller(layer.Layer):
        def forward(self, x, other):
            return other(x)

    with pytest.warns(UserWarning, match="calls a Linear that neither its attributes"):
        Caller()(X, layer.Linear(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_array_argument_keeps_its_gradient_through_a_layer(dtype):
    net = layer.Sequential(layer.Linear(4, 3))

    @singa_lite.jit
    def slope(x):
        x.requires_grad = True
        return autograd.grad(net(x).sum(), x)[0]

    assert_close(slope(X.astype(dtype)), np.tile(net[0].W.numpy().sum(1), (6, 1)))


def test_arrays_follow_a_change_of_the_parameters_dtype():
    net = layer.Sequential(layer.Linear(4, 3, bias=False))
    assert net(X).dtype == np.float32
    net[0].W = Parameter(net[0].W, np.float16)
    assert net(X).dtype == np.float16
