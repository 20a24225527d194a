import errno
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import onnx_io
from onnx_io.files import writing
from singa_lite import Tensor, autograd, layer
from tests.checks import assert_close, run_in_onnxruntime
from tests.onnx_models import initializers, op_types, parse, random, shapes, trained


def encoder(opset=17):
    """Softmax's meaning changed at opset 13, and ReduceMean's spelling at 18."""
    mean = (
        "ReduceMean<axes = [1], keepdims = 0>(p)"
        if opset < 18
        else "ReduceMean<keepdims = 0>(p, one)"
    )
    proto = parse(
        f"""(float[n, time, 40] frames) => (float[n, 40] pooled) {{
            [project] h = MatMul(frames, w)  a = Add(h, b)  s = Softmax<axis = 1>(a)
            p = Mul(s, a)
            m = {mean}  pooled = Tanh(m)
        }}""",
        opset,
        **{"w": random(40, 40) / 6, "b": (40,)} | ({"one": [1]} if opset >= 18 else {}),
    )
    helper.set_model_props(proto, {"labels": "cat,dog"})
    proto.doc_string = "An encoder."
    return proto


def as_text(proto):
    """The parser spells out the standard domain's empty name, which a saved file omits."""
    return [line for line in str(proto).splitlines() if line.strip() != 'domain: ""']


def without_values(proto):
    bare = onnx.ModelProto()
    bare.CopyFrom(proto)
    for tensor in bare.graph.initializer:
        tensor.ClearField("raw_data")
    return as_text(bare)


def assert_runs_like(proto, net, *arrays):
    onnx.checker.check_model(proto, full_check=True)
    assert_close(run_in_onnxruntime(proto, arrays), net(*map(Tensor, arrays)))


class TestImported:
    @pytest.mark.parametrize("inputs", [None, [random(2, 3, 40)]])
    def test_is_the_same_graph_with_new_weights(self, inputs):
        net = trained(onnx_io.load(encoder(11)), random(2, 3, 40))
        saved = onnx_io.to_onnx(net, inputs)
        assert without_values(saved) == without_values(encoder(11))
        assert not np.array_equal(initializers(saved)["w"], initializers(encoder(11))["w"])
        assert_runs_like(saved, net, random(5, 7, 40))

    def test_a_file_from_training_mode_is_saved_in_inference_mode(self):
        text = """(float[n, 4] x) => (float[n, 4] y) {
            h, new_mean, new_variance = BatchNormalization<training_mode = 1>(x, g, b, mean, var)
            y, mask = Dropout(h, ratio, training)
        }"""
        stored = {"g": (4,), "b": (4,), "mean": (4,), "var": np.ones(4, np.float32)}
        proto = parse(text, ratio=np.float32(0.5), training=True, **stored)
        net, x = trained(onnx_io.load(proto), random(6, 4)), random(3, 4)
        for saved in onnx_io.to_onnx(net), onnx_io.to_onnx(layer.Sequential(net), [x]):
            assert op_types(saved) == op_types(proto)
            assert_runs_like(saved, net, x)

    def test_cut(self):
        net = trained(onnx_io.load(encoder(), outputs=["h"]), random(2, 3, 40))
        saved = onnx_io.to_onnx(net)
        assert shapes(saved.graph.output) == {"h": ["n", "time", 40]}
        assert (op_types(saved), list(initializers(saved))) == (["MatMul"], ["w"])
        assert_runs_like(saved, net, random(5, 7, 40))

    def test_cut_where_inference_finds_no_type(self):
        text = "(float[n, 4] x) => (float[n, 4] y) { h = com.microsoft.Gelu(x)  y = Neg(h) }"
        net = onnx_io.load(parse(text, domains='"com.microsoft": 1'), outputs="h")
        assert_runs_like(onnx_io.to_onnx(net), net, random(3, 4))

    def test_with_another_opset_and_other_names(self):
        net = onnx_io.load(encoder(9))
        saved = onnx_io.to_onnx(net, opset=21, output_names=["y"])
        assert saved.opset_import[0].version == 21
        assert shapes([*saved.graph.input, *saved.graph.output]) == {
            "frames": ["n", "time", 40],
            "y": ["n", 40],
        }
        assert_runs_like(saved, net, random(5, 7, 40))

    def test_a_format_too_new_for_runtimes_is_lowered(self):
        proto = encoder()
        proto.ir_version = onnx.IR_VERSION
        assert onnx_io.to_onnx(onnx_io.load(proto)).ir_version == 10


class TestInsideALargerModel:
    @pytest.mark.parametrize("asked", [None, 13, 22])
    @pytest.mark.parametrize("opset", [7, 11, 13, 17, 21])
    def test_whatever_its_opset(self, opset, asked):
        net = layer.Sequential(onnx_io.load(encoder(opset)), layer.Linear(3))
        saved = onnx_io.to_onnx(trained(net, random(2, 3, 40)), [random(2, 3, 40)], opset=asked)
        assert shapes([*saved.graph.input, *saved.graph.output]) == {
            "frames": ["n", "time", 40],
            "output": ["n", 3],
        }
        assert {"0.w", "0.b", "1.W", "1.b"} <= initializers(saved).keys()
        assert_runs_like(saved, net, random(5, 7, 40))
        if asked is None:
            assert saved.metadata_props == encoder().metadata_props
            assert saved.graph.node[0].name == "0/project"
            assert opset < 13 or op_types(saved) == [*op_types(encoder(opset)), "Gemm"]

    def test_control_flow_functions_and_handed_over_nodes_stay(self):
        proto = parse(
            """(float[n, 2] x) => (float[n, 2] y) {
                h = ai.onnx.ml.Normalizer<norm = "L1">(x)
                total = ReduceSum<keepdims = 0>(x)  positive = Greater(total, zero)
                y = If<then_branch = a () => (float[n, 2] z) <float[2, 2] v = {1, 2, 3, 4}> {
                           z = MatMul(h, v) },
                       else_branch = b () => (float[n, 2] z) { z = local.Dense(h, w) }>(positive)
            }
            <domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { c = MatMul(a, b) }""",
            domains='"ai.onnx.ml": 1, "local": 1',
            w=(2, 2),
            zero=np.float32(0),
        )
        x = abs(random(3, 2))
        net = trained(layer.Sequential(onnx_io.load(proto), layer.Linear(3)), x)
        saved = onnx_io.to_onnx(net, [x])
        assert op_types(saved) == [*op_types(proto), "Gemm"]
        assert list(map(as_text, saved.functions)) == list(map(as_text, proto.functions))
        assert_runs_like(saved, net, x[:2])
        assert_runs_like(saved, net, -x)

    def test_twice_and_beside_another(self):
        old, new = onnx_io.load(encoder(11)), onnx_io.load(encoder(18))

        def function(a, b):
            return old(a) * old(b) + new(a * 2)

        saved = onnx_io.to_onnx(function, [random(2, 3, 40), random(2, 3, 40, seed=1)])
        assert [name for name in initializers(saved) if name.endswith(".w")] == ["old.w", "new.w"]
        assert_runs_like(saved, function, random(4, 5, 40), random(4, 5, 40, seed=1))

    def test_an_operator_that_the_opset_lacks_is_written_from_ours(self):
        text = "(float[n, 4] x) => (float[n, 2] y) { h = MatMul(x, w)  y = Gelu(h) }"
        net = onnx_io.load(parse(text, 20, w=(4, 2)))
        saved = onnx_io.to_onnx(net, opset=13)
        assert "Erf" in op_types(saved) and "w" in initializers(saved)
        assert_runs_like(saved, net, random(5, 4))

    @pytest.mark.parametrize("name", ["?", "None", "N"])
    @pytest.mark.parametrize("shape", [(2, 3, 8, 8), (4, 3, 4, 4)])
    def test_unknown_sizes_that_share_a_name_stay_apart(self, name, shape):
        dims = f'["{name}", 3, "{name}", "{name}"]'
        backbone = onnx_io.load(parse(f"(float{dims} x) => (float{dims} y) {{ y = Neg(x) }}"))

        def function(x):
            y = backbone(x)
            return y.reshape(y.shape[0], 3, y.shape[3], y.shape[2])

        assert_runs_like(onnx_io.to_onnx(function, [random(*shape)]), function, random(5, 3, 6, 7))

    def test_a_head_that_needs_a_newer_opset(self):
        net = layer.Sequential(onnx_io.load(encoder(13)), lambda y: y.argmax(1) & 3)
        assert_runs_like(onnx_io.to_onnx(net, [random(2, 3, 40)]), net, random(5, 7, 40))

    @pytest.mark.parametrize("last", ["Relu(f)", "Softmax<axis = 0>(f)"])
    def test_a_batch_one_file_gets_a_dynamic_batch(self, last):
        text = f"(float[1, 2, 3] x) => (float[1, 6] y) {{ f = Reshape(x, flat)  y = {last} }}"
        net = layer.Sequential(onnx_io.load(parse(text, flat=[1, 6])), layer.Linear(3))
        assert_runs_like(onnx_io.to_onnx(net, [random(1, 2, 3)]), net, random(5, 2, 3))

    def test_gradients_pass_through_its_shape_arithmetic(self):
        text = """(float[n, 2, 3] x) => (float[n, 4] y) {
            shape = Shape(x)  rows = Gather(shape, first)  target = Concat<axis = 0>(rows, rest)
            flat = Reshape(x, target)  h = MatMul(flat, w)
            column = Concat<axis = 0>(rows, one)  token = Expand(t, column)
            joined = Concat<axis = 1>(token, h)  y = Tanh(joined)
        }"""
        net = onnx_io.load(parse(text, first=[0], rest=[-1], one=[1], w=(6, 3), t=(1, 1)))

        def saliency(x):
            x.requires_grad = True
            return autograd.grad(net(x).sum(), x)[0]

        assert_runs_like(onnx_io.to_onnx(saliency, [random(2, 2, 3)]), saliency, random(5, 2, 3))


def contents_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def assert_file_runs_like(path, net, x):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert_close(session.run(None, {session.get_inputs()[0].name: x}), net(x))
    assert_close(onnx_io.load(path)(x), net(x))


class TestFiles:
    def test_weights_go_to_external_data_past_the_limit(self, tmp_path, monkeypatch):
        monkeypatch.setattr(writing, "PROTOBUF_LIMIT", 8000)
        net, x = layer.Sequential(layer.Linear(40), layer.Linear(40)), random(2, 40)
        onnx_io.save(net, tmp_path / "net.onnx", [x])
        assert contents_of(tmp_path).keys() == {"net.onnx", "net.onnx.data"}
        assert (tmp_path / "net.onnx").stat().st_size < 2000
        assert_file_runs_like(tmp_path / "net.onnx", net, x)

    def test_an_open_file(self, tmp_path):
        net = onnx_io.load(encoder())
        with (tmp_path / "net.onnx").open("wb") as file:
            with pytest.raises(onnx_io.ExportError, match="give a path"):
                onnx_io.save(net, file, external_data=True)
            onnx_io.save(net, file)
        assert_file_runs_like(tmp_path / "net.onnx", net, random(2, 3, 40))

    def test_over_the_file_that_was_loaded(self, tmp_path):
        path, x = tmp_path / "net.onnx", random(2, 3, 40)
        onnx.save(encoder(), path)
        (tmp_path / "net.onnx.7.data").write_text("Another model's.")
        for external_data in True, True, True, False:
            net = trained(onnx_io.load(path), x, lr=1)
            onnx_io.save(net, path, external_data=external_data)
            assert_file_runs_like(path, net, x)
            assert len(contents_of(tmp_path)) == 2 + external_data

    def test_a_copy_of_the_old_model_keeps_its_data(self, tmp_path):
        path, net, x = tmp_path / "net.onnx", onnx_io.load(encoder()), random(2, 3, 40)
        onnx_io.save(net, path, external_data=True)
        (tmp_path / "net.onnx.backup").write_bytes(path.read_bytes())
        onnx_io.save(trained(onnx_io.load(path), x), path)
        assert_file_runs_like(tmp_path / "net.onnx.backup", net, x)

    @pytest.mark.parametrize("fails_at", [1, 2])
    def test_a_full_disk_changes_nothing(self, tmp_path, monkeypatch, fails_at):
        path, net = tmp_path / "net.onnx", onnx_io.load(encoder())
        onnx_io.save(net, path, external_data=True)
        before, calls = contents_of(tmp_path), []

        def fsync(descriptor):
            calls.append(descriptor)
            if len(calls) == fails_at:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space"):
            onnx_io.save(trained(net, random(2, 3, 40)), path, external_data=True)
        assert contents_of(tmp_path) == before and len(list(tmp_path.iterdir())) == 2

    @pytest.mark.parametrize("moment", ["data", "model", "old data"])
    def test_a_kill_leaves_a_whole_model_and_the_next_save_tidies_up(self, tmp_path, moment):
        path, net = tmp_path / "net.onnx", onnx_io.load(encoder())
        onnx_io.save(net, path, external_data=True)
        script = """if True:
            import os, pathlib, sys, onnx_io
            path, moment = sys.argv[1:]
            net = onnx_io.load(path)
            net.set_params({name: p.numpy() + 1 for name, p in net.get_params().items()})
            die = lambda *_, **__: os._exit(9)
            syncs = iter({"data": [die], "model": [os.fsync, die]}.get(moment, [os.fsync] * 2))
            os.fsync = lambda descriptor: next(syncs)(descriptor)
            pathlib.Path.unlink = lambda file, **_: die() if file.suffix == ".data" else None
            onnx_io.save(net, path, external_data=True)
        """
        assert subprocess.run([sys.executable, "-c", script, path, moment]).returncode == 9
        if moment == "old data":
            net.set_params({name: p.numpy() + 1 for name, p in net.get_params().items()})
        assert_file_runs_like(path, net, random(2, 3, 40))
        onnx_io.save(net, path)
        assert os.listdir(tmp_path) == ["net.onnx"]

    def test_a_refused_export_changes_nothing(self, tmp_path):
        (path := tmp_path / "net.onnx").write_text("old")
        with pytest.raises(onnx_io.ExportError):
            onnx_io.save(lambda x: x / len(x), path, [random(2, 3)])
        assert contents_of(tmp_path) == {"net.onnx": b"old"}

    def test_links_and_permissions_survive(self, tmp_path):
        (path := tmp_path / "net.onnx").write_text("old")
        path.chmod(0o640)
        (tmp_path / "latest.onnx").symlink_to(path)
        onnx_io.save(onnx_io.load(encoder()), tmp_path / "latest.onnx")
        assert (
            as_text(onnx.load(path)) == as_text(encoder()) and path.stat().st_mode & 0o777 == 0o640
        )


def test_a_node_that_only_onnxruntime_accepts_is_kept():
    """PyTorch leaves out the last axis of a real signal."""
    text = "(float[n, 16] x) => (float[n, 3, 5, 2] y) { y = STFT(x, step, window) }"
    net, x = onnx_io.load(parse(text, step=4, window=(8,))), random(2, 16)
    proto = onnx_io.to_onnx(lambda x: net(x) * 2, [x])
    assert_close(run_in_onnxruntime(proto, [x]), net(x) * 2)
