"""A view of a parameter that is assigned to a layer follows that parameter."""

import copy
import pickle

import numpy as np
import pytest

import onnx_io
import singa_lite
from singa_lite import Parameter, autograd, layer, model, opt
from tests.checks import assert_close, run_in_onnxruntime

IDS = np.arange(5)
VIEWS = [
    lambda W: W.T,
    lambda W: W.reshape(3, 5),
    lambda W: W[::-1].unsqueeze(0).swapaxes(1, 2)[0],
    lambda W: autograd.transpose(W, (1, 0))[:, :5],
    lambda W: W[:5].flatten().astype(np.float64).reshape(3, 5),
]


class Tied(model.Model):
    def __init__(self, view=VIEWS[0], sizes=(3, 5)):
        singa_lite.seed(0)
        self.head, self.table = layer.Linear(*sizes, bias=False), layer.Embedding(5, 3)
        self.head.W = view(self.table.W)

    def forward(self, ids):
        return self.head(self.table(ids))


def train(forward, compiled=lambda step: step):
    optimizer = opt.SGD(0.5)
    step = compiled(lambda: optimizer(autograd.softmax_cross_entropy(forward(IDS), IDS)))
    for _ in range(3):
        step()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("sizes", "compiled"), [((3, 5), lambda f: f), ((5,), singa_lite.jit)])
def test_a_tie_trains_as_the_view_in_forward_does(view, sizes, compiled):
    net = pickle.loads(pickle.dumps(Tied(view, sizes)))
    table = copy.deepcopy(net.table)
    train(net, compiled)
    train(lambda ids: table(ids) @ view(table.W))
    assert_close([net.table.W, net.head.W], [table.W, view(table.W)])
    assert list(net.get_states()) == ["table.W"]


def test_a_tie_holds_through_freezing_loading_and_export(tmp_path):
    net, fresh = Tied(), Tied()
    net.head.W = net.freeze().table.W.T
    train(net.unfreeze())
    net.save_states(tmp_path / "net")
    fresh.load_states(tmp_path / "net")
    table = net.table.W.numpy()
    assert_close(fresh(IDS), table @ table.T)
    proto = onnx_io.to_onnx(net, [IDS])
    assert_close(run_in_onnxruntime(proto, [IDS]), table @ table.T)
    assert [x.name for x in proto.graph.initializer if len(x.dims) == 2] == ["table.W"]


def test_merging_lora_into_a_tied_head_leaves_the_table_alone():
    net = Tied()
    layer.add_lora(net, rank=2)
    table = net.table.W.numpy()
    train(net)
    before = net(IDS)
    layer.merge_lora(net)
    assert_close([net(IDS), net.table.W], [before, table])


def test_a_detached_view_is_a_snapshot_and_a_lone_source_is_owned():
    net = Tied()
    net.start = net.table.W.detach().T
    train(net)
    assert not np.allclose(net.start, net.head.W)
    head = net.head
    del net
    assert [p.shape for p in head.get_params().values()] == [(5, 3)]


def test_a_checkpoint_of_a_head_that_was_untied_unties_it(tmp_path):
    net, fresh = Tied(), Tied()
    net.head.W = Parameter(net.head.W * 2)
    net.save_states(tmp_path / "net")
    fresh.load_states(tmp_path / "net")
    assert_close(fresh(IDS), net(IDS))
    assert list(fresh.get_params()) == ["head.W", "table.W"]
