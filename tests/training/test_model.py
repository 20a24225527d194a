"""A Model takes its inputs in any ordinary form, and names the mistakes in its use."""

import dataclasses

import numpy as np
import pytest

from singa_lite import autograd, layer, model, opt
from singa_lite.errors import ArgumentError, StateError
from tests.checks import assert_close
from tests.small_models import Net, X, Y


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


@pytest.mark.parametrize("optimizer", ["adam", opt.Adam])
def test_an_optimizer_must_be_an_object(optimizer):
    with pytest.raises(ArgumentError, match="optimizer object"):
        Net().fit(X, Y, optimizer=optimizer)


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
