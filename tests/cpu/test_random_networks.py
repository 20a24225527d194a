"""Random image networks, large enough for every kernel and layout, against NumPy alone."""

from functools import partial
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import singa_lite
from singa_lite import Tensor, jit, layer, opt
from singa_lite import autograd as ag
from singa_lite.core import operator
from singa_lite.core.eager_cache import Signature
from tests.checks import assert_close


def conv(x, n):
    size, channels = [1, 3, 3, 2, 5][n % 5], [x.shape[1], 48, 17, 64][n // 5 % 4]
    stride = 2 if n % 7 == 0 and min(x.shape[2:]) > 6 else 1
    return layer.Conv2d(channels, size, stride=stride, pad_mode="SAME_UPPER", bias=n % 2 == 0)


def branch(join):
    def make(x, n):
        inner = layer.Conv2d(x.shape[1], n % 2 * 2 + 1, padding=n % 2)
        return lambda x: join(x, inner(x))

    return make


def kink(x, n):
    """In float32 a last bit would flip a gradient, so that gets a smooth function instead."""
    return (
        [layer.ReLU(), layer.MaxPool2d(3, n % 2 + 1, 1)][n // 2 % 2] if x.dtype == "d" else ag.tanh
    )


PARTS = {
    "conv": conv,
    "another conv": conv,
    "depthwise": lambda x, n: layer.Conv2d(
        x.shape[1], 3, stride=n % 2 + 1, padding=1, group=x.shape[1]
    ),
    "transposed": lambda x, n: layer.ConvTranspose2d(16, 3, stride=1 + (x.shape[2] < 12)),
    "residual": branch(lambda x, y: x + y),
    "gate": branch(lambda x, y: x * ag.sigmoid(y.mean((2, 3), keepdims=True))),
    "join": branch(lambda x, y: ag.cat([y, x], 1) if x.shape[1] < 70 else ag.cat([x, y], 2)),
    "norm": lambda x, n: [layer.BatchNorm2d(), layer.InstanceNorm()][n % 2],
    "kink": kink,
    "pool": lambda x, n: layer.AvgPool2d(n % 2 + 2, n // 2 % 2 + 1, 1, count_include_pad=False),
    "pad": lambda x, n: layer.Pad((1, 0, 0, 2), ["constant", "edge"][n % 2]),
    "linear": lambda x, n: layer.Linear(n % 20 + 4),
    "mix channels": lambda x, n: layer.Sequential(
        lambda x: x.transpose(0, 2, 3, 1), layer.Linear(32), lambda x: x.transpose(0, 3, 1, 2)
    ),
    "halves": lambda x, n: (
        lambda x: x[:, : x.shape[1] // 2 + 1] * x[:, ::-1][:, : x.shape[1] // 2 + 1].tanh()
    ),
    "dropout": lambda x, n: layer.Dropout(0.2),
}


def train(parts, batches, wrap):
    singa_lite.seed(0)
    net, y = [], Tensor(batches[0])
    for name, n in parts:
        net.append(PARTS[name](y, n))
        y = net[-1](y)
    optimizer = opt.SGD(1e-6, momentum=0.9)

    def step(x):
        y = x
        for part in net:
            y = part(y)
        optimizer((y * np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)).sum())
        return y

    step, inputs = wrap(step), [Tensor(x, requires_grad=True) for x in batches]
    outputs = [step(x) for x in inputs]
    parameters = sorted(optimizer.state.slots, key=lambda p: p.node.number)
    moments = [optimizer.state[p].tensors["moments"] for p in parameters]
    return [*outputs, *[x.grad for x in inputs]], np.concatenate(
        [m.numpy().ravel() for m in moments]
    )


def compare(parts, shapes, dtype, wraps):
    rng, parts = np.random.default_rng(0), [("conv", 1), *parts]
    batches = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    with mock.patch.object(operator, "signature_of", lambda *_: Signature()):
        want = train(parts, batches, lambda step: step)
    for wrap in wraps:
        for got, expected in zip(train(parts, batches, wrap), want):
            assert_close(got, expected, 1e-4 if dtype is np.float32 else 1e-9)


def networks(names):
    return st.lists(
        st.tuples(st.sampled_from(sorted(names)), st.integers(0, 139)), min_size=3, max_size=7
    )


seeded = partial(settings, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
DTYPES = st.sampled_from([np.float32, np.float64])


@seeded(max_examples=25)
@given(
    parts=networks(PARTS),
    shape=st.tuples(*map(st.sampled_from, [(1, 3, 9), (3, 17, 32), (9, 16, 23), (8, 13, 20)])),
    dtype=DTYPES,
)
def test_kernels_match_numpy(parts, shape, dtype):
    compare(parts, [shape, shape], dtype, [jit, lambda step: step])


@seeded(max_examples=4)
@given(parts=networks(PARTS.keys() - {"linear"}), seed=st.integers(0, 999), dtype=DTYPES)
def test_kernels_match_numpy_as_sizes_vary(parts, seed, dtype):
    rng = np.random.default_rng(seed)
    sizes = rng.integers([1, 9, 8], [10, 34, 34], (5, 3))
    sizes = np.where(rng.random(3) < 0.7, sizes, sizes[0])  # Some axes stay fixed.
    compare(parts, [(n, 17, h, w) for n, h, w in sizes], dtype, [jit])
