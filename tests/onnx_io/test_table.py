import itertools

import numpy as np
import pytest

import onnx_io
from onnx_io.table import READERS, WRITERS, Mapping, add, reads, writes
from singa_lite import Tensor, jit
from singa_lite import autograd as ag
from singa_lite.core.context import as_one_call
from tests.onnx_nodes import node


@pytest.mark.parametrize(
    "register",
    [
        lambda: reads("Relu")(print),
        lambda: writes(ag.Softmax, since=13)(print),
        lambda: add(Mapping(ag.Concat, "Concat")),
    ],
)
def test_a_repeated_key_is_an_error(register):
    def entries():
        return dict(READERS["Relu"]), dict(READERS["Concat"]), dict(WRITERS[ag.Softmax])

    before = entries()
    with pytest.raises(ValueError, match="already has a"):
        register()
    assert entries() == before


def test_a_users_reader_replaces_ours_and_their_earlier_one(monkeypatch):
    monkeypatch.setitem(READERS, "Relu", dict(READERS["Relu"]))
    sample = node("Relu", np.float32([-1, 2]))
    for factor in 2, 3:
        onnx_io.register_operator("Relu")(lambda node, x, factor=factor: x * factor)
        assert onnx_io.load(sample.model)(*sample.arrays).tolist() == [-factor, 2 * factor]


def compiled_as_one_call(sample):
    """Graph mode may skip the Python of such a call, unless a reader says otherwise."""
    net = onnx_io.load(sample.model)
    return jit(lambda x: as_one_call("the file", net, x))


def test_graph_mode_runs_a_users_reader_on_every_call(monkeypatch):
    monkeypatch.setitem(READERS, "Relu", {})
    factors = itertools.count()
    onnx_io.register_operator("Relu")(lambda node, x: x * next(factors))
    compiled = compiled_as_one_call(node("Relu", np.float32([1])))
    assert [compiled(Tensor([1.0])).item() for _ in range(6)] == list(range(6))


def test_a_seeded_node_draws_the_same_stream_in_graph_mode():
    sample, x = node("RandomUniformLike", np.float32([0, 0]), seed=3.0), Tensor([0.0, 0])
    eager, compiled = onnx_io.load(sample.model), compiled_as_one_call(sample)
    draws = [compiled(x).tolist() for _ in range(6)]
    assert draws == [eager(x).tolist() for _ in range(6)] and draws[4] != draws[5]
