"""A plain call is compiled once it repeats, and nothing else about it changes."""

import copy

import pytest

import onnx_io
from onnx_io.interpreter.graph import Interpreter
from singa_lite import Tensor, autograd, layer, model, opt
from tests.checks import assert_close
from tests.onnx_models import parse, random

DENSE = parse("(float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w)  y = Tanh(h) }", w=(4, 4))


@pytest.mark.parametrize(("use_graph", "runs"), [(None, 3), (False, 6)])
def test_the_interpreter_stops_running_unless_graph_mode_is_off(use_graph, runs, monkeypatch):
    calls, run = [], Interpreter.run
    monkeypatch.setattr(Interpreter, "run", lambda *args: calls.append(1) or run(*args))
    net = onnx_io.load(DENSE)
    if use_graph is not None:
        net.graph(use_graph)
    for seed in range(6):
        net(random(2, 4, seed=seed))
    assert len(calls) == runs


def test_fit_without_graph_mode_compiles_no_backbone(monkeypatch):
    """Otherwise a resumed run, whose count of calls starts again, would differ in its last bits."""
    calls, run = [], Interpreter.run
    monkeypatch.setattr(Interpreter, "run", lambda *args: calls.append(1) or run(*args))
    net = model.Sequential(onnx_io.load(DENSE).freeze(), layer.Linear(4, 4))
    options = {"loss": autograd.mse_loss, "optimizer": opt.SGD(), "use_graph": False}
    net.fit(random(2, 4), random(2, 4), epochs=6, **options)
    assert len(calls) == 6


def test_values_and_gradients_follow_the_weights():
    def results(net, seed):
        net.set_params({"w": random(4, 4, seed=seed)})
        x = Tensor(random(2, 4, seed=seed), requires_grad=True)
        y = net(x)
        (slope,) = autograd.grad(y.sum(), x, create_graph=True)
        return [y, slope, *autograd.grad(slope.sum(), net.get_params()["w"])]

    net = onnx_io.load(DENSE)
    got = [results(net, seed) for seed in range(5)]
    for seed, values in enumerate(got):
        assert_close(values, results(copy.deepcopy(net), seed))
