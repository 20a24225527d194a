"""A file of any fixed batch gives what its samples give alone, or says that it has no batch."""

import numpy as np
import onnx
import pytest

import onnx_io
from singa_lite import Tensor, autograd, layer
from singa_lite.errors import ShapeError
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_models import op_types, parse, random, trained

F = np.float32
X = random(5, 4, 6) * F([1, 100, 0.01, 1, 3]).reshape(5, 1, 1)


def exported_at(batch, body, length=4):
    """One module as a file with `batch` written into its sizes."""
    stored = {
        "zero": [0], "one": [1], "two": [2], "first": np.int64(0), "last": [-1], "w": (6, 6),
        "span": F(3), "token": (1, 1, 6), "all": [batch], "same": [batch, -1, 6],
        "rows": [-1, 6], "heads": [-1, batch * 2, 3], "tokens": [batch, 1, 6],
        "steps": [-1, batch, 6], "wide": [batch, 4, 12], "pads": [0, 1, 0, 0, 0, 0],
        "places": np.arange(batch)[:, None] * 24 + [3, 1], "gates": (1, 18, 6),
        "state": np.zeros((1, batch, 6), F),
        "grid": np.tile(random(1, 4, 6), (batch, 1, 1)).round(),
    }  # fmt: skip
    used = {name: x for name, x in stored.items() if f" {name}," in body or f" {name})" in body}
    return parse(f"(float[{batch}, {length}, 6] x) => (float[] y) {{ {body} }}", **used)


def alone(body, x):
    proto = exported_at(1, body, x.shape[1])
    return np.concatenate([run_in_onnxruntime(proto, [sample[None]])[0] for sample in x])


APART = [
    "r = Reshape(x, rows)  h = Gemm(r, w)  y = Reshape(h, same)",
    """t = Transpose<perm = [1, 0, 2]>(x)  h = Reshape(t, heads)  s = Softmax(h)
       u = Reshape(s, steps)  y = Transpose<perm = [1, 0, 2]>(u)""",
    "c = Expand( token, tokens)  y = Concat<axis = 1>(c, x)",
    """s = Shape(x)  n = Gather(s, zero)  t = Concat<axis = 0>(n, last)  y = Reshape(x, t)""",
    "h = Slice(x, zero, all, zero)  y = Pad(h, pads)",
    'y = Einsum<equation = "...td,...ud->...tu">(x, x)',
    "m = ReduceMax<axes = [1]>(x)  y = Sub(x, m)",
    """t = Transpose<perm = [1, 0, 2]>(x)
       all_steps, h = GRU<hidden_size = 6>(t, gates, gates, "", "", state)  y = Squeeze(h, zero)""",
]
AT_FIXED_LENGTH = [
    'y = Resize(x, "", "", wide)',
    "f = Reshape(x, last)  y = Gather(f, places)",
    "y = Concat<axis = 2>(x, grid)",
]
POOLING = [
    "m = ReduceMax<keepdims = 0>(x)  f = Sub(m, span)  y = Max(x, f)",
    "n = ReduceL2(x)  y = Div(x, n)",
    "y = CumSum(x, first)",
    "q, scale, offset = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, offset)",
    "s = SplitToSequence<axis = 1>(x)  y = SequenceAt(s, first)",
]


@pytest.mark.parametrize("batch", [1, 2, 4])
@pytest.mark.parametrize("body", APART + AT_FIXED_LENGTH + POOLING, ids=lambda body: body[:30])
def test_any_batch_gives_what_its_samples_give_alone(body, batch):
    net, want = onnx_io.load(exported_at(batch, body)), alone(body, X)
    for got, wanted in zip(net(X), want, strict=True):
        assert_close(got, wanted)
    assert_close(net(X[:1]), want[:1])
    saved = onnx_io.to_onnx(net, [X])
    assert ("Loop" in op_types(saved)) == (body in POOLING)
    assert_close(run_in_onnxruntime(saved, [X[:3]]), want[:3])


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("body", APART, ids=lambda body: body[:30])
def test_other_axes_stay_free(body, batch):
    net = onnx_io.load(exported_at(batch, body, "length"))
    saved = onnx_io.to_onnx(net, [X])
    for length in 1, 2, 7:
        x = random(3, length, 6)
        assert_close([net(x), *run_in_onnxruntime(saved, [x])], [alone(body, x)] * 2)


def test_the_files_own_batch_keeps_the_files_meaning():
    proto = exported_at(4, POOLING[0])
    assert_close(onnx_io.load(proto)(X[:4]), run_in_onnxruntime(proto, [X[:4]]))


@pytest.mark.parametrize(
    "body, given, complaint",
    [
        ("y = Add(x, a)", (5, 4), "its own part of 'a'"),
        ("y = Add(x, zeros)", (5, 4), "its own part of 'zeros'"),
        ("y = ReduceSum<keepdims = 0>(x)", (5, 4), "combines that axis"),
        ("y = MatMul(square, x)", (5, 4), "unequal results"),
        ("y = Relu(x)", (3, 5), "size 4 on axis 1"),
    ],
)
def test_an_axis_that_holds_no_samples_keeps_its_size(body, given, complaint):
    stored = {"a": (3, 4), "zeros": np.zeros((3, 4), F), "square": (3, 3)}
    net = onnx_io.load(parse(f"(float[3, 4] x) => (float[] y) {{ {body} }}", **stored))
    with pytest.raises(ShapeError, match=complaint):
        net(random(*given))


def test_channels_are_not_taken_for_a_batch():
    net = onnx_io.load(parse("(float[1, 1, 4] x) => (float[] y) { y = Relu(x) }"))
    with pytest.raises(ShapeError, match="size 1 on axis 1"):
        net(random(1, 3, 4))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("last", ["Identity(h)", "SequenceAt(s, first)"])
def test_a_state_goes_in_and_comes_out_with_the_batch_second(batch, last):
    def streaming(batch):
        text = f"""(float[{batch}, 4, 6] x, float[2, {batch}, 3] state)
            => (float[2, {batch}, 3] y) {{
            t = Transpose<perm = [1, 0, 2]>(x)
            ys, h = RNN<hidden_size = 3, direction = "bidirectional">(t, w, r, "", "", state)
            s = SequenceConstruct(h)  y = {last}
        }}"""
        return parse(text, w=(2, 3, 6), r=(2, 3, 3), first=np.int64(0))

    state = random(2, 5, 3)
    want = run_in_onnxruntime(streaming(5), [X, state])
    assert_close(onnx_io.load(streaming(batch))(X, state), want)


def test_a_time_major_file_has_the_batch_second():
    text = "(float[4, {0}, 6] x) => (float[4, 1, {0}, 3] y) {{ y = RNN<hidden_size = 3>(x, w, r) }}"
    one, five = (parse(text.format(n), w=(1, 3, 6), r=(1, 3, 3)) for n in (1, 5))
    assert_close(onnx_io.load(one)(random(4, 5, 6)), run_in_onnxruntime(five, [random(4, 5, 6)]))


def test_sizes_may_be_inputs():
    text = """(float[1, 4, 6] x, int64[3] shape, int64[1] length) => (float[1, ?, ?] y) {
        r = Reshape(x, shape)  n = Cast<to = 1>(length)  y = Div(r, n)
    }"""
    net, lengths = onnx_io.load(parse(text)), np.arange(1, 6)
    for shape in [1, 2, 12], [1, 8, 3]:
        want = X.reshape(5, *shape[1:]) / lengths.reshape(5, 1, 1)
        assert_close(net(X, np.array(shape), lengths), want.astype(F))


def test_a_file_for_two_may_take_sizes_that_count_its_own_batch():
    text = """(float[{0}, 4, 6] x, int64[3] sizes) => (float[{0}, ?, ?] y) {{
        y = Resize(x, "", "", sizes)
    }}"""
    want = run_in_onnxruntime(parse(text.format(5)), [X, np.array([5, 4, 12])])
    assert_close(onnx_io.load(parse(text.format(2)))(X, np.array([2, 4, 12])), want)


def test_a_classifier_from_scikit_learn_gives_a_row_for_each_sample():
    text = """(float[{}, 2] x) => (seq(map(int64, float)) rows) {{
        p = Softmax(x)  rows = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(p)
    }}"""
    one, five = (parse(text.format(n), domains='"ai.onnx.ml": 1') for n in (1, 5))
    assert list(onnx_io.load(one)(random(5, 2))) == list(onnx_io.load(five)(random(5, 2)))


def test_each_sample_draws_its_own_noise():
    text = (
        "(float[1, 6] x) => (float[1, 6] y) { r = RandomNormal<shape = [1, 6]>()  y = Add(x, r) }"
    )
    first, second = onnx_io.load(parse(text))(np.zeros((2, 6), F)).numpy()
    assert not np.allclose(first, second)


def test_a_token_that_is_stored_for_each_sample_trains_as_one():
    text = "(float[2, 4, 6] x) => (float[2, 5, 6] y) { y = Concat<axis = 1>(tokens, x) }"
    net = onnx_io.load(parse(text, tokens=np.tile(random(1, 1, 6), (2, 1, 1))))
    (token,) = trained(net, X).get_params().values()
    assert token.shape == (1, 1, 6) and not np.allclose(token.numpy(), random(1, 1, 6))
    assert_close(run_in_onnxruntime(onnx_io.to_onnx(net), [X[:2]]), net(X)[:2])


@pytest.mark.parametrize("body", [APART[0], POOLING[0]])
def test_gradients_and_a_larger_model(body):
    net = layer.Sequential(onnx_io.load(exported_at(2, body)), layer.Tanh())
    x, rows = Tensor(X, requires_grad=True), [Tensor(row[None], requires_grad=True) for row in X]
    apart = [autograd.grad(net(row).sum(), row)[0].numpy() for row in rows]
    assert_close(autograd.grad(net(x).sum(), x), np.concatenate(apart))
    saved = onnx_io.to_onnx(net, [X[:3]])
    onnx.checker.check_model(saved)
    assert_close(run_in_onnxruntime(saved, [X]), net(X))
