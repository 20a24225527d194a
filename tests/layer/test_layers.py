"""Layers and losses against PyTorch: outputs, the gradients of inputs, and the exported file."""

import numpy as np
import pytest

import onnx_io
import singa_lite
from singa_lite import Tensor, autograd, layer
from tests.checks import assert_close, gradients_of, run_in_onnxruntime
from tests.onnx_nodes import floats

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def flat(result):
    return [y for part in result for y in flat(part)] if isinstance(result, tuple) else [result]


def assert_same(ours, theirs, *arrays):
    """Equal outputs, and equal gradients of the same weighted sum of them."""
    tensors = [Tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    twins = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    wanted, rng = flat(theirs(*twins)), np.random.default_rng(1)
    assert_close(flat(ours(*tensors)), [y.detach() for y in wanted])
    total = sum((y * torch.tensor(rng.standard_normal(y.shape))).sum() for y in wanted)
    gradients = torch.autograd.grad(total, [x for x in twins if x.requires_grad])
    assert_close(gradients_of(lambda *xs: flat(ours(*xs)))(*tensors), gradients, 1e-4)


def assert_exports(net, arrays, op_type, **options):
    proto = onnx_io.to_onnx(net, arrays, **options)
    assert op_type in {node.op_type for node in proto.graph.node}
    assert_close(run_in_onnxruntime(proto, arrays), flat(net(*map(Tensor, arrays))))


def copy_weights(ours, theirs):
    """Both list their parameters in one order. They are random, so that none can hide."""
    for mine, twin in zip(ours.get_params().values(), theirs.parameters(), strict=True):
        values = floats(*twin.shape) / 2
        twin.data = torch.tensor(values)
        mine.copy_from(values.T if isinstance(theirs, nn.Linear) else values)


LINE, IMAGE, VOLUME = (2, 4, 9), (2, 4, 7, 6), (2, 4, 3, 5, 4)
PAIRS = [
    (layer.Linear(3), nn.Linear(9, 3), LINE, "MatMul"),
    (layer.Linear(9, 3, False), nn.Linear(9, 3, False), (5, 9), "Gemm"),
    (layer.Conv1d(4, 6, 3, 2, 1, dilation=2), nn.Conv1d(4, 6, 3, 2, 1, 2), LINE, "Conv"),
    (layer.Conv2d(6, (3, 2), group=2), nn.Conv2d(4, 6, (3, 2), groups=2), IMAGE, "Conv"),
    (layer.Conv3d(5, 3, pad_mode="SAME_UPPER"), nn.Conv3d(4, 5, 3, padding=1), VOLUME, "Conv"),
    (
        layer.ConvTranspose1d(3, 4, stride=2, pad_mode="SAME_UPPER"),
        nn.ConvTranspose1d(4, 3, 4, 2, 1),
        LINE,
        "ConvTranspose",
    ),
    (
        layer.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, group=2),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2),
        IMAGE,
        "ConvTranspose",
    ),
    (layer.ConvTranspose3d(2, 2), nn.ConvTranspose3d(4, 2, 2), VOLUME, "ConvTranspose"),
    (
        layer.SeparableConv2d(4, 5, 3, 2, 1),
        nn.Sequential(
            nn.Conv2d(4, 4, 3, 2, 1, groups=4, bias=False), nn.Conv2d(4, 5, 1, bias=False)
        ),
        IMAGE,
        "Conv",
    ),
    (layer.MaxPool1d(3, 2, 1), nn.MaxPool2d((1, 3), (1, 2), (0, 1)), IMAGE, "MaxPool"),
    (layer.MaxPool2d(2, 1, dilation=2), nn.MaxPool2d(2, 1, dilation=2), IMAGE, "MaxPool"),
    (layer.AvgPool1d(3, 2, 1, count_include_pad=True), nn.AvgPool1d(3, 2, 1), LINE, "AveragePool"),
    (layer.Pooling2d(3, 2, 1, False), nn.AvgPool2d(3, 2, 1, False, False), IMAGE, "AveragePool"),
    (layer.GlobalMaxPool(), nn.AdaptiveMaxPool3d(1), VOLUME, "ReduceMax"),
    (layer.AdaptiveAvgPool(1), nn.AdaptiveAvgPool2d(1), IMAGE, "GlobalAveragePool"),
    (layer.AdaptiveAvgPool((5, 3)), nn.AdaptiveAvgPool2d((5, 3)), IMAGE, "ReduceMean"),
    (layer.AdaptiveAvgPool(11), nn.AdaptiveAvgPool1d(11), LINE, "Gather"),
    (layer.AdaptiveMaxPool((None, 4)), nn.AdaptiveMaxPool2d((None, 4)), IMAGE, "ReduceMax"),
    (layer.Upsample(scale_factor=1.7), nn.Upsample(scale_factor=1.7), IMAGE, "Resize"),
    (layer.Upsample((9, 4)), nn.Upsample((9, 4)), IMAGE, "Resize"),
    *[
        (layer.Upsample(*settings), nn.Upsample(*settings), shape, "Resize")
        for settings, shape in [
            ((None, 2, "bilinear"), IMAGE),
            (((10, 1), None, "bilinear"), IMAGE),
            ((None, (1.5, 0.6), "bicubic"), IMAGE),
            ((9, None, "bicubic", True), IMAGE),
            ((None, 2, "trilinear", True), VOLUME),
            ((5, None, "nearest-exact"), LINE),
        ]
    ],
    (layer.PixelShuffle(2), nn.PixelShuffle(2), IMAGE, "DepthToSpace"),
    (layer.Pad((1, 2, 3, 0), "reflect"), nn.ReflectionPad2d((2, 0, 1, 3)), IMAGE, "Pad"),
    (layer.BatchNorm2d(), nn.BatchNorm2d(4), IMAGE, "BatchNormalization"),
    (layer.LayerNorm(), nn.LayerNorm(9), LINE, "LayerNormalization"),
    (
        layer.LayerNorm((7, 6), affine=False),
        nn.LayerNorm((7, 6), elementwise_affine=False),
        IMAGE,
        "LayerNormalization",
    ),
    (layer.RMSNorm(9), nn.RMSNorm(9), LINE, "RMSNormalization"),
    (layer.GroupNorm(2, 4), nn.GroupNorm(2, 4), IMAGE, "GroupNormalization"),
    (layer.InstanceNorm(), nn.InstanceNorm3d(4), VOLUME, "InstanceNormalization"),
    (
        layer.InstanceNorm(affine=True),
        nn.InstanceNorm1d(4, affine=True),
        LINE,
        "InstanceNormalization",
    ),
    (layer.PReLU(4), nn.PReLU(4), IMAGE, "PRelu"),
    (layer.ReLU6(), nn.ReLU6(), LINE, "Clip"),
    (layer.LeakyReLU(0.2), nn.LeakyReLU(0.2), LINE, "LeakyRelu"),
    (layer.ELU(), nn.ELU(), LINE, "Elu"),
    (layer.CELU(2.0), nn.CELU(2.0), LINE, "Celu"),
    (layer.SELU(), nn.SELU(), LINE, "Selu"),
    (layer.GELU(), nn.GELU(), LINE, "Gelu"),
    (layer.GELU("tanh"), nn.GELU("tanh"), LINE, "Gelu"),
    (layer.SiLU(), nn.SiLU(), LINE, "Swish"),
    (layer.Mish(), nn.Mish(), LINE, "Mish"),
    (layer.HardSigmoid(1 / 6), nn.Hardsigmoid(), LINE, "HardSigmoid"),
    (layer.HardSwish(), nn.Hardswish(), LINE, "HardSwish"),
    (layer.Softplus(), nn.Softplus(), LINE, "Softplus"),
    (layer.Softsign(), nn.Softsign(), LINE, "Softsign"),
    (layer.LogSoftmax(axis=-1), nn.LogSoftmax(-1), LINE, "LogSoftmax"),
]


@pytest.mark.parametrize(
    ("ours", "theirs", "shape", "op_type"), PAIRS, ids=[type(p[0]).__name__ for p in PAIRS]
)
def test_layer(ours, theirs, shape, op_type):
    x = 3 * floats(*shape)
    ours(x)
    copy_weights(ours, theirs)
    assert_same(ours, theirs, x)
    assert_exports(ours.eval(), [x], op_type, opset=24)
    assert_close(run_in_onnxruntime(onnx_io.to_onnx(ours, [x], opset=13), [x]), ours(x))


def test_running_statistics():
    ours, theirs = layer.BatchNorm2d(momentum=0.7), nn.BatchNorm2d(4, momentum=0.3)
    for batch in 2, 5:
        assert_close(
            ours(floats(batch, 4, 3, 3)), theirs(torch.tensor(floats(batch, 4, 3, 3))).data
        )
    assert_same(ours.eval(), theirs.eval(), floats(*IMAGE))


def test_embedding_leaves_its_padding_row_alone():
    ours, theirs, ids = layer.Embedding(5, 3, padding_idx=-1), nn.Embedding(5, 3, -1), [[4, 1, 1]]
    assert not ours.W[4].any()
    copy_weights(ours, theirs)
    (ours(ids) ** 2).sum().backward()
    (theirs(torch.tensor(ids)) ** 2).sum().backward()
    assert_close(ours.W.grad, theirs.weight.grad)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_shrinking(mode):
    options = {"size": (3, 4), "mode": mode, "antialias": True}
    x = floats(1, 2, 11, 9)
    assert_same(
        lambda x: autograd.interpolate(x, **options), lambda x: F.interpolate(x, **options), x
    )


GATE_ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def recurrent_pair(kind, x, **options):
    ours, theirs = (getattr(m, kind)(5, 3, 2, **options) for m in (layer, nn))
    ours(x)

    def stacked(name, i):
        order, ends = GATE_ORDERS[kind], ["", "_reverse"][: ours.directions]
        arrays = [getattr(theirs, f"{name}_l{i}{end}").detach().numpy() for end in ends]
        return np.stack([a.reshape(len(order), 3, -1)[order].reshape(a.shape) for a in arrays])

    for i in range(2):
        ours.set_params({f"W.{i}": stacked("weight_ih", i), f"R.{i}": stacked("weight_hh", i)})
        if ours.bias:
            ours.set_params({f"B.{i}": np.hstack([stacked("bias_ih", i), stacked("bias_hh", i)])})
    return ours, theirs


@pytest.mark.parametrize("kind", GATE_ORDERS)
@pytest.mark.parametrize("steps", [4, 43])
def test_recurrent_layer_with_lengths_and_state(kind, steps):
    x, lengths = floats(3, steps, 5), np.array([steps // 2, steps, 1])
    ours, theirs = recurrent_pair(kind, x, batch_first=True, bidirectional=True)
    states = [floats(4, 3, 3), -floats(4, 3, 3)][: 1 + (kind == "LSTM")]

    def packed(x, lengths, *state):
        rows = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        ys, last = theirs(rows, state if kind == "LSTM" else state[0])
        return nn.utils.rnn.pad_packed_sequence(ys, True)[0], last

    assert_same(lambda x, lengths, *state: ours(x, state, lengths), packed, x, lengths, *states)
    assert_exports(lambda x, lengths: ours(x, lengths=lengths), [x, lengths], kind)


@pytest.mark.parametrize(
    ("kind", "options"), [("RNN", {"nonlinearity": "relu"}), ("GRU", {"bias": False}), ("LSTM", {})]
)
def test_recurrent_layer_exports_any_length(kind, options):
    x, longer = floats(4, 2, 5), floats(9, 2, 5)
    ours, theirs = recurrent_pair(kind, x, **options)
    assert_same(ours, theirs, x)
    assert_close(run_in_onnxruntime(onnx_io.to_onnx(ours, [x]), [longer]), flat(ours(longer)))


def copy_block(ours, theirs, names):
    for twin in theirs.parameters():
        twin.data = torch.tensor(floats(*twin.shape) / 2)
    for name, twin_name in names.items():
        mine, twin = getattr(ours, name), getattr(theirs, twin_name)
        if isinstance(twin, nn.MultiheadAttention):
            parts = zip(twin.in_proj_weight.data.chunk(3), twin.in_proj_bias.data.chunk(3))
            for linear, (W, b) in zip((mine.query, mine.key, mine.value), parts):
                linear.set_params({"W": W.T.numpy(), "b": b.numpy()})
            mine, twin = mine.output, twin.out_proj
        copy_weights(mine, twin)


BLOCK = {"attention": "self_attn", "attention_norm": "norm1", "linear1": "linear1"}
PADDING = np.arange(5) >= [[5], [3]]


@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_layer(norm_first):
    x, options = floats(2, 5, 8), {"activation": "gelu", "norm_first": norm_first}
    ours = layer.TransformerEncoderLayer(8, 2, 11, 0.0, **options)
    theirs = nn.TransformerEncoderLayer(8, 2, 11, 0.0, batch_first=True, **options)
    ours(x)
    copy_block(ours, theirs, BLOCK | {"linear2": "linear2", "feedforward_norm": "norm2"})
    hidden = torch.tensor(~np.tri(5, dtype=bool))

    def causal(x, padding):
        return ours(x, key_padding_mask=padding, is_causal=True)

    assert_same(causal, lambda x, padding: theirs(x, hidden, padding), x, PADDING)
    assert_same(ours, theirs, x, floats(5, 5))
    assert_exports(causal, [x, PADDING], "Attention", opset=23)
    tensors = Tensor(x), Tensor(PADDING)
    assert_close(singa_lite.jit(causal)(*tensors), causal(*tensors))


def test_decoder_layer():
    x, memory = floats(2, 3, 8), floats(2, 5, 8)
    ours = layer.TransformerDecoderLayer(8, 4, 11, 0.0)
    theirs = nn.TransformerDecoderLayer(8, 4, 11, 0.0, batch_first=True)
    ours(x, memory)
    cross = {"cross_attention": "multihead_attn", "cross_attention_norm": "norm2"}
    copy_block(ours, theirs, BLOCK | cross | {"linear2": "linear2", "feedforward_norm": "norm3"})
    seen = np.tri(3, dtype=bool)
    assert_same(
        lambda x, memory, padding: ours(x, memory, seen, memory_key_padding_mask=padding),
        lambda x, memory, padding: theirs(x, memory, ~torch.tensor(seen), None, None, padding),
        *(x, memory, PADDING),
    )


SCORES, LABELS = 3 * floats(6, 4), np.array([0, 3, 2, 3, 1, 0])
ROWS = np.exp(floats(4, 6).T) / np.exp(floats(4, 6).T).sum(1, keepdims=True)
WEIGHT = np.array([0.5, 2, 1, 3], np.float32)
SMOOTHED = {"weight": WEIGHT, "label_smoothing": 0.2}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "x", "t", "options"),
    [
        ("CrossEntropyLoss", SCORES, LABELS, {**SMOOTHED, "ignore_index": 3}),
        ("CrossEntropyLoss", SCORES, ROWS, SMOOTHED),
        ("CrossEntropyLoss", floats(2, 4, 3), LABELS.reshape(2, 3), SMOOTHED),
        ("NLLLoss", SCORES, LABELS, {"weight": WEIGHT}),
        ("BCELoss", ROWS, ROWS[::-1].copy(), {"weight": WEIGHT}),
        ("BCEWithLogitsLoss", 40 * SCORES, ROWS, {"weight": WEIGHT, "pos_weight": WEIGHT + 1}),
        ("MSELoss", SCORES, ROWS, {}),
        ("L1Loss", SCORES, ROWS, {}),
        ("HuberLoss", SCORES, ROWS, {"delta": 2.0}),
        ("SmoothL1Loss", SCORES, ROWS, {"beta": 2.0}),
        ("KLDivLoss", SCORES, ROWS, {}),
        ("KLDivLoss", SCORES, np.log(ROWS), {"log_target": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_loss(name, x, t, options, reduction):
    reduction = "batchmean" if (name, reduction) == ("KLDivLoss", "mean") else reduction
    twins = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    ours = getattr(layer, name)(reduction=reduction, **options)
    theirs = getattr(nn, name)(reduction=reduction, **twins)
    assert_same(lambda x: ours(x, t), lambda x: theirs(x, torch.tensor(t)), x)


def test_dlpack_goes_both_ways_by_copy():
    x = Tensor(floats(2, 3), requires_grad=True)
    twin = torch.from_dlpack(x.T)
    back = singa_lite.tensor.from_dlpack(twin)
    twin.zero_()
    assert_close([x, back], [floats(2, 3), floats(2, 3).T])
