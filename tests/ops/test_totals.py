"""Totals are kept wider than their terms, without a wider copy of the terms."""

import tracemalloc

import numpy as np
import pytest
from scipy import special

from singa_lite import Tensor, dtypes, jit
from singa_lite import autograd as ag

MANY = 70_000  # More than float16 can hold.
HALF_CASES = {
    "cumsum": (lambda x: x[:3000].cumsum(), lambda x: x[:3000].cumsum()),
    "long cumsum": (lambda x: x[:50_000].cumsum(), lambda x: x[:50_000].cumsum()),
    "prod": (lambda x: (x[:6].reshape(3, 2) * [[512], [512], [2**-9]]).astype(x.dtype).prod(0),
             lambda x: x[:6].reshape(3, 2).prod(0) * 512),
    "var": (lambda x: x.var(ddof=1), lambda x: x.var(ddof=1)),
    "std": (lambda x: (x * 4096).std(), lambda x: (x * 4096).std()),
    "logsumexp": (ag.logsumexp, special.logsumexp),
    "log_softmax": (lambda x: ag.log_softmax(x * 0, 0), lambda x: special.log_softmax(x * 0)),
    "softmax": (lambda x: ag.softmax(x * 0, 0).sum(), lambda x: 1),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("name", HALF_CASES)
def test_half_precision_adds_up_in_float32(name, dtype):
    function, reference = HALF_CASES[name]
    values = np.resize([1, 1.25], MANY)
    got = function(Tensor(values, dtype))
    assert got.dtype == dtype
    np.testing.assert_allclose(got.numpy().astype(float), reference(values), rtol=1e-2)


@pytest.mark.parametrize("reduction", ["mean", "max"])
@pytest.mark.parametrize("mode", [lambda f: f, jit], ids=["eager", "graph"])
def test_a_half_precision_gradient_is_shared_among_many(reduction, mode):
    x = Tensor(np.ones(MANY, np.float16), requires_grad=True)
    (gradient,) = mode(lambda x: ag.grad(getattr(x, reduction)() * 1000, [x]))(x)
    np.testing.assert_allclose(gradient.numpy(), 1000 / MANY, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_, np.int16])
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_integers_are_totalled_without_a_wider_copy(reduction, axis, dtype):
    values = np.random.default_rng(0).integers(0, 256, (2000, 2000), np.uint8).astype(dtype)
    x = Tensor(values)
    getattr(x[:1000], reduction)(axis)  # Compiling takes memory of its own.
    tracemalloc.start()
    try:
        got = getattr(x, reduction)(axis).numpy()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes
    np.testing.assert_allclose(got, getattr(values, reduction)(axis), rtol=1e-6)
