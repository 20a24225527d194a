import numpy as np
import pytest

import onnx_io
from singa_lite import Tensor, autograd, jit, layer
from singa_lite.errors import ShapeError
from tests.checks import as_list, assert_close, run_in_onnxruntime

torch = pytest.importorskip("torch")
XS = np.random.default_rng(0).standard_normal((3, 2, 4), "f")
GATES_IN_PYTORCH = {"RNNCell": [0], "GRUCell": [1, 0, 2], "LSTMCell": [0, 3, 1, 2]}


def last_state(cell, xs):
    state = None
    for t in range(3):
        state = cell(xs[t], state)
    return as_list(state)


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("RNNCell", (False, "relu")), ("RNNCell", ()), ("GRUCell", ()), ("LSTMCell", ())],
)
def test_cell_is_pytorchs(name, settings, wrap):
    ours, theirs = (getattr(module, name)(4, 5, *settings) for module in (layer, torch.nn))

    def converted(tensors):
        order = GATES_IN_PYTORCH[name]
        W, R, *B = (torch.cat([x.detach().split(5)[i] for i in order]).numpy() for x in tensors)
        return [W, R, np.concatenate(B)] if B else [W, R]

    def step(xs):
        state = last_state(ours, xs)
        return *state, *autograd.grad(sum(state).sum(), list(ours.get_params().values()))

    ours.set_params(dict(zip("WRB", converted(theirs.parameters()))))
    state = last_state(theirs, torch.tensor(XS))
    sum(state).sum().backward()
    want = [*[s.detach() for s in state], *converted(p.grad for p in theirs.parameters())]
    step = wrap(step)
    for _ in range(3):
        assert_close(step(Tensor(XS)), want)


def test_a_lazy_cell_takes_one_sample_and_exports():
    cell = layer.LSTMCell(5)
    alone, want = last_state(cell, XS[:, 0]), last_state(cell, XS)
    assert_close(alone, [state[0] for state in want])
    proto = onnx_io.to_onnx(
        lambda xs: last_state(cell, xs), [Tensor(XS)], dynamic_axes={"input": {0: None, 1: "batch"}}
    )
    assert_close(run_in_onnxruntime(proto, [XS]), want)


@pytest.mark.parametrize("arguments", [(XS,), (XS[0], np.zeros((2, 5), "f"))])
def test_a_sequence_or_half_a_state_is_refused(arguments):
    with pytest.raises(ShapeError, match="LSTMCell needs"):
        layer.LSTMCell(4, 5)(*arguments)
