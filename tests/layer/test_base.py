"""What all layers share: freezing, copying, modes, dtypes and errors."""

import copy
import pickle

import numpy as np
import pytest

import onnx_io
from singa_lite import Tensor, autograd, initializer, layer, tensor
from singa_lite.errors import ArgumentError, ShapeError
from tests.checks import assert_close, run_in_onnxruntime

X = np.random.default_rng(0).standard_normal((8, 5), np.float32)


LABELS = np.arange(8) % 3


def trainable(net):
    return [name for name, parameter in net.get_params().items() if parameter.requires_grad]


def test_freezing_by_pattern(net):
    assert trainable(net.freeze("hidden", "*.b")) == ["fc.W"]
    assert trainable(net.freeze().unfreeze("hidden.1")) == ["hidden.1.W", "hidden.1.b"]
    with pytest.raises(ArgumentError, match="'hid' matches nothing"):
        net.unfreeze("fc", "hid")
    before = net.fc.W.numpy()
    net(X, LABELS)
    np.testing.assert_array_equal(net.fc.W, before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("use_graph", [False, True])
def test_a_copy_trains_as_the_original_does_and_on_its_own(net, duplicate, use_graph):
    net.freeze("fc.b").graph(use_graph)
    for _ in range(3):
        net(X, LABELS)
    twin = duplicate(net)
    assert trainable(twin) == trainable(net) and twin.fc.W.name == "fc.W"
    assert_close([twin(X, LABELS)[1] for _ in range(3)], [net(X, LABELS)[1] for _ in range(3)])


def test_layers_made_on_the_first_call_follow_the_mode():
    class Late(layer.Layer):
        def initialize(self, x):
            self.drop = layer.Dropout()

        def forward(self, x):
            return self.drop(x)

    assert_close(Late().eval()(X), X)


@pytest.mark.parametrize(
    "op", [layer.LayerNorm(), layer.RMSNorm(), layer.GroupNorm(1), layer.BatchNorm(), layer.GELU()]
)
@pytest.mark.parametrize("dtype", [tensor.float16, tensor.bfloat16])
def test_half_precision_keeps_its_dtype_and_does_not_overflow(op, dtype):
    y = op(Tensor(1000 * X, dtype))
    assert y.dtype == dtype
    assert_close(y.astype(np.float32), op(1000 * X), 0.02)


def test_padding_that_holds_nan_reaches_no_gradient():
    lstm, x = layer.LSTM(3, bidirectional=True), np.float32([[[1]], [[np.nan]]])
    lstm(x, lengths=[1])[0].sum().backward()
    assert all(np.isfinite(p.grad.numpy()).all() for p in lstm.get_params().values())


@pytest.mark.parametrize("net", [layer.AdaptiveAvgPool(3), layer.Upsample(None, 1.5, "bilinear")])
def test_an_export_follows_the_image_size(net):
    image = np.random.default_rng(0).standard_normal((2, 1, 14, 9), np.float32)
    proto = onnx_io.to_onnx(net, [image[:, :, :6, :6]], dynamic_axes={"input": [0, 2, 3]})
    assert_close(run_in_onnxruntime(proto, [image]), net(image))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer.Conv2d(5, 3, group=2), ArgumentError, "5 kernels do not divide"),
        (lambda: layer.Conv2d(5, 3, pad_mode="same"), ArgumentError, "SAME_UPPER"),
        (lambda: setattr(layer.Layer(), "members", []), ArgumentError, "another name"),
        (lambda: layer.Sequential([layer.ReLU()]), ArgumentError, "one by one"),
        (lambda: layer.Sequential(layer.ReLU), ArgumentError, r"Write ReLU\("),
        (lambda: layer.Conv2d(5, 3, padding="same"), ArgumentError, "pad_mode='SAME_UPPER'"),
        (lambda: layer.BatchNorm(3, momentum=2), ArgumentError, "momentum from 0 to 1"),
        (lambda: layer.Reshape((2, -1)), TypeError, "takes no arguments"),
        (lambda: initializer.normal((2,), 0), ArgumentError, "std cannot be 0"),
        (lambda: autograd.globalaveragepool(X, "NCHW"), ArgumentError, "'channels_first' or"),
        (lambda: layer.MultiHeadAttention(5, 2), ArgumentError, "multiple of num_heads"),
        (lambda: layer.MultiHeadAttention(4, 2)(X), ShapeError, "batch, length"),
        (lambda: layer.LayerNorm(4)(X), ShapeError, r"\(4,\) at the end of \(8, 5\)"),
        (lambda: layer.GroupNorm(2)(X), ShapeError, "equal groups"),
        (lambda: layer.LSTM(3)(X), ShapeError, "three axes"),
        (lambda: layer.LSTM(3)(X[None], X[None]), ShapeError, "2 initial states"),
        (lambda: layer.GRU(3)(X[None], lengths=LABELS), IndexError, "lengths from 0 to 1"),
        (lambda: layer.Embedding(4, 2)([1.0, 2.5]), IndexError, "whole ids"),
        (lambda: layer.Upsample()(X[None]), ArgumentError, "size or a scale_factor"),
        (lambda: layer.L1Loss()(X[:, :1], X[:, 0]), ShapeError, "shaped like the prediction"),
        (lambda: autograd.einsum("ij,ij,k", X, X), ArgumentError, "2 operands"),
        (lambda: autograd.einsum("ij,ji", X, X), ShapeError, "one size for 'i'"),
        (lambda: autograd.topk(X, 6), ShapeError, "k from 0 to 5"),
    ],
)
def test_bad_use_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
