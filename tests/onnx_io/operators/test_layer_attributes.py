"""ONNX attributes and old opsets that the standard's own cases leave out, against onnxruntime."""

import itertools

import numpy as np
import pytest

import onnx_io
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_nodes import fixed, floats, node

pytestmark = pytest.mark.usefixtures("no_handover")


def check(op_type, opset, x, *constants, **attributes):
    stored = [None if values is None else fixed(values) for values in constants]
    sample = node(op_type, x, *stored, opset=opset, **attributes)
    assert_close(sample.run(*sample.tensors()), run_in_onnxruntime(sample.model, sample.arrays))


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
    inputs = [floats(d, rows, 2), floats(d, rows, 3), floats(d, 2 * rows), np.int32([5, 0, 2, 1])]
    inputs += [floats(d, 4, 3), *[-floats(d, 4, 3), floats(d, 9)] * (op_type == "LSTM")]
    settings = {k: v * d if isinstance(v, list) else v for k, v in attributes.items()}
    settings |= {"hidden_size": 3, "direction": direction, "outputs": 2 + (op_type == "LSTM")}
    check(op_type, 7, floats(5, 4, 2), *inputs, **settings)


PLACEMENTS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
SAMPLINGS = [
    *[{"nearest_mode": m} for m in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")],
    {"mode": "linear"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "cubic"},
]


@pytest.mark.parametrize(
    ("placement", "sampling"), [*itertools.product(PLACEMENTS, SAMPLINGS)], ids=str
)
def test_resize(placement, sampling):
    x, settings = floats(1, 2, 10, 6), {"coordinate_transformation_mode": placement, **sampling}
    for scales in (2, 3), (0.7, 1.7), (0.5, 1.1):
        check("Resize", 19, x, None, np.float32([1, 1, *scales]), **settings)
    for sizes in (1, 9), (15, 4), (7, 6):
        check("Resize", 19, x, None, None, [1, 2, *sizes], **settings)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resizing(mode):
    x, scales = floats(1, 2, 10, 6), np.float32([1, 1, 2, 1.5])
    check("Upsample", 7, x, mode=mode, scales=scales.tolist())
    check("Upsample", 9, x, scales, mode=mode)
    check("Resize", 10, x, np.float32([1, 1, 0.6, 2.5]), mode=mode)
    check("Resize", 11, x, np.float32([]), np.float32([]), [1, 2, 4, 7], mode=mode)


def test_old_opsets():
    x, indices = 2 * floats(2, 4, 3), np.array([[[2, 0, 1]]])
    check("Clip", 7, x, min=-0.5)
    check("TopK", 7, x, outputs=2, k=2, axis=1)
    check("TopK", 10, x, [2], outputs=2)
    check("Scatter", 9, x, indices, floats(1, 1, 3), axis=1)
    check("OneHot", 9, indices, [3], np.float32([2, 5]), axis=1)
    check("Hardmax", 11, x)
    check("LogSoftmax", 11, x)
    check("PRelu", 7, x, floats(4, 1))
    check("DepthToSpace", 7, x[..., None], blocksize=2)
    check("GroupNormalization", 21, x, floats(4), -floats(4), num_groups=2)
    check("BatchNormalization", 7, x, *[abs(floats(4, 3)) + i for i in range(4)], spatial=0)


@pytest.mark.parametrize(
    ("op_type", "constants"),
    [
        ("Resize", [None, fixed([1e6, 1e6])]),
        ("Tile", [fixed([10**6, 10**6])]),
        ("OneHot", [fixed(10**12), fixed([0, 1])]),
    ],
)
def test_a_file_cannot_ask_for_terabytes(op_type, constants):
    sample = node(op_type, floats(2, 3), *constants)
    with pytest.raises(onnx_io.ModelError, match="MAX_TENSOR_BYTES"):
        sample.run(*sample.tensors())
