"""Jacobians, gradcheck, checkpointing, anomaly mode, the profiler and the picture."""

import inspect
import re
import time
import tracemalloc

import numpy as np
import pytest

import onnx_io
import singa_lite
from singa_lite import Parameter, Tensor, autograd, layer
from singa_lite.errors import GradientError, NonFiniteError, ShapeError
from singa_lite.graph import buffers
from tests.checks import assert_close, run_in_onnxruntime

RNG = np.random.default_rng(0)
A, B, X = (RNG.standard_normal(shape) for shape in ((2, 3), (3,), (16, 8)))


def flat(nested):
    if isinstance(nested, tuple):
        return ["(", *[x for part in nested for x in flat(part)], ")"]
    return [np.round(nested.detach().numpy(), 10).tolist()]


def pair(a, b):
    return (a @ b).tanh(), b * b


def scalar(a, b):
    return (a @ b).tanh().sum() + b.sum()


@pytest.mark.parametrize(
    ("name", "function", "arguments"),
    [
        ("jacobian", pair, [(A, B)]),
        ("jacobian", scalar, [(A, B)]),
        ("jacobian", lambda a: a.T.exp(), [A]),
        ("jacobian", lambda a: (a.sum(),), [(A,)]),
        ("hessian", scalar, [(A, B)]),
        ("hessian", lambda b: (b**3).sum(), [B]),
        ("hessian", lambda b: b.sum(), [B]),
        ("vjp", pair, [(A, B), (B[:2], B)]),
        ("vjp", scalar, [(A, B)]),
        ("jvp", pair, [(A, B), (A * 2, B + 1)]),
        ("jvp", lambda a, b: (a * a, b.detach()), [(A, B), (A, B)]),
        ("jvp", lambda x: x * x, [B[:1]]),
    ],
)
def test_functional_derivatives_match_pytorch(name, function, arguments):
    torch = pytest.importorskip("torch")
    theirs = [
        tuple(map(torch.tensor, x)) if isinstance(x, tuple) else torch.tensor(x) for x in arguments
    ]
    want = getattr(torch.autograd.functional, name)(function, *theirs)
    with autograd.no_grad():
        assert flat(getattr(autograd, name)(function, *arguments)) == flat(want)


def test_functional_derivatives_can_be_differentiated_and_compiled():
    def everything(a, b):
        return [
            autograd.jacobian(pair, (a, b), create_graph=True)[0][1],
            autograd.hessian(scalar, (a, b), create_graph=True)[1][1],
            *autograd.jvp(pair, (a, b), (a, b), create_graph=True)[1],
            *autograd.vjp(pair, (a, b), (b[:2], b), create_graph=True)[1],
        ]

    inputs = [Tensor(x, requires_grad=True) for x in (A, B)]
    assert autograd.gradcheck(everything, inputs, fast_mode=True)
    product = singa_lite.jit(lambda a, b: autograd.jvp(pair, (a, b), (a, b))[1])
    assert_close(product(A, B), everything(*inputs)[2:4])


def test_functional_edge_cases():
    x = Tensor(B, requires_grad=True)
    twice = autograd.jacobian(lambda a, b: (a + 2 * b).sum(), (x, x), create_graph=True)
    assert [block.tolist() for block in twice] == [[1] * 3, [2] * 3] and x.grad is None
    assert autograd.jacobian(lambda b: b[:0], B).shape == (0, 3)
    with pytest.raises(ShapeError, match="one element"):
        autograd.hessian(autograd.exp, B)
    with pytest.raises(ShapeError, match=r"needs the shapes \[\(3,\)\]"):
        autograd.jvp(autograd.exp, B, A)


class Square(autograd.Operator):
    def __init__(self, derivative):
        self.derivative = derivative

    def forward(self, x):
        return x * x

    def backward(self, dy, y, x):
        return dy * self.derivative(x)


def test_gradcheck_names_what_is_wrong():
    x = Tensor([1.0, 2.0, 3.0], requires_grad=True)
    assert autograd.gradcheck(
        lambda x, p: autograd.dropout(Square(lambda x: 2 * x)(x), p), [x, 0.5]
    )
    with pytest.raises(GradientError, match=r"order 1 for input 0 at \[2\]"):
        autograd.gradcheck(Square(lambda x: 2 * x * [1, 1, 1.001]), x)
    with pytest.raises(GradientError, match="order 1 for input 0 along"):
        autograd.gradcheck(Square(lambda x: x * np.nan), x, fast_mode=True)
    with pytest.raises(GradientError, match="order 2"):
        autograd.gradcheck(Square(lambda x: x + x.detach()), x, order=2)
    with pytest.raises(GradientError, match="requires_grad=True"):
        autograd.gradcheck(autograd.exp, Tensor(B))


def test_gradcheck_reaches_a_parameter_in_a_closure_or_says_that_it_cannot():
    w, narrow = Parameter(B), Parameter(B, np.float32)
    with pytest.raises(GradientError, match="order 1"):
        autograd.gradcheck(lambda _: Square(lambda x: x)(w), w)
    assert w.tolist() == B.tolist() and w.grad is None
    with pytest.raises(GradientError, match="float64 leaf"):
        autograd.gradcheck(lambda _: narrow * 2, narrow)


class Blocks(layer.Layer):
    def __init__(self, call, width=8):
        singa_lite.seed(0)
        self.call = call
        self.blocks = [
            layer.Sequential(
                layer.Linear(width), layer.BatchNorm(), autograd.tanh, layer.Dropout(),
                Square(lambda x: 2 * x) if width == 8 else autograd.sin, layer.Linear(8),
            )
            for _ in range(4)
        ]  # fmt: skip

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return x


def directly(block, x):
    return block(x)


def nested(block, x):
    return autograd.checkpoint(autograd.checkpoint, block, x=x)


@pytest.mark.parametrize("call", [autograd.checkpoint, nested])
def test_checkpointing_changes_no_bit(call):
    def run(call):
        net = Blocks(call)
        loss = (net(X) ** 2).mean()
        params = list(net.eval().get_params().values())
        for parameter in params:
            parameter.data = 0.0
        first = autograd.grad(loss, params, create_graph=True)
        sum((g * g).sum() for g in first).backward()
        with pytest.raises(GradientError, match="retain_graph"):
            loss.backward()
        second = [p.grad for p in params]
        return [loss, *first, *second, *net.get_states().values(), autograd.dropout(X)]

    assert_close(run(call), run(directly), 0)


def test_checkpointing_lowers_the_peak_of_memory(monkeypatch):
    monkeypatch.setattr(buffers, "_SMALL", np.inf)  # Recycled memory would not be counted.

    def peak(call):
        net, x = Blocks(call, width=128), np.tile(X, (128, 1))
        net(x).sum().backward()
        tracemalloc.start()
        net(x).sum().backward()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(autograd.checkpoint) < 0.7 * peak(directly)


def test_a_checkpointed_layer_compiles_and_exports():
    net, x = Blocks(autograd.checkpoint, width=4).eval(), X.astype(np.float32)
    want = net(x)
    assert_close(singa_lite.jit(net)(x), want)
    assert_close(run_in_onnxruntime(onnx_io.to_onnx(net, [x]), [x]), want)


class Distance(autograd.Composite):
    def forward(self, a, b):
        return ((a - b) ** 2).sum()


def here():
    return re.escape(f"{__file__}:{inspect.currentframe().f_back.f_lineno}")


def test_anomaly_mode_names_the_operator_and_the_line():
    x = Tensor([0.0, 1.0], requires_grad=True)
    compiled, line = singa_lite.jit(lambda x: (x - 1).log().exp()), here()
    with autograd.detect_anomaly():
        with pytest.raises(NonFiniteError, match=f"^Log made the first NaN.* {line}"):
            compiled(x)
        with pytest.raises(NonFiniteError, match=r"^Distance was given the first NaN"):
            Distance()(x, [np.nan, 0.0])
        root, line = (x * x).sqrt(), here()
        with pytest.raises(NonFiniteError, match=f"^The backward of Mul made .* {line}"):
            root.sum().backward()
        autograd.softmax_cross_entropy(x[None] + [0, -np.inf], [[1.0, 0.0]]).backward()
    assert np.isnan((x - 1).log()[0].item())


def test_the_profiler_charges_each_operator_once_for_its_parts():
    x = Tensor(B, requires_grad=True)
    slow = Square(lambda x: time.sleep(0.02) or 2 * x)
    with autograd.profile() as profile, autograd.detect_anomaly():
        Distance()(slow(slow(x)), B).backward()
    x.exp()
    assert {name.removesuffix(" backward") for name in profile.rows} == {"Square", "Distance"}
    assert profile.rows["Square"].calls == profile.rows["Square backward"].calls == 2
    assert profile.rows["Square backward"].seconds >= 0.04
    profile.add("a kernel", 1000.0)
    _, first, *rest = str(profile).splitlines()
    assert first.split()[:4] == ["a", "kernel", "1", "1000000.000"] and len(rest) == 4


def test_the_picture_shows_the_tape_and_keeps_names_as_text():
    w = Parameter(B)
    y = (w * w).exp()
    assert autograd.draw_graph(y, {"a.W": w}).split("\n    ") == [
        "flowchart TD", 'n0(["a.W (3,)"])', 'n1["Mul (3,)"]', 'n2["Exp (3,)"]', "n0 --> n1",
        "n0 --> n1", "n1 --> n2\n",
    ]  # fmt: skip
    w.name = '"]<b>\n'
    assert 'n0(["#34;#93;#60;b#62;#65533; (3,)"])' in autograd.draw_graph(y)
    dot = autograd.draw_graph([y], format="dot")
    assert 'n0 [label="&#34;&#93;&#60;b&#62;&#65533; (3,)", shape=ellipse];' in dot
    assert dot.startswith("digraph {") and dot.endswith("n1 -> n2;\n}\n")
