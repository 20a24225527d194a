"""Whole training runs, against PyTorch and through ONNX."""

import numpy as np
import pytest

import onnx_io
import singa_lite
from singa_lite import autograd, layer, models, opt
from tests.checks import assert_close, run_in_onnxruntime

MODES = pytest.mark.parametrize("use_graph", [False, True], ids=["eager", "graph"])


class Net(models.Classifier):
    def __init__(self):
        self.body = layer.Sequential(
            layer.Conv2d(5, 3, padding=1, bias=False),
            layer.BatchNorm2d(),
            layer.ReLU(),
            layer.MaxPool2d(2),
            layer.Conv2d(17, 3, stride=2, padding=1),
            layer.AvgPool2d(2),
            layer.Flatten(),
            layer.Linear(4),
        )

    def forward(self, x):
        return self.body(x)


def batch(size=6, channels=3, side=8):
    rng = np.random.default_rng(size)
    return rng.standard_normal((size, channels, side, side), np.float32), rng.integers(4, size=size)


def torch_twin(torch, net):
    nn = torch.nn
    twin = nn.Sequential(
        nn.Conv2d(3, 5, 3, padding=1, bias=False),
        nn.BatchNorm2d(5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(5, 17, 3, stride=2, padding=1),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(17, 4),
    )
    for ours, theirs in paired_states(net, twin):
        theirs.copy_(torch.from_numpy(ours))
    return twin


def paired_states(net, twin):
    theirs = [t for name, t in twin.state_dict().items() if "num_batches" not in name]
    ours = [t.numpy() for t in net.get_states().values()]
    return zip([a.T if a.ndim == 2 else a for a in ours], theirs, strict=True)


@MODES
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
        ("Adam", {"lr": 0.01, "weight_decay": 0.01}),
        ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    ],
    ids=str,
)
def test_training_follows_pytorch(name, settings, use_graph):
    torch = pytest.importorskip("torch")
    singa_lite.seed(0)
    net, (x, y) = Net(), batch()
    net.set_optimizer(getattr(opt, name)(**settings))
    net.compile([x], use_graph=use_graph)
    twin = torch_twin(torch, net)
    optimizer = getattr(torch.optim, name)(twin.parameters(), **settings)
    for _ in range(6):
        optimizer.zero_grad()
        want = torch.nn.functional.cross_entropy(twin(torch.from_numpy(x)), torch.from_numpy(y))
        want.backward()
        optimizer.step()
        assert_close(net(x, y)[1], want.detach().numpy())
    for ours, theirs in paired_states(net, twin):
        assert_close(ours, theirs.numpy(), 1e-4)


@MODES
@pytest.mark.parametrize(
    "make", [Net, lambda: models.CNN(4), lambda: models.resnet18(4)], ids=["net", "cnn", "resnet"]
)
def test_train_export_import_and_train_on(make, use_graph, tmp_path):
    singa_lite.seed(0)
    net, (x, y), (other, _) = make(), batch(6, side=20), batch(3, side=20)
    net.set_optimizer(opt.Adam(1e-3))
    net.compile([x], use_graph=use_graph)
    losses = [net(x, y)[1].item() for _ in range(5)]
    assert losses[-1] < losses[0]

    onnx_io.save(net, tmp_path / "net.onnx", [x])
    assert net.training
    imported = onnx_io.load(tmp_path / "net.onnx")
    want = net.eval()(other)
    assert_close(run_in_onnxruntime(onnx_io.to_onnx(imported), [other]), want)
    assert_close(imported(other), want)
    assert imported.get_params().keys() == net.get_params().keys()

    optimizer, losses = opt.SGD(1e-3), []
    for _ in range(3):
        losses.append(autograd.softmax_cross_entropy(imported(x), y))
        optimizer(losses[-1])
    assert losses[-1].item() < losses[0].item()
    assert_close(run_in_onnxruntime(onnx_io.to_onnx(imported), [other]), imported(other))
