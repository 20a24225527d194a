"""`save_states` and `load_states`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import onnx_io
import singa_lite
from singa_lite import Parameter, Tensor, autograd, layer, model, models, opt, tensor
from singa_lite.errors import ArgumentError, CheckpointError, StateError
from tests.checks import assert_close
from tests.training.test_fit import EAGER, ENTROPY, MODES, Net, Stepping, X, Y, states


@pytest.fixture
def path(tmp_path):
    return tmp_path / "état 1.safetensors"


def make_optimizer():
    return opt.AdamW(opt.Warmup(opt.CosineDecay(0.1, 20), 3), accumulate=2)


def trained(steps=3, seed=0):
    net = Stepping(seed)
    net.set_optimizer(make_optimizer())
    for _ in range(steps):
        net(X, Y)
    return net


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        arrays, header = file.get_tensors(), json.loads(file.metadata()["singa_lite"])
    change(arrays, header)
    safetensors.numpy.save_file(arrays, path, {"singa_lite": json.dumps(header)})


@MODES
@pytest.mark.parametrize("order", ["load first", "optimizer first", "already trained"])
def test_a_resumed_run_equals_an_uninterrupted_one(path, order, use_graph):
    def train(net, steps):
        net.graph(use_graph)
        for _ in range(steps):
            net(X, Y)
        return net

    whole = train(trained(0), 5)
    whole.save_states(path)
    want = states(train(whole, 6))

    net = Stepping(seed=1) if order == "load first" else trained(0, seed=1)
    train(net, 4 if order == "already trained" else 0)
    net.load_states(path)
    if order == "load first":
        net.set_optimizer(make_optimizer())
    assert net.optimizer.step_counter == 2
    assert_close(states(train(net, 6)), want, 0)


class TwoOptimizers(model.Sequential):
    def __init__(self, last=opt.Adam):
        singa_lite.seed(0)
        super().__init__(layer.Linear(4), layer.Linear(3))
        self.compile([X])
        self.first, self.others = opt.Adam(0.1, params=self[0]), [last(0.1)]

    def train_one_batch(self, x, y):
        for optimizer in self.first, *self.others:
            optimizer(loss := ENTROPY(self.forward(x), y))
        return loss


def test_optimizers_in_other_attributes_resume_too_and_rest_in_validation(path):
    options = {"validation_split": 0.25, **EAGER}
    whole = TwoOptimizers().fit(X, Y, epochs=3, **options)
    TwoOptimizers().fit(X, Y, checkpoint=path, **options)
    assert TwoOptimizers().fit(X, Y, epochs=3, checkpoint=path, resume=True, **options) == whole
    misfit = TwoOptimizers(opt.SGD)
    with pytest.raises(CheckpointError, match="saved with Adam, not SGD"):
        misfit.load_states(path)
    assert misfit.first.step_counter == 0


@MODES
def test_fit_resumes_with_its_history_shuffling_and_rate(path, use_graph):
    def fit(seed, epochs, **options):
        net = Net(seed)

        def halve(epoch, logs):
            net.optimizer.lr /= 2

        history = net.fit(
            X, Y, loss=ENTROPY, optimizer=opt.Adam(0.1), epochs=epochs, batch_size=6,
            callbacks=[halve], use_graph=use_graph, **options,
        )  # fmt: skip
        return history, states(net)

    want_history, want = fit(0, 4)
    fit(0, 2, checkpoint=path, resume=True)
    history, got = fit(1, 4, checkpoint=path, resume=True)
    assert history == want_history
    assert_close(got, want, 0)


def test_eager_filters_come_back_in_their_memory_order_which_decides_the_rounding(path):
    def make():
        net = models.ResNet((1, 1, 1, 1), 3)
        net.layer2 = net.layer3 = net.layer4 = layer.Sequential()
        net.set_optimizer(opt.AdamW())
        return net

    x, whole, resumed = np.random.default_rng(0).standard_normal((3, 3, 16, 16)), make(), make()
    whole(x, Y[:3])
    whole.save_states(path)
    resumed.load_states(path)
    for net in whole, resumed, whole, resumed:
        net(x, Y[:3])
    assert_close(states(resumed), states(whole), 0)


def test_a_rate_chosen_for_the_new_run_wins(path):
    net = Net()
    net.fit(X, Y, loss=ENTROPY, optimizer=opt.SGD(0.1), checkpoint=path, **EAGER)
    net.set_optimizer(opt.SGD(0.3))
    net.load_states(path)
    assert (net.optimizer.lr, net.optimizer.step_counter) == (0.3, 1)


def test_another_optimizer_needs_weights_only(path):
    saved, net = trained(), Net(seed=1)
    saved.save_states(path)
    net.set_optimizer(opt.SGD())
    with pytest.raises(CheckpointError, match=r"AdamW, not SGD.*weights_only=True"):
        net.load_states(path)
    net.load_states(path, weights_only=True)
    assert_close(states(net), states(saved), 0)
    assert net.optimizer.step_counter == 0


def test_any_dtype_layout_and_auxiliary_value_comes_back(path):
    class Odd(model.Model):
        def __init__(self, start):
            self.half = Parameter([start], tensor.bfloat16)
            self.turned = Tensor(np.arange(6.0).reshape(2, 3) + start).T
            self.same, self.count = tensor.full((2, 2), start), Tensor(start)

    aux = {"epoch": 3, "note": "é\n", "best": np.float32(0.5), "mean": X.T, "t": Tensor([1, 2])}
    Odd(1).save_states(path, aux)
    net = Odd(7)
    got = net.load_states(str(path))
    assert_close(states(net), states(Odd(1)), 0)
    assert got.keys() == aux.keys() and all(np.array_equal(got[k], aux[k]) for k in aux)
    with pytest.raises(ArgumentError, match="no set"):
        net.save_states(path, {"a": {1}})


def test_layers_made_by_initialize_load_before_the_first_call_and_unused_ones_wait(path):
    class Growing(model.Model):
        def __init__(self):
            self.unused = layer.Linear(2)

        def initialize(self, x, width):
            self.blocks = [layer.Linear(width), layer.Linear(x.shape[1])]

        def forward(self, x, width):
            return self.blocks[1](self.blocks[0](x))

    saved, net = Growing(), Growing()
    want = saved(X, 5)
    saved.save_states(path)
    net.load_states(path)
    assert list(net.get_params()) == list(saved.get_params())
    assert_close(net(X, 5), want, 0)


def test_an_imported_model_resumes(path):
    proto = onnx_io.to_onnx(trained(), [X.astype(np.float32)])
    first, second = onnx_io.load(proto), onnx_io.load(proto)
    first.fit(X, Y, loss=ENTROPY, optimizer=opt.Adam(), checkpoint=path, **EAGER)
    first.fit(X, Y, **EAGER)
    second.load_states(path)
    second.fit(X, Y, loss=ENTROPY, optimizer=opt.Adam(), **EAGER)
    assert_close(states(second), states(first), 0)


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, h: a.pop("model/out.b"), "'out.b' is missing"),
        (lambda a, h: a.update({"model/new": X}), "'new' is extra"),
        (lambda a, h: a.update({"model/out.W": X}), r"'out.W' has shape \(22, 4\), but .*\(6, 3\)"),
        (lambda a, h: a.update({"model/out.b": Y[:3]}), "'out.b' is int64"),
        (lambda a, h: a.pop("optimizer/v/out.b"), "'optimizer/v/out.b' is missing"),
        (lambda a, h: a.update({"optimizer/m/out.W": X}), r"'m' of 'out.W' has shape \(22, 4\)"),
        (lambda a, h: h.update(version=99), "needs a newer singa_lite"),
        (lambda a, h: h.update(random={}), "header is damaged"),
    ],
)
def test_a_misfit_is_named_and_nothing_is_loaded(path, change, message, called):
    trained().save_states(path)
    rewrite(path, change)
    want = trained(5, seed=1)
    net = trained(2 if called else 0, seed=1)
    with pytest.raises(CheckpointError, match=message):
        net.load_states(path)
    for _ in range(3 if called else 5):
        net(X, Y)
    assert_close(states(net), states(want), 0)


def test_a_layer_that_the_checkpoint_lacks_is_named(path):
    trained().save_states(path)
    net = Net()
    net.more = layer.Linear(2)
    with pytest.raises(CheckpointError, match="the layer 'more' is missing"):
        net.load_states(path)
    with pytest.raises(StateError, match="first call"):
        net.save_states(path)


def test_other_files_are_refused(path):
    with pytest.raises(FileNotFoundError):
        Net().load_states(path)
    trained().save_states(path)
    for content in path.read_bytes()[:-9], b"", b"PK\x03\x04 a zip or a pickle":
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match="cut short, or is no safetensors file"):
            Net().load_states(path)
    safetensors.numpy.save_file({"W": X}, path)
    with pytest.raises(CheckpointError, match="save_states did not write it"):
        Net().load_states(path)


SAVE_WITH_LITTLE_ROOM = """
import resource, signal, sys
from singa_lite import model, tensor
net = model.Model()
net.big = tensor.ones(10**6)
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
net.save_states(sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="Limits the size of files with setrlimit.")
@pytest.mark.parametrize("reaction", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "kill"])
def test_a_save_that_fails_halfway_leaves_the_old_checkpoint(path, reaction):
    trained().save_states(path)
    before = path.read_bytes()
    command = [sys.executable, "-c", SAVE_WITH_LITTLE_ROOM, path, reaction]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if reaction == "SIG_IGN":
        assert "OSError: Cannot write" in result.stderr and list(path.parent.iterdir()) == [path]
    else:
        assert result.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before


class Fixed(model.Model):
    """The model of the committed checkpoint, which must never be written again."""

    def __init__(self):
        self.hidden, self.norm, self.out = layer.Linear(3), layer.BatchNorm(), layer.Linear(1)

    def forward(self, x):
        return self.out(autograd.dropout(self.norm(self.hidden(x)).tanh(), 0.25))

    def train_one_batch(self, x, y):
        loss = autograd.mse_loss(self.forward(x), y)
        self.optimizer(loss)
        return loss


def test_a_checkpoint_of_the_first_format_still_resumes():
    singa_lite.seed(1)
    net = Fixed()
    aux = net.load_states(Path(__file__).with_name("fixtures") / "checkpoint-v1.safetensors")
    net.set_optimizer(opt.Adam(0.01, weight_decay=0.1))
    assert net.optimizer.step_counter == aux["steps"] == 5
    assert_close(net.predict(aux["x"], **EAGER), aux["prediction"])
    assert_close([net(aux["x"], aux["y"]) for _ in range(3)], list(aux["next_losses"]))
