"""What onnx_ir cannot hold on its own still loads, runs and is saved."""

import copy
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_io
from onnx_io import ModelError
from onnx_io.files.conversion import to_proto
from onnx_io.files.reading import read
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_models import initializers, op_types, parse, random

X = random(2, 3)


def test_a_map_keeps_its_type():
    text = """(float[n, 3] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8, 9]>(x)
    }"""
    proto = parse(text, domains='"ai.onnx.ml": 1')
    net = onnx_io.load(proto)
    for same in net, pickle.loads(pickle.dumps(net)), onnx_io.load(proto, outputs="y"):
        assert onnx_io.to_onnx(same).graph.output == proto.graph.output


def test_a_branch_may_return_a_value_from_around_it():
    text = """(bool c, float[2, 3] x) => (float[2, 3] y) {
        y = If(c) <then_branch = a () => (x) {}, else_branch = b () => (r) { r = Neg(x) }>
    }"""
    net = onnx_io.load(parse(text))
    assert_close(net(True, X), X)
    assert_close(run_in_onnxruntime(onnx_io.to_onnx(net), [np.array(True), X]), X)


def test_a_function_may_take_a_graph():
    text = """(bool c) => (float y) {
        y = f.Either <body = a () => (float r) { r = Constant<value_float = 3.0>() }> (c)
    }
    <domain: "f", opset_import: ["": 17]> Either <body> (c) => (y) {
        y = If(c) <then_branch: graph = @body, else_branch: graph = @body>
    }"""
    proto = parse(text, domains='"f": 1')
    net = onnx_io.load(proto)
    assert net(True).item() == 3
    (saved,), (given,) = onnx_io.to_onnx(net).functions[0].node, proto.functions[0].node
    assert [a.type for a in saved.attribute] == [a.type for a in given.attribute]


def test_a_sparse_constant():
    proto = parse("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, k) }")
    parts = map(numpy_helper.from_array, (np.float32([5]), np.int64([1])))
    sparse = helper.make_sparse_tensor(*parts, [3])
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    assert_close(onnx_io.load(proto)(X), X + np.float32([0, 5, 0]))


@pytest.mark.parametrize("size", [2, 2000])
def test_text_is_stored_as_text(size, tmp_path):
    words = np.array(["été", "b"] * (size // 2), object)
    proto = parse("(int64[1] i) => (string[1] y) { y = Gather(words, i) }", words=words)
    onnx_io.save(copy.deepcopy(onnx_io.load(proto)), tmp_path / "net.onnx", external_data=True)
    assert onnx_io.load(tmp_path / "net.onnx")([0]).tolist() == ["été"]


def test_a_tensor_without_values_is_not_taken_for_zeros():
    proto = parse("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }", w=(3,))
    proto.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(ModelError, match="'w' is damaged"):
        onnx_io.load(proto)


def test_nodes_that_are_in_order_keep_it():
    text = "(float x) => (float y) { a = Sin(x) b = Cos(x) c = Exp(a) d = Abs(x) y = Sum(d, c, b) }"
    assert op_types(to_proto(read(parse(text)))) == op_types(parse(text))


def test_a_cut_drops_what_only_a_dropped_branch_read():
    text = """(bool c, float[2, 3] x) => (float[2, 3] y) {
        h = Tanh(x)  k = Mul(x, w)
        y = If(c) <then_branch = a () => (r) { r = Neg(k) },
                   else_branch = b () => (s) { s = Abs(h) }>
    }"""
    saved = onnx_io.to_onnx(onnx_io.load(parse(text, w=(3,)), outputs="h"))
    onnx.checker.check_model(saved)
    assert op_types(saved) == ["Tanh"] and not initializers(saved)


def test_training_info_is_saved_again():
    proto = parse("(float[n, 3] x) => (float[n, 3] y) { y = Mul(x, w) }", w=(3,))
    proto.training_info.add().update_binding.add(key="w", value="new_w")
    saved = onnx_io.to_onnx(onnx_io.load(proto))
    assert saved.training_info == proto.training_info and not saved.metadata_props
