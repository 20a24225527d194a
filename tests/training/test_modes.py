"""Evaluation writes nothing to the model, and `fit` leaves a frozen backbone alone."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from singa_lite import autograd, layer, model, opt
from singa_lite.ir import devices
from tests.checks import assert_close
from tests.training.test_fit import EAGER, ENTROPY, MODES, Net, Stepping, X, Y, states


@pytest.fixture
def plans(monkeypatch):
    made, make = [], devices.compile_graph
    monkeypatch.setattr(devices, "compile_graph", lambda *given: made.append(1) or make(*given))
    return made


@MODES
def test_threads_predict_and_evaluate_at_once(use_graph, request):
    net, options = Net(), {"batch_size": 2, "use_graph": use_graph}
    net.fit(X, Y, loss=ENTROPY, optimizer=opt.SGD(), **EAGER)
    want, loss, before = net.predict(X), net.evaluate(X, Y)["loss"], states(net)
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-5)

    def use(_):
        return net.predict(X, **options), net.evaluate(X, Y, **options)["loss"]

    with ThreadPoolExecutor(4) as pool:
        for prediction, figure in pool.map(use, range(16)):
            assert_close(prediction, want)
            assert figure == pytest.approx(loss, 1e-5)
    assert_close(states(net), before, 0)


def test_evaluation_assigns_nothing_and_needs_no_optimizer(monkeypatch):
    net = Stepping()
    net.compile([X])
    before = dict(vars(net))
    monkeypatch.setattr(layer.Layer, "__setattr__", lambda *given: pytest.fail(str(given[1:])))
    assert net.evaluate(X, Y)["loss"] == pytest.approx(ENTROPY(net.predict(X), Y).item())
    assert vars(net) == before


def test_repeated_calls_reuse_their_plans(plans):
    net, options = Net(), {"batch_size": 2}
    net.set_optimizer(opt.Adam(opt.CosineDecay(0.1, 99), accumulate=2))
    counts = []
    for _ in range(3):
        net.fit(X, Y, loss=ENTROPY, validation_data=(X, Y), **options)
        net.predict(X, **options), net.evaluate(X, Y, **options)
        counts.append(len(plans))
    assert counts[0] == counts[2]


@MODES
def test_an_override_of_train_is_honoured(use_graph):
    class Uncertain(Net):
        scale = 1.0

        def train(self, mode=True):
            super().train(mode)
            self.drop.train()
            self.norm.eval()
            self.scale = 1.0 if mode else 0.0
            return self

        def forward(self, x):
            return super().forward(x), x * self.scale

    net, options = Uncertain(), {"batch_size": 2, "use_graph": use_graph}
    net.fit(X, Y, loss=lambda out, y: ENTROPY(out[0], y), optimizer=opt.SGD(), **EAGER)
    (first, scaled), (second, _) = net.predict(X, **options), net.predict(X, **options)
    assert not np.allclose(first, second) and not scaled.any()
    assert not net.norm.running_mean.numpy().any()
    assert net.training and net.out.training and net.scale == 1


@pytest.mark.parametrize("called", [False, True])
def test_a_frozen_backbone_in_eval_mode_stays_so(called):
    backbone = layer.Sequential(layer.Linear(4), layer.BatchNorm(), layer.Dropout(0.5))
    backbone.eval()(X) if called else backbone.eval()
    net = model.Sequential(backbone.freeze(), layer.BatchNorm(), layer.Linear(3)).eval()
    seen = []
    watcher = lambda *_: seen.extend([backbone[2].training, net[1].training])  # noqa: E731
    net.fit(X + 5, Y, loss=ENTROPY, optimizer=opt.SGD(), callbacks=[watcher], **EAGER)
    assert seen == [False, True] and not backbone[1].running_mean.numpy().any()


def test_a_copy_remembers_the_loss_and_the_metrics():
    net = Net()
    net.fit(X, Y, loss=ENTROPY, optimizer=opt.SGD(), metrics=["f1"], **EAGER)
    assert pickle.loads(pickle.dumps(net)).evaluate(X, Y) == net.evaluate(X, Y)
    net.fit(X, Y, loss=lambda out, y: autograd.mse_loss(out, 0 * out), **EAGER)
    assert copy.deepcopy(net).evaluate(X, Y) == net.evaluate(X, Y)
