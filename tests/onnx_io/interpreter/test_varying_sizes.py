"""A file's arithmetic on shapes is worked out as sizes, so one recording serves every shape."""

import numpy as np
import onnx.parser
import pytest

import onnx_io
from singa_lite import jit
from tests.checks import assert_close, run_in_onnxruntime

START = """
    <ir_version: 9, opset_import: ["": 20]>
    g (float[B, L, 6] x) => (float[?, ?, ?] y)
    <int64 i0 = {0}, int64 i1 = {1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
     int64[1] three = {3}, int64[1] rest = {-1}, int64[1] end = {9223372036854775807}> {
    s = Shape(x)
    batch = Slice(s, zero, one)
    count = Gather(s, i1)
    length = Unsqueeze(count, zero)
"""
BODIES = {
    "heads": """
        rows = Mul(batch, length)
        width = Gather(s, two)
        half = Div(width, two)
        target = Concat<axis = 0>(rows, rest, half)
        y = Reshape(x, target)
    """,
    "expand as PyTorch writes it": """
        asked = Concat<axis = 0>(length, rest, rest)
        rank = Shape(asked)
        ones = ConstantOfShape<value = int64[1] {1}>(rank)
        minus = Mul(ones, rest)
        keeps = Equal(asked, minus)
        target = Where(keeps, ones, asked)
        first = Slice(x, zero, one, zero)
        y = Expand(first, target)
    """,
    "causal mask": """
        positions = Range(i0, count, i1)
        column = Unsqueeze(positions, one)
        seen = LessOrEqual(positions, column)
        mask = Cast<to = 1>(seen)
        y = MatMul(mask, x)
    """,
    "pad to a multiple": """
        over = Mod(length, three)
        more = Sub(end, end)
        missing = Sub(three, over)
        widths = Concat<axis = 0>(zero, zero, zero, more, missing, zero)
        y = Pad(x, widths)
    """,
    "halves": """
        middle = Div(length, two)
        tail = Slice(x, middle, end, one)
        times = Concat<axis = 0>(one, one, batch)
        y = Tile(tail, times)
    """,
    "a size as a number": """
        n = Cast<to = 1>(count)
        root = Sqrt(n)
        y = Div(x, root)
    """,
    "a range of floats": """
        limit = Cast<to = 1>(count)
        first = Cast<to = 1>(i0)
        step = Cast<to = 1>(i1)
        positions = Range(first, limit, step)
        column = Unsqueeze(positions, one)
        y = Mul(x, column)
    """,
    "a choice between sizes": """
        is_long = Greater(length, three)
        kept = Where(is_long, length, three)
        target = Concat<axis = 0>(batch, kept, rest)
        y = Reshape(x, target)
    """,
}


@pytest.mark.parametrize("name", BODIES)
def test_a_third_shape_is_not_recorded_again(name):
    proto = onnx.parser.parse_model(START + BODIES[name] + "}")
    compiled, counts = jit(onnx_io.load(proto).eval().forward), []
    for batch, length in (2, 5), (3, 7), (6, 6), (4, 12), (9, 4):
        x = np.random.default_rng(0).standard_normal((batch, length, 6), np.float32)
        assert_close(compiled(x), run_in_onnxruntime(proto, [x]))
        recording = compiled._recording
        counts.append((recording.entries_made, sum(map(len, recording.segments.values()))))
    assert counts[1:] == [(2, 2)] * 4
