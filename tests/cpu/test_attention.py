"""The attention kernels against the primitives' NumPy meaning."""

import math

import numpy as np
import pytest

import singa_lite
from singa_lite import backend, dtypes
from singa_lite.backend import attention
from singa_lite.backend.attention import Operands, Weighting
from singa_lite.cpu.kernels.attention.kernels import KEYS, QUERIES
from tests.checks import assert_close
from tests.cpu import test_varying_sizes as varying
from tests.cpu.test_bfloat16 import cpu_with
from tests.cpu.test_kernels import check, every_width, floats, natively, rng  # noqa: F401

DRAW = np.array([123456789, 4000000000, 7], np.uint32)


def both_ways(weighting, *extras, of_mask=False):
    """y and the gradients, as a function of dy, q, k, v and the operands that `extras` names."""

    def function(dy, q, k, v, *rest):
        x = Operands(q, k, v, np.asarray(0.3, q.dtype), **dict(zip(extras, rest)))
        arrays, settings = x.given().values(), {"names": (*x.given(),), "weighting": weighting}
        flat = attention.attention(*arrays, **settings)
        y, statistics = attention.unpacked(flat, attention.result_shapes(x))
        expected = backend.sum(dy * y, axes=(3,))
        flat = attention.attention_gradient(
            dy, statistics, expected, *arrays, **settings, of_mask=of_mask
        )
        return [y, *attention.unpacked(flat, attention.gradient_shapes(x, of_mask))]

    return function


def operands(queries, keys, key_size=5, value_size=19, make=floats, batch=2):
    """dy, q, k and v, with two heads of queries for each head of keys."""
    return [
        make(batch, 4, queries, value_size),
        make(batch, 4, queries, key_size),
        make(batch, 2, keys, key_size),
        make(batch, 2, keys, value_size),
    ]


@pytest.mark.usefixtures("every_width")
def test_every_option_at_the_edges_of_blocks():
    weighting = Weighting(is_causal=True, softcap=2.0, dropout=0.3)
    function = both_ways(weighting, "mask", "scored", "draw", of_mask=True)
    for queries, keys in (7, 3), (17, 33), (QUERIES + 1, KEYS - 1), (QUERIES + 9, 2 * KEYS + 5):
        mask, scored = floats(4, queries, keys), rng.random((2, 1, 1, keys)) < 0.8
        mask[:, 2], mask[1, :, : keys // 2] = -math.inf, -math.inf
        check(function, *operands(queries, keys), mask, scored, DRAW)


@pytest.mark.usefixtures("every_width")
def test_one_query_for_each_head_with_a_bool_mask():
    for keys in 3, KEYS + 3:
        mask = rng.random((2, 4, 1, keys)) < 0.5
        check(both_ways(Weighting(), "mask"), *operands(1, keys, 64, 64), mask)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("hiding", [None, -math.inf, np.finfo(np.float32).min])
def test_masks_that_hide_whole_blocks(hiding):
    length = 2 * KEYS + 21
    distance = np.arange(length)[:, None] - np.arange(length)
    is_past, is_early = distance >= 0, np.arange(length) < np.reshape([30, KEYS + 9], (2, 1, 1, 1))
    # A window, and padding on each side. On the left, it leaves the first queries nothing to see.
    for shown in is_past & (distance < 40), is_early, is_past & ~is_early:
        mask = shown if hiding is None else np.where(shown, 0, hiding).astype(np.float32)
        check(both_ways(Weighting(), "mask"), *operands(length, length), mask)


def test_long_sequences_have_the_same_bits_on_any_number_of_threads():
    function, arrays = both_ways(Weighting(is_causal=True)), operands(1160, 790, 64, 64, batch=1)
    threads, results = singa_lite.get_num_threads(), []
    try:
        for count in 1, 3:
            singa_lite.set_num_threads(count)
            results.append(natively(function, *arrays))
    finally:
        singa_lite.set_num_threads(threads)
    assert_close(*results, 0)
    assert_close(results[0], function(*arrays), 1e-5)


def test_the_largest_heads_that_the_kernels_take():
    arrays = [x * 0.1 for x in operands(5, 9, 1024, 1023, batch=1)]
    check(both_ways(Weighting()), *arrays)


def test_operands_that_lie_any_way():
    dy, q, k, v = operands(9, 21)
    dy, q, k = np.broadcast_to(dy[..., :1], dy.shape), q[:, :, ::-1], np.asfortranarray(k)
    check(both_ways(Weighting(), "mask", of_mask=True), dy, q, k, v, floats(21, 9).T)


def test_one_plan_serves_every_batch_and_length():
    def specs(batch, queries, keys):
        mask = varying.floats(batch, 1, 1, keys)
        return [*operands(queries, keys, make=varying.floats, batch=batch), mask]

    function = both_ways(Weighting(is_causal=True), "mask", of_mask=True)
    plan = varying.Varying(function, specs, (3, 20, 20))
    plan.check((2, 2, 2), (5, 33, 70), (2, 4 * QUERIES + 1, 4 * KEYS), (4, 19, 5))


@pytest.mark.parametrize("vector_bytes", [64, 16])
def test_bfloat16_operands_at_odd_sizes(vector_bytes):
    def function(*halves):
        wide = [backend.cast(x, dtype=dtypes.float32) for x in halves]
        return both_ways(Weighting(is_causal=True))(*wide)

    for queries, keys in (7, 3), (QUERIES + 9, KEYS + 5):
        halves = [x.astype(dtypes.bfloat16) for x in operands(queries, keys, batch=1)]
        with cpu_with(vector_bytes):
            results = natively(function, *halves)
        for got, want in zip(results, function(*halves)):  # The kernels round the weights too.
            np.testing.assert_allclose(got, want, rtol=0, atol=2**-7 * np.abs(want).max())
