"""ONNX attributes and old opsets that the standard's own cases leave out, against onnxruntime."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx_io
from tests.checks import assert_close, run_in_onnxruntime


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(op_type, opset, x, *constants, outputs=1, **attributes):
    stored = {f"c{i}": np.asarray(c) for i, c in enumerate(constants) if c is not None}
    names = ["x", *["" if c is None else f"c{i}" for i, c in enumerate(constants)]]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        "one node",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    assert_close(onnx_io.load(proto)(x), run_in_onnxruntime(proto, [x]))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"clip": 0.7}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.3], "activation_beta": [0.1]}),
        ("GRU", {"clip": 0.7}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}),
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "ScaledTanh", "Softsign"],
                "activation_alpha": [0.3, 0.9],
                "activation_beta": [0.4, 1.2],
            },
        ),
    ],
    ids=str,
)
def test_recurrence(op_type, attributes, direction):
    d, rows = 1 + (direction == "bidirectional"), 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    inputs = [random(d, rows, 2), random(d, rows, 3), random(d, 2 * rows), np.int32([5, 0, 2, 1])]
    inputs += [random(d, 4, 3), *[-random(d, 4, 3), random(d, 9)] * (op_type == "LSTM")]
    settings = {k: v * d if isinstance(v, list) else v for k, v in attributes.items()}
    settings |= {"hidden_size": 3, "direction": direction, "outputs": 2 + (op_type == "LSTM")}
    check(op_type, 7, random(5, 4, 2), *inputs, **settings)


PLACEMENTS = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric".split()
SAMPLINGS = [
    *[{"nearest_mode": m} for m in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")],
    {"mode": "linear"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "cubic"},
]


@pytest.mark.parametrize(("placement", "sampling"), [*itertools.product(PLACEMENTS, SAMPLINGS)], ids=str)
def test_resize(placement, sampling):
    x, settings = random(1, 2, 10, 6), {"coordinate_transformation_mode": placement, **sampling}
    for scales in (2, 3), (0.7, 1.7), (0.5, 1.1):
        check("Resize", 19, x, None, np.float32([1, 1, *scales]), **settings)
    for sizes in (1, 9), (15, 4), (7, 6):
        check("Resize", 19, x, None, None, [1, 2, *sizes], **settings)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resizing(mode):
    x, scales = random(1, 2, 10, 6), np.float32([1, 1, 2, 1.5])
    check("Upsample", 7, x, mode=mode, scales=scales.tolist())
    check("Upsample", 9, x, scales, mode=mode)
    check("Resize", 10, x, np.float32([1, 1, 0.6, 2.5]), mode=mode)
    check("Resize", 11, x, np.float32([]), np.float32([]), [1, 2, 4, 7], mode=mode)


def test_old_opsets():
    x, indices = 2 * random(2, 4, 3), np.array([[[2, 0, 1]]])
    check("Clip", 7, x, min=-0.5)
    check("TopK", 7, x, outputs=2, k=2, axis=1)
    check("TopK", 10, x, [2], outputs=2)
    check("Scatter", 9, x, indices, random(1, 1, 3), axis=1)
    check("OneHot", 9, indices, [3], np.float32([2, 5]), axis=1)
    check("Hardmax", 11, x)
    check("LogSoftmax", 11, x)
    check("PRelu", 7, x, random(4, 1))
    check("DepthToSpace", 7, x[..., None], blocksize=2)
    check("GroupNormalization", 21, x, random(4), -random(4), num_groups=2)
    check("BatchNormalization", 7, x, *[abs(random(4, 3)) + i for i in range(4)], spatial=0)


