"""Where PyTorch's gradient is finite, that of its export is the same."""

import io
import warnings

import numpy as np
import onnx
import pytest

import onnx_io
from singa_lite import Tensor, jit
from singa_lite import autograd as ag
from tests.checks import assert_close
from tests.onnx_models import parse

torch = pytest.importorskip("torch")
F = torch.nn.functional

# Silence, a constant, and two equal rows that hold a zero.
X = torch.tensor([[0.0, 0, 0, 0], [2, 2, 2, 2], [1, 0, 3, 0.5], [1, 0, 3, 0.5]])
VISIBLE = torch.ones(4, 4).tril().bool() & (torch.arange(4) > 0)


def attend(x, mask):
    heads = x[None, None]
    return F.scaled_dot_product_attention(heads, heads + 1, heads - 1, mask)


def spectrum(x):
    return torch.stft(x, 2, 1, window=torch.ones(2), center=False, return_complex=True)


BOTH_EXPORTERS = {
    "attention with a hidden row": lambda x: attend(x, VISIBLE),
    "std": lambda x: x.std(1),
    "std_mean": lambda x: sum(torch.std_mean(x, 1, unbiased=False)),
    "standardised": lambda x: (x - x.mean(1, True)) / (x.std(1, keepdim=True) + 0.1),
    "norm": lambda x: x.norm(dim=1),
    "frobenius norm": lambda x: torch.linalg.matrix_norm(x.reshape(4, 2, 2)),
    "3-norm": lambda x: torch.linalg.vector_norm(x, 3, dim=1),
    "negative norm": lambda x: torch.linalg.vector_norm(x, -1, dim=1),
    "half-norm": lambda x: torch.linalg.vector_norm(x, 0.5, dim=1),
    "pairwise_distance": lambda x: F.pairwise_distance(x, x[2], eps=0.0),
    "normalize": lambda x: F.normalize(x, eps=0.1),
    "lp_pool": lambda x: F.lp_pool1d(x[None, 1:], 2, 2),
    "layer_norm": lambda x: F.layer_norm(x, (4,), eps=0.1),
    "prod": lambda x: x.prod(1),
    "power of zero": lambda x: x**1.5,
    "masked logarithm": lambda x: torch.where(x > 0, x.clamp(min=0.1).log(), 0),
    "masked log_softmax": lambda x: x.masked_fill(~VISIBLE.T[1], -torch.inf).log_softmax(1).exp(),
}
OLD_EXPORTER = {
    "cdist": lambda x: torch.cdist(x, x),
    "4-cdist": lambda x: torch.cdist(x, x, p=4.0),
}
NEW_EXPORTER = {
    "attention with a row of -inf": lambda x: attend(x, torch.where(VISIBLE, 0, -torch.inf)),
    "magnitude of silence": lambda x: spectrum(x).abs(),
    "power of silence": lambda x: spectrum(x).abs() ** 2,
    "magnitude of an rfft": lambda x: torch.fft.rfft(x).abs(),
    "complex magnitude": lambda x: torch.complex(x, x * 2).abs(),
    "sinc": torch.sinc,
    "xlogy": lambda x: torch.xlogy((X > 0).float(), x + 1),
    "softplus": lambda x: F.softplus(x * 100, beta=2),
    "dist": lambda x: torch.dist(x[2], x[3]),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x + 1, eps=0.1),
    "angle": lambda x: torch.atan2(x, x * x),
}


class Each(torch.nn.Module):
    """One export serves all the patterns, each with an input of its own."""

    def __init__(self, patterns):
        super().__init__()
        self.patterns = patterns

    def forward(self, *xs):
        return tuple(pattern(x) for pattern, x in zip(self.patterns.values(), xs))


def exported(module, inputs, dynamo):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:  # Before opset 23 its attention gives a hidden row other values than PyTorch's.
            program = torch.onnx.export(module.eval(), inputs, verbose=False, opset_version=23)
            return program.model_proto
        torch.onnx.export(module.eval(), inputs, file := io.BytesIO(), dynamo=False)
        return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_gradients_match_pytorch(dynamo):
    patterns = BOTH_EXPORTERS | (NEW_EXPORTER if dynamo else OLD_EXPORTER)
    module, inputs = Each(patterns), tuple(X.clone().requires_grad_() for _ in patterns)
    net = onnx_io.load(exported(module, inputs, dynamo))

    def loss(outputs):
        return sum((y + 1).sin().sum() for y in outputs)

    def gradients(*xs):
        return ag.grad(loss(net(*xs)), xs)

    want = torch.autograd.grad(loss(module(*inputs)), inputs)
    assert [name for name, g in zip(patterns, want) if not g.isfinite().all()] == []
    for run in gradients, *[jit(gradients)] * 3:
        got = run(*[Tensor(X.numpy(), requires_grad=True) for _ in patterns])
        pairs = zip(patterns, got, want)
        wrong = {name: (a, b) for name, a, b in pairs if not np.allclose(a, b, 1e-3, 1e-4)}
        assert wrong == {}


def gradient_of(function, values):
    x = Tensor(values, requires_grad=True)
    function(x).sum().backward()
    return x.grad.numpy()


def test_a_nan_that_is_used_still_reaches_the_gradient():
    net = onnx_io.load(
        parse("""(float[2, 2] x) => (float[2, 2] y) <bool[2, 1] kept = {0, 1}> {
            p = Softmax (x)  y = Where (kept, p, x)
        }""")
    )
    assert_close(gradient_of(net, [[-np.inf] * 2] * 2), np.array([[1, 1], [np.nan, np.nan]]))


def test_operators_that_python_calls_keep_their_infinities():
    assert np.isposinf(gradient_of(ag.sqrt, [0.0])) and np.isposinf(
        gradient_of(lambda x: x**0.5, [0.0])
    )
    assert np.isnan(gradient_of(lambda x: ag.where(False, ag.softmax(x), 0), [[-np.inf] * 2])).all()
