"""Products of half-precision operands, against NumPy's on the same numbers in float64."""

from dataclasses import replace

import numpy as np
import pytest

from singa_lite import Tensor, autograd, backend, dtypes
from singa_lite.backend import Window
from singa_lite.cpu.language import target
from tests.cpu.test_kernels import floats, has_epilogue, natively, plan_of

bfloat16 = dtypes.bfloat16


def cpu_with(vector_bytes, dot_product=True):
    host = target.host()
    features = host.features if dot_product else host.features.replace("+avx512", "-avx512")
    host = host if features == host.features else replace(host, cpu="x86-64-v3", vector_bytes=32)
    features = features if dot_product else features.replace("+bf16", "-bf16")  # Arm's.
    return target.targeting(
        replace(host, vector_bytes=min(vector_bytes, host.vector_bytes), features=features)
    )


def rounded(x):
    return backend.cast(x, dtype=bfloat16)


def check(product, a, b):
    """b is a float32 weight, which the kernel rounds for itself."""
    (got,) = natively(lambda a, b: product(a, rounded(b)), a := a.astype(bfloat16), b)
    want = product(a.astype("d"), rounded(b).astype("d"))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max())


@pytest.mark.parametrize(("vector_bytes", "dot_product"), [(64, 1), (32, 1), (16, 1), (32, 0)])
def test_a_matrix_product_at_each_vector_width(vector_bytes, dot_product):
    with cpu_with(vector_bytes, dot_product):
        check(backend.matmul, floats(7, 38), floats(38, 19))
        check(backend.matmul, floats(37, 7).T, floats(19, 37).T)


@pytest.mark.parametrize("dot_product", [True, False])
def test_a_convolution_and_its_adjoints(dot_product):
    settings = {"window": Window((3, 2), (2, 1), (1, 1), (1, 0, 1, 1)), "groups": 1}
    x, w, y = floats(3, 3, 7, 5), floats(5, 3, 3, 2), floats(3, 5, 4, 5)
    with cpu_with(64, dot_product):
        check(lambda x, w: backend.conv(x, w, **settings), x, w)
        check(lambda y, w: backend.conv_transpose(y, w, size=(7, 5), **settings), y, w)
        check(lambda x, y: backend.conv_weight_gradient(x, y, **settings), x, y)


def test_the_end_of_a_row_of_halves_without_16_bit_masks():
    with cpu_with(32, dot_product=False):
        for length in 9, 12, 15:
            x = floats(3, 16).astype(bfloat16)[:, :length]
            (y,) = natively(lambda x: backend.maximum(x, 0), x)
            assert y.tolist() == np.maximum(x, 0).tolist()


@pytest.mark.parametrize("kernel", [(2, 2), (4, 3)])
def test_a_depthwise_convolution_adds_in_float32(kernel):
    settings = {"window": Window(kernel, (1, 1), (1, 1), (1, 0, 0, 1)), "groups": 5}
    x, w = floats(2, 5, 6, 4), floats(5, 1, *kernel)
    check(lambda x, w: backend.conv(x, w, **settings), x, w)
    y = floats(*backend.conv(x, w, **settings).shape)
    check(lambda x, y: backend.conv_weight_gradient(x, y, **settings), x, y)


def test_a_convolution_rounds_its_own_result_ahead_of_a_sum():
    window = Window((1, 1), (1, 1), (1, 1), (0,) * 4)

    def totals(x, w):
        y = rounded(backend.conv(x, w, window=window, groups=1))
        return backend.sum(backend.cast(y, dtype=dtypes.float32), axes=(0, 2, 3))

    arrays = np.rint(30 * floats(2, 3, 40, 40)), np.rint(30 * floats(16, 3, 1, 1))
    assert any(map(has_epilogue, plan_of(totals, arrays).steps))
    np.testing.assert_array_equal(*natively(totals, *arrays), totals(*arrays))


def test_winograds_method_takes_the_same_rounded_operands():
    settings = {"window": Window((3, 3), (1, 1), (1, 1), (1,) * 4), "groups": 1}

    def conv(x, w):
        return backend.conv(x, w, **settings)

    x, w = floats(2, 64, 12, 12), floats(64, 64, 3, 3)
    with cpu_with(64, dot_product=False):
        steps = plan_of(lambda x, w: conv(rounded(x), rounded(w)), [x, w]).steps
        assert "convolve" in [step.kernel.__name__ for step in steps]
        check(conv, x, w)
        check(lambda x, y: backend.conv_weight_gradient(x, y, **settings), x, floats(*x.shape))


@pytest.mark.parametrize("half", [dtypes.float16, bfloat16], ids=str)
def test_half_precision_weights_are_read_as_they_are_stored(half):
    def project(x, w):
        return backend.matmul(x, backend.cast(w, dtype=dtypes.float32))

    x, w = floats(1, 37), floats(37, 19).astype(half)
    assert [step.label for step in plan_of(project, [x, w]).steps if "cast" in step.label] == []
    want = x.astype("d") @ w.astype("d")
    np.testing.assert_allclose(natively(project, x, w)[0], want, atol=1e-5)

    with autograd.profile() as profile:
        y = Tensor(x) @ Tensor(w)
    assert "Cast" not in str(profile) and y.dtype == np.float32
    np.testing.assert_allclose(y.numpy(), want, atol=1e-5)
