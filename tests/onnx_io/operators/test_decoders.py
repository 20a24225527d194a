"""A language model as onnxruntime-genai writes it."""

import numpy as np
import pytest

import onnx_io
import singa_lite
from singa_lite import autograd, opt
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_models import parse, random

ANGLES = np.float32(np.arange(16)[:, None] * 0.7 ** np.arange(1, 9))
WEIGHTS = {"table": (20, 32), "gain": (32,), "qkv": (32, 64), "last_gain": (32,), "head": (32, 20)}


def decoder():
    """It chooses its rotary tables by the length, and takes the lengths from the mask."""
    text = """
    (int64[n, s] ids, int64[n, t] mask, float[n, 1, p, 16] keys, float[n, 1, p, 16] values)
        => (float[n, s, 20] logits, float[n, 1, t, 16] all_keys, float[n, 1, t, 16] all_values) {
        counts = ReduceSum(mask, second)  places = Sub(counts, one)  last = Cast<to = 6>(places)
        shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
        is_long = Greater(length, eight)
        cos, sin = If(is_long) <
            then_branch = a () => (float[16, 8] c, float[16, 8] s) {
                c = Identity(long_cos)  s = Identity(long_sin) },
            else_branch = b () => (float[16, 8] c, float[16, 8] s) {
                c = Identity(short_cos)  s = Identity(short_sin) }>
        x = Gather(table, ids)  h = SimplifiedLayerNormalization(x, gain)  packed = MatMul(h, qkv)
        seen, all_keys, all_values = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1, scale = 0.01>
            (packed, "", "", keys, values, last, total, cos, sin)
        y = com.microsoft.SkipSimplifiedLayerNormalization(x, seen, last_gain)
        logits = MatMul(y, head)
    }"""
    tables = {
        f"{name}_{wave.__name__}": wave(ANGLES / stretch)
        for name, stretch in (("short", 1), ("long", 4))
        for wave in (np.cos, np.sin)
    }
    domains = '"com.microsoft": 1'
    return parse(text, domains=domains, second=[1], one=1, eight=8, **WEIGHTS, **tables)


@pytest.mark.usefixtures("no_handover")
@pytest.mark.parametrize("use_graph", [False, True])
def test_it_trains_on_padded_prompts_and_then_generates(use_graph):
    net, optimizer = onnx_io.load(decoder()), opt.SGD(0.05)
    assert list(net.get_params()) == list(WEIGHTS)
    ids, nothing = np.arange(10).reshape(2, 5), random(2, 1, 0, 16)
    prompt = [ids, np.array([[1] * 5, [1, 1, 1, 0, 0]]), nothing, nothing]

    def step(*inputs):
        loss = autograd.softmax_cross_entropy(net(*inputs)[0].reshape(10, 20), ids.ravel() + 1)
        optimizer(loss)
        return loss

    run = singa_lite.jit(step) if use_graph else step
    losses = [run(*prompt).item() for _ in range(5)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.7 * losses[0]
    saved, (_, *cache) = onnx_io.to_onnx(net), net(*prompt)
    following = [ids[:, :1], np.array([[1] * 6, [1] * 4 + [0] * 2]), *[x.numpy() for x in cache]]
    for inputs in prompt, following:
        assert_close(net(*inputs), run_in_onnxruntime(saved, inputs))
