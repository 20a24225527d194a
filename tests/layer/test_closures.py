"""A layer that only a function leads to belongs to the model that has the function."""

import copy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import onnx_io
import singa_lite
from singa_lite import Parameter, autograd, layer, model, opt
from tests.checks import assert_close, run_in_onnxruntime

X = np.random.default_rng(0).standard_normal((8, 3), np.float32) + 5


class Helper:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return self.step(x)

    def step(self, x):
        return self.inner(x)


def nested(inner):
    def call(x):
        return inner(x)

    return lambda x: call(x)


def in_containers(inner):
    parts = {"all": [SimpleNamespace(inner=inner)]}
    return lambda x: sum(part.inner(x) for part in parts["all"])


def in_forward(inner):
    class Local(layer.Layer):
        def forward(self, x):
            return self.step(x)

        def step(self, x):
            return inner(x)

    return Local()


COPYABLE = [
    nested,
    in_containers,
    Helper,
    lambda inner: Helper(inner).step,
    lambda inner: lambda x, f=inner: f(x),
    lambda inner: partial(lambda f, x: f(x), inner),
    lambda inner: inner.forward,
    lambda inner: singa_lite.jit(nested(inner)),
    lambda inner: autograd.enable_grad()(nested(inner)),
]
WAYS = [*COPYABLE, in_forward, lambda inner: eval("lambda x: f(x)", {"f": inner})]


def build(hide):
    inner = layer.Sequential(layer.Linear(3), layer.BatchNorm())
    return model.Sequential(hide(inner), layer.Linear(2)), inner


def train(net):
    optimizer = opt.Adam(0.1)
    net.set_optimizer(optimizer)
    for _ in range(2):
        optimizer(autograd.softmax_cross_entropy(net(X), np.arange(8) % 2))


@pytest.mark.parametrize("hide", WAYS)
def test_it_follows_the_mode_and_is_saved(hide, tmp_path):
    (net, inner), (fresh, _) = build(hide), build(hide)
    train(net)
    assert not net.eval()[1].training and not inner[1].training
    net.save_states(tmp_path / "net")
    fresh.load_states(tmp_path / "net")
    assert_close(fresh.eval()(X[:2]), net(X)[:2])
    net.train().freeze()
    assert inner[1].training and inner.is_frozen()


@pytest.mark.parametrize("hide", COPYABLE)
def test_a_deep_copy_gets_its_own(hide):
    net, _ = build(hide)
    twin = copy.deepcopy(net)
    before = net(X)
    assert_close(twin(X), before)
    train(net)
    assert_close(twin(X), before)
    assert list(twin.get_states()) == list(net.get_states())


def test_it_is_exported_in_eval_mode_and_trains_again_once_imported():
    net, _ = build(nested)
    train(net)
    proto = onnx_io.to_onnx(net, [X])
    assert_close(run_in_onnxruntime(proto, [X]), net.eval()(X))
    assert set(onnx_io.load(proto).get_params()) == set(net.get_params())


class Stages(model.Model):
    """The way in which SINGA's ResNet is put together."""

    class Block(layer.Layer):
        def __init__(self, shortcut):
            self.main, self.shortcut = layer.Linear(3, 3), shortcut

        def forward(self, x):
            return self.main(x) + self.shortcut(x)

    def __init__(self):
        project, norm = layer.Linear(3, 3, False), layer.BatchNorm2d(3)
        blocks = [self.Block(lambda x: norm(project(x)))]
        self.stage = lambda x: blocks[0](x)
        self.register_layers(*blocks)

    def forward(self, x):
        return self.stage(x)


def test_names_go_through_the_variables_and_a_copy_is_apart():
    net = Stages()
    assert [name.removeprefix("Block_0.") for name in net.get_params()] == [
        "main.W", "main.b", "shortcut.norm.scale", "shortcut.norm.bias", "shortcut.project.W",
    ]  # fmt: skip
    twin, before = copy.deepcopy(net.eval()), net(X)
    for parameter in net.get_params().values():
        parameter.set_value(0)
    assert_close(twin(X), before)


def test_a_parameter_in_a_closure_is_saved():
    gain = Parameter([2.0])
    assert layer.Sequential(lambda x: x * gain).get_params() == {"0.gain": gain}


def test_what_another_model_holds_stays_its_own():
    other = layer.Sequential(shared := layer.BatchNorm(3)).eval()
    net = layer.Sequential(lambda x: shared(x), layer.Linear(3, 2)).train().freeze()
    assert list(net.get_states()) == ["1.W", "1.b"]
    assert not shared.training and not other.is_frozen()


def test_a_part_does_not_own_the_model_that_its_function_mentions():
    class Net(layer.Layer):
        def __init__(self):
            self.fc, self.tail = layer.Linear(3, 2), layer.Sequential(lambda x: self.fc(x))

    net = Net()
    assert not net.tail.eval().get_params() and net.training
    assert list(net.get_params()) == ["fc.W", "fc.b"]


def test_two_layers_may_lead_to_each_other():
    first = layer.Sequential(lambda x: second(x))
    second = layer.Sequential(layer.Linear(3, 2), lambda x: x if first.training else -x)
    first.eval()
    assert not second.training and len(first.get_params()) == 2


def test_a_model_in_a_closure_is_not_taken_out_of_eval_mode():
    teacher, backbone = (model.Sequential(layer.Dropout()) for _ in range(2))
    net = layer.Sequential(lambda x: teacher(x) + backbone(x))
    teacher.eval()
    assert not net.eval().training and not backbone[0].training
    assert net.train().training and backbone[0].training and not teacher[0].training


def test_a_checkpoint_of_format_1_opens_without_what_it_never_held():
    """The first release wrote the file for this model, after two steps of Adam."""
    hidden = layer.Sequential(layer.Linear(3, 3), layer.BatchNorm())
    net = model.Sequential(layer.Linear(3, 3), lambda x: hidden(x), layer.Linear(2))
    net.spare, before = layer.Linear(3, 2), hidden[0].W.numpy()
    net.set_optimizer(opt.Adam())
    path = Path(__file__).parent / "fixtures" / "closure-v1.safetensors"
    net.load_states(path)
    saved = safetensors.numpy.load_file(path)
    assert_close([net[2].W, hidden[0].W], [saved["model/2.W"], before])
    assert_close(net.optimizer.get_states()["m"]["0.W"], saved["optimizer/m/0.W"])
