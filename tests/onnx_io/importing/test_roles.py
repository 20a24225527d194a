"""Values, names and records decide what trains, and each decision comes with its reason."""

import io

import numpy as np
import onnx
import pytest
import scipy.fft
import scipy.linalg
import scipy.signal

import onnx_io
from onnx_io.cli import main
from singa_lite import Parameter, Tensor, layer, model
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_models import initializers, parse, random, trained

F = np.float32
CONVOLVED, MULTIPLIED, SCALED = "y = Conv(h, a)", "y = MatMul(h, a)", "y = Mul(h, a)"


def trains(body, values):
    text = f"(float[] x) => (float[] y) {{ h = Tanh(x)  {body} }}"
    return "a" in onnx_io.load(parse(text, a=values)).get_params()


def fourier(size, window, width=None):
    angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
    taper = scipy.signal.get_window(window, width or size)
    taper = np.pad(taper, (size - len(taper)) // 2)
    return (np.concatenate([np.cos(angles), -np.sin(angles)]) * taper).astype(F)[:, None]


def mel(bins, bands):
    edges = 700 * (10 ** (np.linspace(0, 2840, bands + 2) / 2595) - 1)
    hertz = np.linspace(0, 8000, bins)
    return F([np.interp(hertz, edges[i : i + 3], [0, 1, 0]) for i in range(bands)])


def prior_boxes():
    levels = [(10, (0.07, 0.11)), (5, (0.23, 0.31, 0.45))]
    cells = [(x, y, n, s) for n, sides in levels for y, x in np.ndindex(n, n) for s in sides]
    return F([[[(x + 0.5) / n, (y + 0.5) / n, side, side * 4 / 3] for x, y, n, side in cells]])


BELL = np.exp(-(np.arange(-3, 4) ** 2) / 3.7)
FIXED = {
    "hann": (CONVOLVED, fourier(32, "hann")),
    "kaiser": (CONVOLVED, fourier(256, ("kaiser", 9))),
    "padded window": (CONVOLVED, fourier(512, "hamming", 400)),
    "half-precision basis": (CONVOLVED, fourier(128, "blackman").astype(np.float16)),
    "short basis": (CONVOLVED, fourier(16, "hann")),
    "inverse basis": (
        "y = ConvTranspose(h, a)",
        np.linalg.pinv(fourier(64, "boxcar")[:, 0]).T[:, None],
    ),
    "mel": (MULTIPLIED, mel(201, 80).T),
    "mel as a kernel": (CONVOLVED, mel(65, 20)[:, :, None]),
    "dct": (MULTIPLIED, scipy.fft.dct(np.eye(40, dtype=F), norm="ortho")[:, :13]),
    "bins": (CONVOLVED, np.arange(16, dtype=F).reshape(1, 16, 1, 1)),
    "bins as a vector": (MULTIPLIED, np.linspace(0, 1, 17, dtype=F)),
    "blur": (CONVOLVED, np.outer(BELL, BELL).astype(F)[None, None]),
    "box": (CONVOLVED, np.full((3, 1, 3, 3), 1 / 9, F)),
    "sobel": (CONVOLVED, F([[[[1, 0, -1], [2, 0, -2], [1, 0, -1]]]])),
    "window": (SCALED, np.hanning(400).astype(F)),
    "decay": (SCALED, 0.93 ** np.arange(12, dtype=F)),
    "prior boxes": (SCALED, prior_boxes()),
    "position table": (
        "y = Gather(a, x)",
        np.sin(np.outer(np.arange(50), 0.8 ** np.arange(16)) + 1).astype(F),
    ),
    "mean behind a Cast": ("c = Cast<to = 1>(x)  y = Sub(c, a)", random(3, 1, 1)),
    "cast mean": ("c = Cast<to = 1>(a)  d = Sub(h, c)  y = Div(d, c)", random(3, 1, 1)),
    "negated mean": ("y = Add(x, a)", -F([123.675, 116.28, 103.53]).reshape(3, 1, 1)),
    "inverse deviation": ("y = Mul(x, a)", 1 / F([0.229, 0.224, 0.225]).reshape(3, 1, 1)),
    **{
        f"the number {number:.4}": (SCALED, F([number]))
        for number in (0.044715, (2 / np.pi) ** 0.5, 96**-0.5, 10 / np.log(10), 1 / 255, np.log(7))
    },
}
LEARNED = {
    "a trained basis": (CONVOLVED, fourier(64, "hann") + random(66, 1, 64) / 100),
    "smooth": (SCALED, random(200, 8).cumsum(0)),
    "ternary": (CONVOLVED, np.sign(random(16, 8, 5, 5).round())),
    "four bits": ("y = Gather(a, x)", (random(300, 32) * 3).round() * F(0.0137)),
    "pruned": (MULTIPLIED, random(64, 64) * (random(64, 64, seed=1) > 1.7)),
    "pruned gains": (SCALED, random(512) * (random(512, seed=1) > 1.7)),
    "barely trained gains": (SCALED, 1 + random(256) / 1e5),
    "coarse gains": (SCALED, (128 + random(2048) * 2).round() / 128),
    "positive": (MULTIPLIED, np.abs(random(40, 10))),
    "identity": (MULTIPLIED, np.eye(16, dtype=F)),
    "a single number": (SCALED, F([1.3840711])),
}


@pytest.mark.parametrize("name", FIXED)
def test_what_a_formula_made_does_not_train(name):
    assert not trains(*FIXED[name])


@pytest.mark.parametrize("name", LEARNED)
def test_what_training_left_trains(name):
    assert trains(*LEARNED[name])


@pytest.mark.parametrize("shape", [(5,), (6,), (8,), (5, 5), (2, 7), (1, 1, 7), (4, 1, 5, 5)])
def test_small_random_weights_are_not_taken_for_formulas(shape):
    body = CONVOLVED if len(shape) > 2 else SCALED
    assert all(trains(body, random(*shape, seed=seed)) for seed in range(30))


def test_paddles_parameters_train_whatever_their_values():
    text = '(float[n, 4] x) => (float[n, 4] y) { h = Mul(x, "act.w_0")  y = Add(h, three) }'
    net = onnx_io.load(parse(text, **{"act.w_0": F([1]), "three": F([3])}))
    assert list(net.get_params()) == ["act.w_0"]


def test_pytorchs_record_outweighs_the_values():
    text = "(float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, noise)  y = Mul(h, ramp) }"
    proto = parse(text, noise=(8, 8), ramp=np.arange(8, dtype=F))
    lines = "p_ramp: PARAMETER target='ramp'\nb_noise: BUFFER target='noise' persistent=True"
    proto.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value=lines
    )
    assert list(onnx_io.load(proto).get_params()) == ["ramp"]


def test_our_own_record_outweighs_the_values():
    class Mixed(layer.Layer):
        def __init__(self):
            self.projection, self.gate = Tensor(random(8, 8)), Parameter(F(0.5))
            self.ramp = Parameter(np.arange(8, dtype=F))

        def forward(self, x):
            return x @ self.projection * self.ramp * self.gate + random(8)

    net = onnx_io.load(onnx_io.to_onnx(Mixed(), [random(2, 8)]))
    assert set(net.get_params()) == {"gate", "ramp"}
    assert set(onnx_io.load(onnx_io.to_onnx(net)).get_params()) == {"gate", "ramp"}


def language_model():
    """As PyTorch's older exporter writes one with a tied head."""
    text = """(int64[n, 3] ids) => (float[n, 3, 7] y) {
        e = Gather("table.weight", ids)  ["/body/dense/MatMul"] m = MatMul(e, "onnx::MatMul_8")
        h = Add("body.dense.bias", m)  s = Mul(h, "body.scales")
        ["/head/MatMul"] y = MatMul(s, "onnx::MatMul_9")
    }"""
    stored = {
        "table.weight": random(7, 8),
        "onnx::MatMul_9": random(7, 8).T,
        "onnx::MatMul_8": (8, 8),
    }
    proto = parse(
        text, **stored, **{"body.dense.bias": (8,), "body.scales": F(0.9) ** np.arange(8, dtype=F)}
    )
    proto.producer_name = "pytorch"
    return proto


IDS = np.array([[0, 6, 6], [2, 1, 0]])


def training(net):
    return {name for name, p in net.get_params().items() if p.requires_grad}


class TestTiedCopies:
    def test_train_as_one_and_are_saved_and_loaded_so(self):
        net = trained(onnx_io.load(language_model()), IDS)
        saved = onnx_io.to_onnx(net)
        table, head = (initializers(saved)[name] for name in ("table.weight", "onnx::MatMul_9"))
        assert not np.allclose(table, random(7, 8))
        np.testing.assert_array_equal(table, head.T)
        assert list(onnx_io.load(saved).get_params()) == list(net.get_params())
        for proto in saved, onnx_io.to_onnx(layer.Sequential(net), [IDS]):
            assert_close(run_in_onnxruntime(proto, [IDS]), net(IDS))

    def test_lora_on_the_head_leaves_the_embedding_alone(self):
        net = onnx_io.load(language_model())
        assert layer.add_lora(net, "head", rank=2) == ["onnx::MatMul_9"]
        want = trained(net, IDS)(IDS)
        layer.merge_lora(net)
        assert_close(net(IDS), want)
        np.testing.assert_array_equal(net.get_params()["table.weight"].numpy(), random(7, 8))


class TestPatterns:
    @pytest.mark.parametrize(
        "pattern, wanted",
        [
            ("body.*", {"onnx::MatMul_8", "body.dense.bias"}),
            ("body.dense.weight", {"onnx::MatMul_8"}),
            ("head", {"table.weight"}),
            ("*.scales", {"body.scales"}),
        ],
    )
    def test_at_load(self, pattern, wanted):
        assert training(onnx_io.load(language_model(), frozen="*", trainable=pattern)) == wanted

    def test_inside_a_larger_model(self):
        net = layer.Sequential(onnx_io.load(language_model())).freeze("0.body")
        assert training(net) == {"0.table.weight"}
        assert layer.add_lora(net, "*.dense") == ["0.onnx::MatMul_8"]


def test_summary_and_inspect_give_reasons(tmp_path, capsys):
    onnx.save(language_model(), tmp_path / "net.onnx")
    main(["inspect", str(tmp_path / "net.onnx")])
    model.Sequential(onnx_io.load(language_model())).summary(file=(printed := io.StringIO()))
    for text in capsys.readouterr().out, printed.getvalue():
        for name, reason in {
            "onnx::MatMul_8": "body.dense.weight: read by MatMul",
            "onnx::MatMul_9": "head.weight: follows table.weight",
            "body.scales": "a table that a formula made",
        }.items():
            assert any(name in line and line.endswith(reason) for line in text.splitlines())


RING = sum(np.roll(np.eye(8), shift, 0) for shift in (-1, 0, 1)) / 3
HELD_BY_A_MODULE = {
    "hadamard": (MULTIPLIED, scipy.linalg.hadamard(16) / 4, False),
    "permutation": (MULTIPLIED, np.eye(16)[::-1], False),
    "running mean": (MULTIPLIED, np.tri(6) / np.arange(1, 7)[:, None], False),
    "neighbours": (MULTIPLIED, RING, False),
    "pre-emphasis": (CONVOLVED, [[[-0.97, 1]]], False),
    "grey": (CONVOLVED, np.reshape([0.299, 0.587, 0.114], (1, 3, 1, 1)), False),
    "identity": (MULTIPLIED, np.eye(8), True),
    "binarized": (MULTIPLIED, np.sign(random(16, 16)) * 0.3, True),
    "small kernel": (CONVOLVED, random(1, 1, 2), True),
}


@pytest.mark.parametrize("name", HELD_BY_A_MODULE)
def test_exact_matrices_from_pytorchs_older_exporter(name):
    body, values, is_weight = HELD_BY_A_MODULE[name]
    proto = parse(f"(float[] x) => (float[] y) {{ h = Tanh(x)  {body} }}", a=F(values))
    proto.producer_name = "pytorch"
    assert ("a" in onnx_io.load(proto).get_params()) == is_weight
