import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx.helper import make_sparse_tensor
from onnx.numpy_helper import from_array

import onnx_io
from onnx_io import ModelError
from singa_lite.errors import SingaError
from tests.checks import assert_close
from tests.onnx_models import initializers, parse, random

X, IDS = random(2, 40), np.array([1, 0])


def dense():
    text = """(float[n, 40] x, int64[k] ids) => (float[k, 40] y) {
        h = MatMul(x, w)  s = Add(h, b)  y = Gather(s, ids)
    }"""
    return parse(text, w=(40, 40), b=(40,))


def assert_works(net, x=X, ids=IDS):
    stored = initializers(dense())
    assert_close(net(x, ids), (X @ stored["w"] + stored["b"])[IDS])


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "modèle à part" / "net.ONNX"
    path.parent.mkdir()
    onnx.save(dense(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def relocate(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())


class TestSources:
    def test_every_kind(self, external):
        content = dense().SerializeToString()
        with external.open("rb") as file:
            for source in dense(), content, io.BytesIO(content), external, str(external), file:
                assert_works(onnx_io.load(source))

    def test_the_callers_proto_is_left_alone(self):
        proto = dense()
        onnx_io.load(proto, outputs=["h"])
        assert proto == dense()

    def test_nodes_may_come_in_any_order(self):
        proto = dense()
        proto.graph.node.reverse()
        assert_works(onnx_io.load(proto))

    def test_sparse_weights(self):
        proto = dense()
        for tensor in proto.graph.initializer:
            values = onnx.numpy_helper.to_array(tensor).ravel()
            parts = [from_array(x, tensor.name) for x in (values, np.arange(values.size))]
            proto.graph.sparse_initializer.append(make_sparse_tensor(*parts, tensor.dims))
        del proto.graph.initializer[:]
        net = onnx_io.load(proto)
        assert list(net.get_params()) == ["w", "b"]
        assert_works(net)
        assert_works(onnx_io.load(onnx_io.to_onnx(net)))

    def test_a_download_cache_of_links(self, external, tmp_path):
        for name in external.name, "weights":
            (tmp_path / name).symlink_to(
                (external.parent / name).rename(external.parent / name[::-1])
            )
        assert_works(onnx_io.load(tmp_path / external.name))


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


class TestBadFiles:
    @pytest.mark.parametrize(
        "content, message",
        [
            (b"", "is empty"),
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
            (zipped(), "PyTorch checkpoint"),
            (pickle.dumps({}, 2), "PyTorch checkpoint"),
            (b"<!DOCTYPE html>", "web page"),
            (b"some text", "not ONNX"),
        ],
    )
    def test_other_formats(self, content, message, tmp_path):
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(ModelError, match=f"bad.onnx.*{message}"):
            onnx_io.load(tmp_path / "bad.onnx")

    def test_truncated_anywhere(self):
        content = parse(
            "(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=(2,)
        ).SerializeToString()
        for length in range(1, len(content)):
            with pytest.raises(ModelError, match="truncated"):
                onnx_io.load(content[:length])

    def test_any_byte_damaged(self):
        text = (
            "(float[2, 2] x) => (float[2, 2] y) { t = Transpose<perm = [1, 0]>(w) y = Mul(x, t) }"
        )
        content, refused = parse(text, w=(2, 2)).SerializeToString(), 0
        for position in range(len(content)):
            for byte in 0, 1, 0x7F, 0xFF:
                try:
                    onnx_io.load(content[:position] + bytes([byte]) + content[position + 1 :])(
                        X[:, :2]
                    )
                except SingaError:
                    refused += 1
        assert refused > len(content)

    @pytest.mark.parametrize(
        "body, message",
        [
            ("a = Add(x, y)  y = Relu(a)", "cycle.*Add.*Relu"),
            ("y = Add(x, y)", "cycle"),
            ("y = Add(x, ghost)", "'ghost' is undefined.*Add"),
            ("a = Relu(x)", "'y' is undefined"),
            ("y = Relu(x)  y = Neg(x)", "'y' is defined 2 times"),
            ("a = Foo(x)  y = Bar(a)", "Bar.*Foo"),
        ],
    )
    def test_bad_graphs(self, body, message):
        with pytest.raises(ModelError, match=message):
            onnx_io.load(parse(f"(float[2] x) => (float[2] y) {{ {body} }}"))


class TestExternalData:
    def test_missing(self, external):
        (external.parent / "weights").unlink()
        with pytest.raises(ModelError, match=r"net.ONNX.*'weights'.*missing"):
            onnx_io.load(external)

    def test_needs_a_path(self, external):
        with pytest.raises(ModelError, match="by its path"):
            onnx_io.load(external.read_bytes())

    @pytest.mark.parametrize("entries", [{"offset": "-1"}, {"length": "99999"}, {"offset": "x"}])
    def test_out_of_range(self, external, entries):
        relocate(external, **entries)
        with pytest.raises(ModelError, match=r"'weights'.*(truncated|no number)"):
            onnx_io.load(external)

    @pytest.mark.parametrize("way", ["relative", "absolute", "link", "drive"])
    def test_outside_the_folder(self, external, tmp_path, way):
        outside = tmp_path / "outside"
        outside.write_bytes((external.parent / "weights").read_bytes())
        (external.parent / "link").symlink_to(outside)
        locations = {"relative": "../outside", "absolute": str(outside), "link": "link"}
        locations["drive"] = "C:weights"
        relocate(external, location=locations[way])
        with pytest.raises(ModelError, match="outside the model's folder"):
            onnx_io.load(external)


class TestHubCache:
    """snapshots/REVISION/NAME -> REPOSITORY/blobs/ETAG -> CACHE/blobs/PREFIX/HASH"""

    @staticmethod
    def cached(file, cache, digest, repository="models--a--b", shared=True):
        blob = cache / repository / "blobs" / digest
        link = cache / repository / "snapshots" / "main" / "onnx" / file.name
        stored = cache / "blobs" / digest[:2] / digest if shared else blob
        for path in blob, link, stored, cache / "blobs" / "any":
            path.parent.mkdir(parents=True, exist_ok=True)
        (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
        stored.write_bytes(file.read_bytes())
        if shared:
            blob.symlink_to(os.path.relpath(stored, blob.parent))
        link.symlink_to(os.path.relpath(blob, link.parent))
        return link

    @pytest.mark.parametrize("model_is_shared", [False, True])
    def test_data_in_the_shared_store(self, external, tmp_path, model_is_shared):
        self.cached(external.parent / "weights", tmp_path, "bb2")
        link = self.cached(external, tmp_path, "aa1", shared=model_is_shared)
        (tmp_path / "mine.onnx").symlink_to(link)
        assert_works(onnx_io.load(link))
        assert_works(onnx_io.load(tmp_path / "mine.onnx"))

    @pytest.mark.parametrize(
        "location", ["aa2", "../../../../blobs/aa/aa2", "../../../../models--c--d/blobs/aa2"]
    )
    def test_another_repositorys_blob_is_not_read(self, external, tmp_path, location):
        self.cached(external.parent / "weights", tmp_path, "aa2", "models--c--d")
        relocate(external, location=location)
        with pytest.raises(ModelError, match=r"missing|outside the model's folder"):
            onnx_io.load(self.cached(external, tmp_path, "aa1"))

    def test_a_blob_that_leads_out_of_the_store_is_not_read(self, external, tmp_path):
        stored = self.cached(external.parent / "weights", tmp_path, "bb2").resolve()
        stored.unlink()
        stored.symlink_to(external.parent / "weights")
        with pytest.raises(ModelError, match=r"missing|outside the model's folder"):
            onnx_io.load(self.cached(external, tmp_path, "aa1"))


class TestInputs:
    def test_ordinary_ones_just_work(self):
        net = onnx_io.load(dense())
        assert_works(net, X.tolist(), IDS.tolist())
        assert_works(net, X.astype(np.float64), IDS.astype(np.int32))
        assert_works(net, np.asfortranarray(X), np.broadcast_to(IDS, 2))
        assert net(ids=[], x=X).shape == (0, 40)

    @pytest.mark.parametrize(
        "args, kwargs, message",
        [
            ([X], {}, r"takes the inputs \['x', 'ids'\], but got no \['ids'\]"),
            ([X, IDS, IDS], {}, "got 3 arguments"),
            ([X], {"id": IDS}, r"no input 'id'. Its inputs are \['x', 'ids'\]"),
            ([X], {"x": X}, "'x' was given both"),
            ([X[0], IDS], {}, r"'x' needs 2 axes, as in \(n, 40\), but got shape \(40,\)"),
            ([X[:, :7], IDS], {}, r"'x' needs size 40 on axis 1.*\(2, 7\)"),
            ([X, IDS / 2], {}, "'ids' needs int64, but got float64"),
            ([None, IDS], {}, "'x' needs float32"),
            ([[[1], [2, 3]], IDS], {}, "'x' needs float32"),
            ([X, IDS + 5], {}, "from -2 to 1, but got 6"),
        ],
    )
    def test_wrong_ones_are_named(self, args, kwargs, message):
        with pytest.raises(SingaError, match=message):
            onnx_io.load(dense())(*args, **kwargs)


class TestHostileFiles:
    def test_overlapping_external_data_cannot_fill_memory(self, tmp_path):
        proto = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
        (tmp_path / "data").write_bytes(bytes(2**20))
        for i in range(100):
            tensor = proto.graph.initializer.add(name=f"w{i}", dims=[2**18], data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="data")
        (tmp_path / "net.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(ModelError, match="MAX_EXTERNAL_READS"):
            onnx_io.load(tmp_path / "net.onnx")

    def test_nesting_is_refused_before_it_exhausts_the_stack(self):
        proto = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
        graph = proto.graph
        for _ in range(1000):
            graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
        with pytest.raises(ModelError, match="MAX_NESTING"):
            onnx_io.load(proto)

    def test_an_axis_name_stays_plain_text(self):
        proto = parse("(float[n, 2] x) => (float[n, 2] y) { y = Relu(x) }")
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "\x1b[2J"
        with pytest.raises(ValueError, match=r"\\x1b\[2J"):
            onnx_io.load(proto)(np.ones(3))


def test_integers_that_the_declared_dtype_cannot_hold_are_refused():
    net = onnx_io.load(parse("(int8[2] x) => (int8[2] y) { y = Identity(x) }"))
    net.graph()
    for _ in range(4):
        assert net(np.array([-128, 127])).tolist() == [-128, 127]
    with pytest.raises(IndexError, match="'x' needs int8 values from -128 to 127, but got 200"):
        net(np.array([1, 200]))


@pytest.mark.parametrize("place", ["sparse", "function"])
@pytest.mark.parametrize("load", [onnx_io.load, onnx_io.backend.prepare])
def test_no_tensor_is_read_from_the_working_folder(place, load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_bytes(bytes(8))
    tensor = onnx.TensorProto(name="w", dims=[2], data_type=1, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="secret")
    proto = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }")
    if place == "sparse":
        indices = onnx.numpy_helper.from_array(np.arange(2))
        proto.graph.sparse_initializer.add(values=tensor, indices=indices, dims=[2])
    else:
        proto.graph.node.insert(0, onnx.helper.make_node("Peek", [], ["w"], domain="own"))
        constant = onnx.NodeProto(op_type="Constant", output=["w"])
        constant.attribute.add(name="value", ref_attr_name="default", type="TENSOR")
        function = proto.functions.add(domain="own", name="Peek", output=["w"], node=[constant])
        function.attribute_proto.add(name="default", type="TENSOR", t=tensor)
    with pytest.raises(ModelError, match="stored in 'secret'"):
        load(proto)
