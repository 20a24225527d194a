import numpy as np
import pytest

import onnx_io
import singa_lite
from singa_lite import Tensor, jit, tensor
from singa_lite import autograd as ag
from singa_lite.errors import ArgumentError
from tests.checks import assert_close, run_in_onnxruntime

WEIGHTS = np.array([[0, 1, 0, 2, 5, 0], [3, 0, 3, 0, 0, 2]], "f")


def all_draws(x):
    return (
        ag.randint(-3, 1000, (x.shape[0], 5)),
        ag.randint(2**40, (4,)),
        tensor.randperm(20),
        ag.multinomial(x, 20, replacement=True),
        (x + 1).multinomial(6),
        ag.rand_like(x),
        ag.randn_like(x),
        ag.randint_like(x, 100),
    )


@pytest.fixture(autouse=True)
def seeded():
    singa_lite.seed(0)


def test_draws_are_fresh_on_every_call_and_alike_in_both_modes():
    runs, batches = [], [Tensor(WEIGHTS.repeat(n, 0)) for n in (1, 1, 1, 2, 3, 4)]
    for function in all_draws, jit(all_draws):
        singa_lite.seed(1)
        runs.append([function(x) for x in batches])
    for eager, compiled in zip(*runs):
        assert_close(compiled, eager)
    assert not any(np.array_equal(a, b) for a, b in zip(runs[1][1], runs[1][2]))


def test_an_exported_file_draws_too():
    proto = onnx_io.to_onnx(all_draws, [Tensor(WEIGHTS)])
    small, large, order, chosen, distinct, *_ = run_in_onnxruntime(proto, [WEIGHTS])
    assert small.min() >= -3 and small.max() < 1000 and 2**24 < large.max() < 2**40
    assert sorted(order) == list(range(20)) != list(order)
    assert np.take_along_axis(WEIGHTS, chosen, 1).all()
    assert (np.sort(distinct) == np.arange(6)).all()


def test_randint_is_uniform_in_high_and_low_bits():
    assert_close(
        np.bincount(ag.randint(2, 5, 30000).numpy()) / 1e4, np.array([0, 0, 1, 1, 1]), 0.03
    )
    large = ag.randint(2**62, (20000,)).numpy()
    assert_close([(large >> bit & 1).mean() for bit in range(62)], [0.5] * 62, 0.02)


def test_every_order_is_as_likely():
    orders = [tuple(ag.randperm(3).tolist()) for _ in range(600)]
    assert all(70 < orders.count(order) < 130 for order in set(orders)) and len(set(orders)) == 6
    assert ag.randperm(0).shape == (0,)


@pytest.mark.parametrize("classes", [1, 2, 3, 4, 5, 8, 9])
def test_multinomial_follows_the_weights(classes):
    weights = np.array([2.0, 0, 1, 3, 1, 0, 0, 4, 2])[:classes]
    counts = np.bincount(ag.multinomial(weights, 20000, True).numpy(), minlength=classes)
    assert_close(counts / 20000, weights / weights.sum(), 0.012)
    assert not counts[weights == 0].any()


def test_without_replacement_each_place_is_distributed_as_pytorchs():
    torch = pytest.importorskip("torch")
    weights = np.tile(WEIGHTS[0], (20000, 1))
    want = torch.multinomial(torch.tensor(weights), 3, generator=torch.Generator().manual_seed(0))
    for ours, theirs in zip(ag.multinomial(weights, 3).numpy().T, want.numpy().T):
        assert_close(np.bincount(ours) / 20000, np.bincount(theirs) / 20000, 0.02)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_like_forms_keep_the_dtype(dtype):
    x = tensor.zeros(20000, getattr(tensor, dtype))
    assert ag.rand_like(x).dtype == ag.randn_like(x).dtype == ag.randint_like(x, 3).dtype == x.dtype
    assert 0.99 < ag.rand_like(x).max().item() < 1


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
@pytest.mark.parametrize("weights", [[1, -1, 1], [1, np.nan, 1], [1, np.inf, 1], [0, 0, 1]])
def test_bad_weights_are_refused(weights, wrap):
    with pytest.raises(ArgumentError, match="multinomial needs"):
        wrap(lambda x: ag.multinomial(x, 2))(Tensor(weights, "f")).numpy()


@pytest.mark.parametrize("arguments", [(3, 3, (2,)), (0, 5), (0, 300, (2,), "uint8")])
def test_bad_ranges_are_refused(arguments):
    with pytest.raises(ArgumentError):
        ag.randint(*arguments)
