"""What PyTorch's exporters make of small modules, against `named_parameters()` and the module.

The default run takes a few through the older exporter. `-m download` takes all through both.
"""

from functools import cache

import numpy as np
import pytest

import onnx_io
from singa_lite import autograd
from tests.checks import assert_close
from tests.onnx_models import op_types

torch = pytest.importorskip("torch")
from tests.onnx_io.importing.torch_modules import MODULES, built, example, exported  # noqa: E402

QUICK = "class token", "cloned layers", "input mean", "learned affine", "spectrogram", "tied"
CASES = [
    pytest.param(
        name,
        dynamo,
        trained,
        marks=[] if name in QUICK and not dynamo else [pytest.mark.download],
        id=f"{name}-{'dynamo' if dynamo else 'script'}-{'trained' if trained else 'fresh'}",
    )
    for name in MODULES
    for dynamo in (False, True)
    for trained in (False, True)
]
UNUSED_ROWS = {"bert": 4 * 8 + 8, "gpt-2": 4 * 8}
"""At fixed sizes, the newer exporter keeps only the position and type embeddings that are read."""

pytestmark = [
    pytest.mark.filterwarnings("default"),
    pytest.mark.parametrize("name, dynamo, trained", CASES),
]


@cache
def file_of(name, dynamo, trained):
    """Fresh modules are exported at a batch of two, and trained ones at a batch of one."""
    x = example(MODULES[name][1], batch=1 if trained else 2)
    return exported(built(name, trained), x, dynamo=dynamo)


def test_the_parameters_are_the_modules(name, dynamo, trained):
    net = onnx_io.load(file_of(name, dynamo, trained))
    wanted = {n: p for n, p in built(name, trained).named_parameters() if p.requires_grad}
    lost = UNUSED_ROWS.get(name, 0) if dynamo else 0
    assert sum(p.size for p in net.get_params().values()) + lost == sum(
        p.numel() for p in wanted.values()
    )
    known = {alias for own, others in net.aliases().items() for alias in (own, *others)}
    # The older exporter joins a recurrent layer's parameters, and keeps only the layer's name.
    unknown = {n for n in wanted if n not in known and (dynamo or not n.startswith("rnn."))}
    # The newer one knows BERT's tied bias only by its second name, decoder.bias.
    assert unknown == ({"net.cls.predictions.bias"} if name == "bert" and dynamo else set())


def test_another_batch_gives_the_modules_values_and_gradients(name, dynamo, trained):
    net, module = onnx_io.load(file_of(name, dynamo, trained)), built(name, trained)
    x = example(MODULES[name][1], batch=3)
    want, got = module(x), net(x.numpy())
    assert_close(got, want.detach().numpy(), 1e-4)
    assert "Loop" not in op_types(onnx_io.to_onnx(net, [x.numpy()]))
    if name in ("temperature", "state space") and dynamo:
        return  # The file holds the exponential of a parameter, whose gradient is another.

    # Exporters transpose and reorder, which leaves the length of the gradient as it is.
    seed = torch.randn_like(want)
    theirs = torch.autograd.grad(want, [p for p in module.parameters() if p.requires_grad], seed)
    ours = autograd.grad(got, list(net.get_params().values()), seed.numpy())
    squares = [sum(np.square(g.numpy()).sum() for g in each) for each in (ours, theirs)]
    assert squares[0] == pytest.approx(squares[1], rel=1e-3)
