"""What ONNX's suite leaves out, old opsets above all. onnxruntime is the oracle."""

from itertools import product

import numpy as np
import pytest

import onnx_io.backend
import singa_lite
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_nodes import fixed, floats, node

IMAGES, CUBE, ROWS = floats(2, 3, 7, 6), floats(2, 3, 4), floats(3, 5)
NEGATIVE = floats(2, 2, 6, 5, low=-9, high=-1)
FILTERS, BIAS = floats(4, 3, 3, 2), floats(4)
WHOLE = np.array([[7, -7, 7, -7, 0, 6], [1, 1, -9, -9, 3, 3]])
DIVISORS = np.array([2, 2, -2, -2, 5, -3])
FAR = np.iinfo(np.int64).max
STATISTICS = [floats(3), floats(3) + 1, floats(3) - 1, floats(3, low=0.5, high=2)]
REGIONS = np.array([[0.3, 0.6, 4.1, 5.3], [-2.2, 1.4, 9.3, 3.1], [2.3, 2.4, 2.7, 2.9]], np.float32)


def transposed(**attributes):
    return node("ConvTranspose", floats(2, 4, 3, 4), FILTERS, floats(3), **attributes)


WINDOWS = [
    node("Conv", IMAGES, FILTERS, BIAS, pads=[0, 1, 2, 3]),
    node("Conv", IMAGES, floats(6, 1, 2, 2), group=3, dilations=[2, 1], opset=7),
    *[
        node("Conv", floats(1, 3, 8, 7), FILTERS, auto_pad=mode, strides=[2, 2])
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ],
    transposed(strides=[2, 3], output_padding=[1, 2], pads=[1, 0, 2, 1]),
    transposed(strides=[1, 2], dilations=[3, 2], output_padding=[0, 1]),
    *[
        transposed(strides=strides, auto_pad=mode, opset=opset)
        for mode, strides, opset in product(("SAME_UPPER", "SAME_LOWER"), ([2, 1], [4, 3]), (9, 11))
    ],
    transposed(strides=[2, 2], auto_pad="SAME_UPPER", output_padding=[1, 1]),
    *[transposed(strides=[2, 2], output_shape=size) for size in ([6, 7], [8, 9], [5, 8])],
    transposed(strides=[2, 2], output_shape=[6, 5], auto_pad="SAME_UPPER"),
    node("ConvTranspose", floats(1, 4, 5), floats(4, 3, 2), group=2, strides=[2]),
    node("MaxPool", NEGATIVE, kernel_shape=[3, 3], pads=[0, 1, 2, 1], strides=[2, 2]),
    node("MaxPool", NEGATIVE, kernel_shape=[2, 3], auto_pad="SAME_UPPER", opset=7),
    *[
        node("MaxPool", x, kernel_shape=kernel, ceil_mode=1, storage_order=order, outputs=2,
             strides=[2] * len(kernel), pads=[1] * 2 * len(kernel))
        for (x, kernel), order in product(
            [(CUBE, [2]), (NEGATIVE, [3, 2]), (floats(2, 2, 3, 4, 5), [2, 2, 3])], (0, 1)
        )
    ],
    node("AveragePool", IMAGES, kernel_shape=[3, 3], pads=[0, 1, 2, 1], opset=7),
    node("AveragePool", IMAGES, kernel_shape=[3, 2], auto_pad="SAME_LOWER", count_include_pad=1),
    node("AveragePool", IMAGES, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1],
         ceil_mode=1, count_include_pad=1, opset=19),
    node("AveragePool", IMAGES, kernel_shape=[2, 2], strides=[3, 2], dilations=[2, 2], ceil_mode=1,
         count_include_pad=1),
    node("LpPool", IMAGES, kernel_shape=[2, 3], p=3, pads=[1, 0, 0, 1], opset=11),
    node("GlobalLpPool", IMAGES, p=3, opset=7),
    node("GlobalMaxPool", CUBE, opset=7),
    node("MaxUnpool", floats(1, 1, 2, 2), np.array([[[[1, 4], [11, 18]]]]), fixed([1, 1, 4, 5]),
         kernel_shape=[2, 2], strides=[2, 2]),
    node("Col2Im", floats(2, 12, 12), fixed([5, 4]), fixed([2, 3]), pads=[0, 1, 0, 0]),
    node("Gemm", ROWS, floats(4, 3), floats(1, 4), transA=1, transB=1, alpha=.5, beta=2.0, opset=7),
]  # fmt: skip

SAMPLING = [
    *[
        node("GridSample", IMAGES, floats(2, 3, 4, 2, low=-2.5, high=2.5), mode=mode,
             padding_mode=padding, align_corners=corners, opset=20)
        for mode, padding, corners in product(
            ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
        )
    ],
    node("GridSample", IMAGES, floats(2, 3, 4, 2), mode="bilinear", opset=16),
    node("GridSample", floats(1, 2, 3, 4, 5), floats(1, 2, 2, 3, 3), opset=20),
    *[
        node("RoiAlign", IMAGES, REGIONS, np.array([1, 0, 1]), output_height=2, output_width=3,
             mode=mode, sampling_ratio=ratio, spatial_scale=0.9, opset=opset)
        for mode, ratio, opset in product(("avg", "max"), (0, 2), (10, 16))
    ],
    node("MaxRoiPool", IMAGES, fixed([[1, 0, 1, 4, 6.2], [0, 3, -4, 12, 2]]), pooled_shape=[2, 3]),
    node("DeformConv", floats(2, 4, 5, 4), floats(6, 2, 2, 3), floats(2, 24, 3, 2), floats(6),
         floats(2, 12, 3, 2), group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 0], opset=19),
    node("AffineGrid", floats(2, 2, 3), fixed([2, 1, 3, 4]), opset=20),
    *[node("DFT", floats(2, n, 2), inverse=back, opset=17) for n in (7, 128) for back in (0, 1)],
    node("DFT", floats(2, 9, 3, 1), fixed(12), fixed(1), onesided=1, opset=20),
    node("STFT", floats(2, 40, 1), fixed(6), floats(16), opset=17),
]  # fmt: skip

LAYOUT = [
    node("Reshape", CUBE, fixed([0, -1])),
    node("Reshape", floats(0, 3), fixed([3, 0]), allowzero=1),
    node("Flatten", CUBE, axis=0, opset=7),
    node("Squeeze", floats(1, 3, 1), opset=7),
    node("Squeeze", floats(1, 3, 1), axes=[-1], opset=11),
    node("Squeeze", floats(1, 3, 1)),
    node("Unsqueeze", ROWS, axes=[3, 0], opset=7),
    node("Unsqueeze", ROWS, fixed(-1)),
    node("Expand", floats(3, 1), fixed([2, 1, 4]), opset=8),
    node("Slice", CUBE, starts=[1, -3], ends=[99, -1], opset=9),
    node("Slice", CUBE, starts=[1], ends=[3], axes=[2], opset=9),
    *[
        node("Slice", CUBE, fixed([start]), fixed([end]), fixed([-1]), fixed([step]))
        for start, end, step in [(-9, -FAR, -1), (FAR, -FAR - 1, -2), (3, 1, 1), (-9, FAR, FAR)]
    ],
    node("Split", CUBE, axis=2, split=[1, 3], outputs=2, opset=7),
    node("Split", CUBE, axis=-1, outputs=2, opset=11),
    node("Split", ROWS, axis=1, num_outputs=3, outputs=3),
    node("Concat", CUBE, floats(2, 0, 4), CUBE, axis=1),
    node("Pad", ROWS, pads=[1, 0, 0, 2], value=1.5, opset=7),
    node("Pad", ROWS, fixed([-1, 2, 1, -2])),
    node("Pad", ROWS, fixed([1, 2]), floats(), fixed([-1])),
    *[node("Pad", ROWS, fixed([2, 1, 0, 3]), mode=mode) for mode in ("reflect", "edge", "wrap")],
    node("Gather", ROWS, np.array([[0, -1], [2, 2]])),
    node("Gather", CUBE, fixed(-1), axis=-2),
    node("GatherND", CUBE, np.array([[[-1], [0]], [[2], [2]]]), batch_dims=1),
    node("GatherND", CUBE, np.array([[1, -1], [1, 2]]), opset=11),
    *[
        node("ScatterND", CUBE, np.array([[1, -1], [0, 0], [1, 2]]), floats(3, 4), reduction=how)
        for how in ("add", "mul", "max", "min")
    ],
    node("ScatterND", ROWS, np.array([[2], [0]]), floats(2, 5), opset=11),
    node("ReverseSequence", CUBE, np.array([2, 1, 2]), opset=10),
    node("Trilu", CUBE, np.array(-1), upper=0),
    node("Compress", ROWS, fixed([False, True, True]), axis=1, opset=9),
    node("Unique", WHOLE, sorted=0, outputs=4, opset=11),
    node("Range", fixed(1.0), fixed(-0.3), fixed(-0.25)),
    node("Range", fixed(3), fixed(-4), fixed(-3)),
    node("ConstantOfShape", fixed([], np.int64), value=fixed([3])),
    node("EyeLike", ROWS, k=-1, opset=9),
    node("Shape", CUBE, start=-9, end=-1),
]

NUMBERS = [
    node("Div", WHOLE, DIVISORS),
    *[node("Mod", WHOLE, DIVISORS, fmod=fmod) for fmod in (0, 1)],
    node("Mod", ROWS * 3, floats(5), fmod=1),
    node("Pow", ROWS, fixed(3.0)),
    node("Pow", abs(ROWS), floats(5), opset=7),
    node("Pow", WHOLE, np.array(2.0, np.float32).astype(np.float64)),
    node("Mean", ROWS, floats(5), floats(3, 1), opset=8),
    node("BitShift", np.array([1, 200], np.uint8), np.array([7, 1], np.uint8), direction="LEFT"),
    node("Cast", np.array(["1.5", "-INF", "1e3"], object), to=1),
    node("Cast", np.array([[0.25, -3]], np.float16), to=6),
    *[
        node(name, CUBE, axes=[0, -1], keepdims=0, opset=11)
        for name in ("ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceSumSquare", "ReduceProd")
    ],
    node("ReduceLogSumExp", CUBE + 1000, fixed([1])),
    node("ReduceMean", WHOLE, fixed([1])),
    node("Det", floats(2, 3, 4, 4)),
    node("Det", np.float32([[0, 1, 2], [0, 3, 4], [0, 5, 7]]), opset=11),
    node("CumProd", np.float32([[2, 0, 3, -1, 0.5]]), fixed(1), exclusive=1, reverse=1, opset=26),
    node("ReduceSum", CUBE, fixed([], np.int64), noop_with_empty_axes=1),
    *[
        node(name, WHOLE.astype(np.int32), axis=1, select_last_index=last)
        for name, last in product(("ArgMax", "ArgMin"), (0, 1))
    ],
    *[node(name, CUBE, opset=11) for name in ("Softmax", "LogSoftmax", "Hardmax")],
    node("Softmax", CUBE + np.float32([[[0]], [[5000]]]), axis=1, opset=13),
    node("Clip", ROWS, None, fixed(0.5)),
    node("Clip", ROWS),
    node("Clip", ROWS, min=-0.5, opset=7),
    node("Dropout", ROWS, fixed(0.5), fixed(False), outputs=2),
    node("Dropout", ROWS, ratio=0.3, opset=7),
    node("BatchNormalization", IMAGES, *STATISTICS, momentum=0.1, opset=9),
    node("BatchNormalization", CUBE, *[abs(floats(3, 4))] * 4, spatial=0, opset=7),
    node("BatchNormalization", IMAGES, *STATISTICS, momentum=0.75, training_mode=1, outputs=3),
    node("SoftmaxCrossEntropyLoss", ROWS, np.array([4, -100, 0]), ignore_index=-100),
    node("Resize", IMAGES, None, None, fixed([2, 3, 4, 9]), mode="linear",
         coordinate_transformation_mode="align_corners"),
    node("Resize", floats(1, 1, 4, 6), None, fixed([1, 1, 0.5, 1.5])),
    node("GRU", CUBE, floats(1, 15, 4), floats(1, 15, 5), floats(1, 30), hidden_size=5,
         linear_before_reset=1, outputs=2),
    node("LSTM", floats(4, 3, 2), floats(2, 12, 2), floats(2, 12, 3), floats(2, 24),
         np.array([4, 1, 2], np.int32), hidden_size=3, direction="bidirectional", outputs=3),
]  # fmt: skip

HIDDEN, WIDE = floats(2, 3, 8), [floats(8), floats(8) + 1, floats(8) - 1]
PROJECTION = [HIDDEN, floats(8, 24) / 3, floats(24)]
TOKENS, FLAGS = np.array([[4, 0, 4], [1, 2, 3]], np.int32), np.int32([[1, 1, 0], [1, 0, 0]])
CAUSAL = np.int32([np.tri(3)] * 2)


def fused(op_type, *inputs, **attributes):
    return node(f"com.microsoft.{op_type}", *inputs, **attributes)


def grouped(length, past, last, packed=False, more=(), **attributes):
    """Four heads of 32 features share two. `last` is each sample's last position."""
    q, k, v = (floats(len(last), length, 32 * heads) for heads in (4, 2, 2))
    inputs = [np.concatenate([q, k, -v], 2), None, None] if packed else [q, k, -v]
    inputs += [None if past is None else floats(len(last), 2, past, 32) * n for n in (1, 2)]
    inputs += [np.int32(last), fixed(max(last) + 1, np.int32), *more]
    return fused(
        "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes
    )


def turns(pairs):
    return [fixed(wave(floats(9, pairs))) for wave in (np.cos, np.sin)]


FUSED = [
    *[fused(name, HIDDEN) for name in ("Gelu", "FastGelu", "QuickGelu")],
    *[fused(name, HIDDEN, WIDE[0]) for name in ("BiasGelu", "FastGelu")],
    fused("FusedMatMul", HIDDEN, floats(5, 8), transB=1, alpha=0.25),
    fused("FusedMatMul", floats(4, 2, 3), floats(4, 2, 5), transA=1, transBatchA=1, transBatchB=1),
    fused("FusedGemm", ROWS, floats(5, 4), BIAS, activation="LeakyRelu", activation_alpha=0.2),
    fused("FusedConv", IMAGES, FILTERS, BIAS, activation="Clip", activation_params=[0.0, 1.0]),
    fused("FusedConv", IMAGES, FILTERS, BIAS, floats(2, 4, 5, 5), activation="Relu"),
    fused("SkipLayerNormalization", HIDDEN, floats(1, 3, 8), *WIDE, outputs=["y", "", "", "sum"]),
    fused("SkipSimplifiedLayerNormalization", HIDDEN, -HIDDEN / 2, *WIDE[:2], epsilon=1e-3),
    node("SimplifiedLayerNormalization", HIDDEN, WIDE[0], opset=14),
    node("LayerNormalization", HIDDEN, *WIDE[:2], opset=11),
    fused("EmbedLayerNormalization", TOKENS, FLAGS, floats(5, 8), floats(4, 8), floats(2, 8),
          *WIDE[:2], FLAGS, outputs=3),
    fused("EmbedLayerNormalization", TOKENS, None, floats(5, 8), floats(4, 8), None, *WIDE[:2],
          None, FLAGS, outputs=2),
    *[
        fused("Attention", *PROJECTION, mask, num_heads=2)
        for mask in (None, FLAGS, np.int32([3, 1]), np.int32([3, 2, 1, 0]), CAUSAL)
    ],
    fused("Attention", *PROJECTION, None, floats(2, 2, 2, 2, 4), num_heads=2, unidirectional=1,
          outputs=2),
    fused("Attention", *PROJECTION, FLAGS, None, floats(1, 2, 3, 3), num_heads=2, scale=0.3,
          qkv_hidden_sizes=[6, 6, 12]),
    fused("MultiHeadAttention", HIDDEN, HIDDEN / 2, -HIDDEN, floats(24), FLAGS, num_heads=4),
    fused("MultiHeadAttention", HIDDEN, HIDDEN / 2, -HIDDEN, None, None, None, floats(2, 2, 1, 4),
          -floats(2, 2, 1, 4), num_heads=2, unidirectional=1, outputs=3),
    fused("MultiHeadAttention", HIDDEN, floats(2, 5, 8), -floats(2, 5, 8), num_heads=2,
          unidirectional=1),
    fused("MultiHeadAttention", HIDDEN, floats(2, 2, 5, 4), -floats(2, 2, 5, 4), floats(24),
          num_heads=2),
    fused("RotaryEmbedding", HIDDEN, np.array([2]), *turns(2), interleaved=1),
    fused("RotaryEmbedding", floats(2, 2, 3, 8), TOKENS.astype(np.int64), *turns(2), num_heads=2,
          rotary_embedding_dim=4),
    grouped(4, None, [3, 3], softcap=0.7, scale=0.3, causal=0),
    grouped(4, 0, [3, 1], packed=True, more=turns(16), do_rotary=1, local_window_size=2),
    grouped(3, None, [2], more=[*turns(16), np.array([[3, 0, 0]])], do_rotary=1, smooth_softmax=1),
    grouped(2, 7, [4], more=[None, None, None, floats(1, 1, 2, 5), floats(4)]),
    grouped(1, 3, [3, 1], more=turns(8), do_rotary=1, rotary_interleaved=1),
]  # fmt: skip


def levels(*shape, dtype=np.uint8):
    return (floats(*shape, low=0, high=256) + np.iinfo(dtype).min).astype(dtype)


BYTE_IMAGES, SCALE, ZERO = levels(2, 3, 5, 5), fixed(0.02), fixed(120, np.uint8)
QUANTIZED = [
    node("QuantizeLinear", np.float32([0, -np.inf] * 8), fixed(np.inf), fixed(127, np.int8)),
    node("QuantizeLinear", np.arange(-9, 300, dtype=np.float32) / 2, fixed(1.0), opset=10),
    node("QuantizeLinear", CUBE, fixed([0.1, 0.01, 0.003]), fixed([1, -5, 0], np.int8), opset=13),
    node("DequantizeLinear", levels(3, 2), fixed([0.1, 2.0]), fixed([3, 200], np.uint8), opset=13),
    node("DequantizeLinear", levels(2, 5), fixed(floats(2, 3)), axis=1, block_size=2),
    *[node("DynamicQuantizeLinear", x, outputs=3) for x in (IMAGES, NEGATIVE, ROWS * 0)],
    node("MatMulInteger", levels(2, 3, 900), levels(900, 4), ZERO, levels(4)),
    node("ConvInteger", BYTE_IMAGES, levels(4, 3, 2, 2), ZERO, ZERO, pads=[1, 0, 0, 1]),
    node("QLinearMatMul", levels(3, 9), SCALE, ZERO, levels(9, 2), fixed([0.01, 0.02]), levels(2),
         fixed(0.3), ZERO, opset=10),
    node("QLinearConv", BYTE_IMAGES, SCALE, ZERO, levels(2, 3, 3, 3), fixed([0.01, 0.02]),
         fixed([128, 128], np.uint8), fixed(0.2), ZERO, fixed([900, -70], np.int32), pads=[1] * 4),
]  # fmt: skip

EMPTY = [node(name, floats(2, 0), fixed([1])) for name in ("ReduceMax", "ReduceMin", "ReduceL2")]

DIFFERENTIABLE = WINDOWS + SAMPLING + LAYOUT + NUMBERS + FUSED
# How much these compute depends on the values that they are given.
_NEVER_COMPILED = ("Unique", "RoiAlign")


@pytest.mark.usefixtures("no_handover")
@pytest.mark.parametrize("sample", DIFFERENTIABLE + QUANTIZED + EMPTY, ids=repr)
def test_value_matches_onnxruntime(sample):
    got = onnx_io.backend.run_model(sample.model, sample.arrays)
    want = run_in_onnxruntime(sample.model, [x.copy() for x in sample.arrays])
    assert [y.dtype for y in got] == [y.dtype for y in want]
    assert_close(got, want)


@pytest.mark.parametrize("sample", DIFFERENTIABLE, ids=repr)
def test_gradient_matches_finite_differences(sample):
    sample.check_gradient()


@pytest.mark.parametrize(
    "sample",
    {
        s.name.split("-")[0]: s
        for s in DIFFERENTIABLE + QUANTIZED
        if not s.name.startswith(_NEVER_COMPILED)
    }.values(),
    ids=repr,
)
def test_graph_mode_compiles_it(sample):
    sample.check_graph_mode()


class TestFormsThatOnnxruntimeRunsOnlyOnGpus:
    """Each is compared with the same thing spelled in the forms that it does run."""

    @pytest.mark.parametrize("apart", [0, 1])
    def test_packed_inputs(self, apart):
        qkv, bias = [HIDDEN, HIDDEN / 2, floats(3, 2, 8).swapaxes(0, 1).copy()], floats(24)
        packed = np.stack([x.reshape(2, 3, 2, 4) for x in qkv[apart:]], 3)
        inputs = [HIDDEN, packed] if apart else [packed, None]
        sample = fused("MultiHeadAttention", *inputs, None, bias, num_heads=2)
        plain = fused("MultiHeadAttention", *qkv, bias, num_heads=2)
        assert_close(sample.run(*sample.tensors()), run_in_onnxruntime(plain.model, plain.arrays))

    def test_rotary_attention(self):
        def run(*inputs, **attributes):
            sample = fused(*inputs, num_heads=2, **attributes)
            return run_in_onnxruntime(sample.model, sample.arrays)[0]

        x, w, bias = PROJECTION
        angles = np.float32(np.arange(9)[:, None] * [1, 0.01])
        rotation, past = [np.array([2]), np.cos(angles), np.sin(angles)], floats(2, 2, 2, 2, 4)
        q, k, v = np.split(x @ w + bias, 3, 2)
        q, k = (run("RotaryEmbedding", t, *rotation) for t in (q, k))
        want = run("MultiHeadAttention", q, k, v, None, None, None, *past, outputs=3)
        sample = fused("Attention", *PROJECTION, None, past, num_heads=2, do_rotary=1)
        assert_close(sample.run(*sample.tensors()), want)


def test_a_sink_trains_and_rotary_tables_do_not():
    sample = grouped(2, 0, [1], more=[*turns(16), None, None, fixed([0.0] * 4)], do_rotary=1)
    assert list(onnx_io.load(sample.model).get_params()) == ["x11"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_a_linear_resize_of_integers_drops_the_fraction_as_onnxruntime_does(dtype):
    images = levels(1, 2, 5, 7, dtype=np.int8).astype(dtype)
    sample = node("Resize", images, None, fixed([1.0, 1, 2, 4]), mode="linear")
    want = run_in_onnxruntime(sample.model, sample.arrays)
    assert_close(onnx_io.backend.run_model(sample.model, sample.arrays), want)


def test_our_own_resize_of_integers_rounds_in_the_file_too():
    def stretch(x):
        return singa_lite.autograd.interpolate(x, scale_factor=(1, 2), mode="bilinear")

    x = np.uint8([0, 7]).reshape(1, 1, 1, 2)
    assert stretch(x).flatten().tolist() == [0, 2, 5, 7]
    assert_close(run_in_onnxruntime(onnx_io.to_onnx(stretch, [x]), [x]), stretch(x))
