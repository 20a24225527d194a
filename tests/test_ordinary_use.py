"""Inputs in any ordinary form, mistakes that would otherwise pass in silence, and long runs."""

import _thread
import dataclasses
import gc
import itertools
import signal
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import singa_lite
from singa_lite import Parameter, Tensor, autograd, device, layer, model, opt, tensor
from singa_lite.errors import ArgumentError, GradientError, ShapeError, StateError
from tests.checks import assert_close

X, Y = np.random.default_rng(0).standard_normal((6, 4)).astype("f"), np.array([0, 1, 2, 1, 0, 2])


class Net(model.Sequential):
    def __init__(self, width=5):
        singa_lite.seed(0)
        super().__init__(layer.Linear(width), layer.BatchNorm(), layer.Dropout(), layer.Linear(3))
        self.set_optimizer(opt.SGD(0.01, momentum=0.9))

    def train_one_batch(self, x, y):
        loss = autograd.softmax_cross_entropy(self.forward(x), y)
        self.optimizer(loss)
        return loss


def trained(x, y, way):
    net = Net()
    if way == "fit":
        net.fit(x, y, epochs=3, shuffle=False)
        return net.predict(x)
    net.compile([x], use_graph=way == "graph")
    for _ in range(3):
        net(x, y)
    return net.eval()(x).numpy()


FORMS = {
    "lists": (X.tolist(), Y.tolist()),
    "float64, int32": (X.astype("d"), Y.astype("i")),
    "read-only, a column": (np.broadcast_to(X, X.shape), Y[:, None]),
    "gaps, one-hot": (X.repeat(2, 1)[:, ::2], np.eye(3)[Y]),
    "big-endian": (X.astype(">f4"), Y.astype(">i8")),
}


@pytest.mark.parametrize("way", ["eager", "graph", "fit"])
@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_every_form_of_input_trains_alike(data, way):
    assert_close(trained(*data, way), trained(X, Y, "eager"))


@pytest.mark.parametrize("use_graph", [False, True])
def test_one_example_is_enough_to_compile_and_none_to_predict(use_graph):
    net = Net()
    net.compile(X[:1], use_graph=use_graph)
    assert net.eval()(X[:0]).shape == net.predict(X[:0], use_graph=use_graph).shape == (0, 3)


def test_a_list_after_the_input_stays_a_setting():
    class Repeat(layer.Layer):
        def forward(self, x, counts, mask):
            return x.dtype, counts, mask.shape

    assert Repeat()([0.5], [2, 3], [[True, False]]) == (np.float32, [2, 3], (1, 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tensor(shape=(2, 3)),
        lambda: Tensor(data=X, stores_grad=True),
        lambda: Tensor((2, 3), device.get_default_device(), tensor.float32),
    ],
)
def test_singas_constructor_names_the_way_out(make):
    with pytest.raises(ArgumentError, match=r"tensor\.zeros\(shape\).*Parameter\(data\)"):
        make()


@pytest.mark.parametrize("view", [lambda x: x[:, 1:], lambda x: x.squeeze(), lambda x: x.T[1:]])
def test_updating_a_view_keeps_what_its_base_was_given_since(view):
    def updated(x):
        part = view(x)
        x += 1
        part *= 3
        x *= 2
        part[0] = 7
        return x.tolist()

    assert updated(Tensor([[1, 2, 3]])) == updated(np.array([[1, 2, 3]]))


def test_a_detached_result_does_not_keep_the_tape():
    weight = Parameter([1.0, 2.0])
    result = weight.tanh()
    tape, kept = weakref.ref(result.creator), [result.detach(), result[:1].detach()]
    kept[0] *= 0
    assert result.tolist() == [0, 0]
    del result
    assert tape() is None
    weight[0].data.set_value(5)
    assert weight.tolist() == [5, 2]


def test_pythons_built_ins_and_the_bare_decorator():
    x = Tensor([[1.25, 2]], requires_grad=True)
    assert (2 in x, 3 in x, round(x[0, 0], 1), (+x).nbytes) == (True, False, 1.2, 8)
    assert not autograd.no_grad(lambda: x * 2)().requires_grad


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
        opt.SGD(params=net)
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
    net, outside = Custom(), layer.Linear(3)
    net.extra = lambda net, x: outside(x)
    with pytest.warns(UserWarning, match="calls a Linear that is not among its attributes"):
        net.compile([X])


@pytest.mark.parametrize("optimizer", ["adam", opt.Adam])
def test_an_optimizer_must_be_an_object(optimizer):
    with pytest.raises(ArgumentError, match="optimizer object"):
        Net().fit(X, Y, optimizer=optimizer)


class Counting(opt.Optimizer):
    """Every weight and every slot counts the updates."""

    interrupts = ()

    def updated(self, value, gradient, lr, slots):
        count = slots.get("count", value)
        count += 1
        if self.interrupts and next(self.interrupts):
            raise KeyboardInterrupt
        return count + 0 * gradient


def counts(net):
    slots = net.optimizer.get_states()["count"].values()
    tensors = [net.optimizer.step_counter, *net.get_params().values(), *slots]
    return {value for t in tensors for value in np.unique(t.numpy())}


def test_an_eager_update_that_is_interrupted_changes_nothing():
    net = Net()
    net.set_optimizer(Counting(1.0))
    net(X, Y)
    net.optimizer.interrupts = (i == 2 for i in itertools.count())
    with pytest.raises(KeyboardInterrupt):
        net(X, Y)
    assert counts(net) == {1}


@pytest.mark.parametrize("use_graph", [False, True])
def test_ctrl_c_leaves_an_update_whole(use_graph, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    net = Net(width=4096)
    net.set_optimizer(Counting(1.0))
    net.compile([X], use_graph=use_graph)
    for _ in range(3):
        net(X, Y)
    for delay in np.linspace(0.001, 0.01, 20):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, _thread.interrupt_main).start()
            for _ in range(100_000 if use_graph else 2_000):
                net(X, Y)
        assert len(counts(net)) == 1


def test_a_backward_pass_that_fails_leaves_nothing_for_the_next_step():
    early, late, optimizer = Parameter(1.0), Parameter(1.0), opt.SGD(1.0)
    with pytest.raises(RuntimeError, match="halfway"):
        optimizer(autograd.delayed_error(early, "halfway") * late)
    optimizer(early * late)
    assert (early.item(), late.item()) == (0, 0)


def test_ten_thousand_steps_leave_memory_flat():
    net = Net()
    net.compile([X], use_graph=True)
    sizes = []
    tracemalloc.start()
    for count in 10, 10_000:
        for _ in range(count):
            net(X, Y)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 10_000


@pytest.mark.parametrize("way", ["eager", "graph", "fit"])
def test_the_same_seed_gives_the_same_bits(way):
    assert trained(X, Y, way).tobytes() == trained(X, Y, way).tobytes()


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize("style", ["pytorch", "singa"])
def test_a_step_with_its_own_backward_pass_can_be_validated(style, use_graph):
    class Own(Net):
        def train_one_batch(self, x, y):
            loss = autograd.softmax_cross_entropy(self.forward(x), y)
            if style == "pytorch":
                loss.backward()
            else:
                for parameter, gradient in autograd.backward(loss):
                    self.optimizer.apply(parameter.name, parameter, gradient)
            self.optimizer.step()
            return loss

    def history(net):
        net.compile([X])
        optimizer = opt.SGD(params=net)
        return net.fit(
            X, Y, optimizer=optimizer, epochs=2, validation_split=0.5, use_graph=use_graph
        )

    assert history(Own())["val_loss"] == pytest.approx(history(Net())["val_loss"])


def test_fit_refuses_a_step_that_forgets_its_optimizer():
    class Forgetful(Net):
        def train_one_batch(self, x, y):
            return autograd.softmax_cross_entropy(self.forward(x), y)

    with pytest.raises(StateError, match="without a step of the model's optimizer"):
        Forgetful().fit(X, Y)


def test_predict_joins_lists_among_the_outputs():
    net = model.Sequential(lambda x: {"levels": [x, 2 * x]})
    assert_close(net.predict(X, batch_size=4)["levels"][1], 2 * X)


def test_a_column_of_float_labels_is_refused_for_its_dtype():
    with pytest.raises(TypeError, match="integer labels, but got float32"):
        Net()(X, Y[:, None].astype("f"))


def test_a_model_may_be_a_dataclass(capsys):
    @dataclasses.dataclass
    class Net(model.Model):
        width: int

        def __post_init__(self):
            self.linear = layer.Linear(self.width)

        def forward(self, x):
            return self.linear(x)

    model.Sequential(Net(3), Net(3)).summary(np.ones((5, 4)))
    assert "27 parameters" in capsys.readouterr().out
