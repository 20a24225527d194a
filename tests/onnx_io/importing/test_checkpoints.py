"""Checkpoints in which other tensors of a file trained still open whole.

The fixtures are in format 1. Each was saved after three Adam steps on `TOKENS`, by a version in
which the basis and both tied copies trained, the single number did not, and each sample had its own
token. Its `aux_states` hold the outputs that it gave.
"""

from pathlib import Path

import numpy as np
import pytest

import onnx_io
from singa_lite import autograd, layer, model, opt
from singa_lite.errors import CheckpointError
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_models import initializers, parse, random

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = np.array([[0, 6, 6], [2, 1, 0]])
BASIS = np.cos(np.pi / 8 * np.outer(np.arange(8) + 0.5, np.arange(8))).astype(np.float32)


def source():
    text = """(int64[2, 3] ids) => (float[2, 4, 7] y) {
        e = Gather(table, ids)  c = Concat<axis = 1>(tokens, e)  f = MatMul(c, basis)
        t = Tanh(f)  g = Mul(t, gate)  y = MatMul(g, head)
    }"""
    tokens, gate = np.tile(random(1, 1, 8), (2, 1, 1)), np.float32([1.3840711])
    table = random(7, 8)
    return parse(text, table=table, head=table.T, basis=BASIS, tokens=tokens, gate=gate)


def alone():
    return onnx_io.load(source())


def with_a_head():
    net = model.Sequential(alone(), layer.Linear(2))
    net.compile([TOKENS])
    return net


def step(net):
    net.optimizer((net.train()(TOKENS) ** 2).mean())


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("make", [alone, with_a_head])
def test_format_1_opens_whole_and_trains_on(make, bound, tmp_path):
    def opened(path):
        net = make()
        net.set_optimizer(opt.Adam(0.01, params=net if bound else None))
        return net, net.load_states(path)

    net, aux = opened(FIXTURES / f"{make.__name__}-v1.safetensors")
    assert_close(net(TOKENS), aux["y"])
    assert_close(
        run_in_onnxruntime(onnx_io.to_onnx(net, [TOKENS], dynamic_axes=False), [TOKENS]), aux["y"]
    )
    assert net.optimizer.step_counter.item() == 3

    before = {name: x.numpy() for name, x in net.get_states().items()}
    step(net)
    still = [n for n, x in net.get_states().items() if np.array_equal(x.numpy(), before[n])]
    assert [name.removeprefix("0.") for name in still] == ["basis"]

    net.save_states(tmp_path / "again.safetensors")
    again, _ = opened(tmp_path / "again.safetensors")
    for each in net, again:
        step(each)
    assert_close(again(TOKENS), net(TOKENS), tolerance=0)


def test_what_format_1_lacks_goes_back_to_the_files_values():
    net = alone()
    net.set_params({"gate": np.float32([5])})
    aux = net.load_states(FIXTURES / "alone-v1.safetensors")
    assert_close(net(TOKENS), aux["y"])


def test_a_newer_checkpoint_restores_the_basis_and_the_equal_copies(tmp_path):
    alone().save_states(tmp_path / "fresh.safetensors")
    net = alone()
    net.load_states(FIXTURES / "alone-v1.safetensors")
    net.load_states(tmp_path / "fresh.safetensors")
    for name, values in initializers(onnx_io.to_onnx(net)).items():
        np.testing.assert_array_equal(values, initializers(source())[name])


def test_a_misfit_changes_nothing():
    net = model.Sequential(alone(), layer.Linear(3))
    net.compile([TOKENS])
    names, want = list(net.get_states()), net(TOKENS)
    with pytest.raises(CheckpointError, match=r"'1\.W' has shape"):
        net.load_states(FIXTURES / "with_a_head-v1.safetensors")
    assert list(net.get_states()) == names
    assert_close(net(TOKENS), want, tolerance=0)


def test_a_constant_that_was_told_to_train_needs_no_telling_again(tmp_path):
    net, other = onnx_io.load(source(), trainable="basis"), alone()
    opt.SGD(0.1)(autograd.mse_loss(net(TOKENS), random(2, 4, 7)))
    net.save_states(tmp_path / "net.safetensors")
    other.load_states(tmp_path / "net.safetensors")
    assert_close(other(TOKENS), net(TOKENS), tolerance=0)
