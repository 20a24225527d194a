"""If, Loop and Scan in both directions, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_io
from singa_lite import Tensor, jit, layer
from singa_lite import autograd as ag
from tests.checks import assert_close
from tests.transforms import test_control_flow as native
from tests.transforms.test_control_flow import plans  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::singa_lite.errors.EagerFallbackWarning")


def floats(*shape):
    return native.floats(*shape).astype(np.float32)


def in_onnxruntime(proto, *arrays):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return session.run(None, {x.name: np.asarray(a) for x, a in zip(session.get_inputs(), arrays)})


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]>' + text)


BRANCH = """g (float[n, 3] x, bool flag) => (float[n, 3] y) {
    y = If (flag) <then_branch = a () => (float[n, 3] p) { p = Sin (x) },
                   else_branch = b () => (float[n, 3] q) { q = Mul (x, x) }>
}"""
SCAN = """g (float[n, 3] x, bool flag) => (float[3] last, float[3, n] y)
    <float[3] zero = {0, 0, 0}> {
    last, y = Scan (zero, x) <num_scan_inputs = 1, scan_input_directions = [1],
        scan_output_axes = [1],
        body = b (float[3] h, float[3] row) => (float[3] new, float[3] out) {
            sum = Add (h, row)  new = Tanh (sum)  out = Mul (new, row)
        }>
}"""
COUNTED = """g (float[n, 3] x, bool flag) => (float[3] last, float[n, 3] y)
    <float[3] zero = {0, 0, 0}, bool yes = {1}, int64 axis = {0}> {
    shape = Shape (x)  count = Gather (shape, axis)
    last, y = Loop (count, yes, zero) <
        body = b (int64 i, bool go, float[3] h) => (bool on, float[3] new, float[3] out) {
            on = Identity (yes)  row = Gather (x, i)  sum = Add (h, row)
            new = Tanh (sum)  out = Mul (new, row)
        }>
}"""
STOPPING = """g (float[n, 3] x, bool flag) => (float[n, 3] y)
    <int64 most = {9}, float limit = {40}> {
    y = Loop (most, flag, x) <
        body = b (int64 i, bool go, float[n, 3] h) => (bool on, float[n, 3] new) {
            new = Add (h, h)  size = ReduceL1 <keepdims = 0> (new)  on = Less (size, limit)
        }>
}"""
GROWING = """g (float[n, 3] x, bool flag) => (float[m, 3] y) <int64 count = {2}> {
    y = Loop (count, flag, x) <
        body = b (int64 i, bool go, float[k, 3] h) => (bool on, float[j, 3] new) {
            on = Identity (go)  new = Concat <axis = 0> (h, x)
        }>
}"""
FILES = {"branch": BRANCH, "scan": SCAN, "counted": COUNTED, "stopping": STOPPING}
CALLS = [(4, True), (5, False), (30, True), (7, False), (50, True)]


class TestImport:
    @native.MODES
    @pytest.mark.parametrize("text", [*FILES.values(), GROWING], ids=[*FILES, "growing"])
    def test_values(self, text, mode):
        run = mode(onnx_io.load(parsed(text)))
        for length, flag in CALLS:
            found = run(floats(length, 3), np.array(flag))
            wanted = in_onnxruntime(parsed(text), floats(length, 3), flag)
            assert_close([found] if isinstance(found, Tensor) else list(found), wanted)

    @pytest.mark.parametrize("name", FILES)
    def test_gradients(self, name):
        net = onnx_io.load(parsed(FILES[name].replace("float", "double")))
        x = Tensor(native.floats(4, 3), requires_grad=True)
        assert ag.gradcheck(lambda x: net(x, np.array(True)), [x])

    @pytest.mark.parametrize("name", FILES)
    def test_one_call_and_one_plan_serve_any_length_and_branch(self, name, plans):  # noqa: F811
        run = jit(onnx_io.load(parsed(FILES[name])))
        for length, flag in CALLS:
            run(floats(length, 3), np.array(flag))
        entries = [entry for found in run._recording.entries.values() for entry in found]
        assert len(plans) == 2 and not any(entry.is_opaque for entry in entries)


class TestExport:
    @staticmethod
    def assert_exports(function, example, other, axes, op_type):
        proto = onnx_io.to_onnx(function, example, dynamic_axes=dict(enumerate(axes)))
        assert op_type in [node.op_type for node in proto.graph.node]
        wanted = function(*map(Tensor, other))
        assert_close(in_onnxruntime(proto, *other), list(wanted))

    @pytest.mark.parametrize("differentiated", [False, True], ids=["value", "gradient"])
    @pytest.mark.parametrize("program", native.PROGRAMS)
    def test_scan_takes_any_length_and_batch(self, program, differentiated):
        def function(*xs):
            with ag.enable_grad():
                for x in xs:
                    x.requires_grad = True
                run = native.with_gradients(program)
                return run(*xs) if differentiated else program(ag.scan, ag.cond, *xs)

        example, other = (
            [floats(n, 3), floats(t, n, 3), floats(3, 3)] for t, n in ((5, 2), (7, 4))
        )
        axes = [{0: "batch"}, {0: "time", 1: "batch"}, {0: None}]
        self.assert_exports(function, example, other, axes, "Scan")

    @pytest.mark.parametrize("kind", [layer.RNN, layer.GRU, layer.LSTM])
    def test_a_recurrent_gradient_takes_any_length(self, kind):
        net = kind(3, 4, bidirectional=True)

        def saliency(x):
            x.requires_grad = True
            return ag.grad(ag.sin(net(x)[0]).sum(), [x, net.R[0]])

        axes = [{0: "time", 1: "batch"}]
        self.assert_exports(saliency, [floats(5, 2, 3)], [floats(11, 3, 3)], axes, "Scan")

    def test_a_length_without_sequences(self):
        def powers(x):
            return ag.scan(lambda p, _: (p * x, p), x, length=x.shape[0], reverse=True)

        self.assert_exports(powers, [floats(3, 2)], [floats(5, 2)], [{0: "n"}], "Loop")

    def test_while_loop(self):
        def halved(x):
            return ag.while_loop(
                lambda s: abs(s[0]).sum() > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0)
            )

        self.assert_exports(halved, [floats(3, 2)], [floats(50, 2)], [{0: "n"}], "Loop")

    def test_cond_and_its_gradient(self):
        def chosen(x):
            x.requires_grad = True
            y = ag.cond(x.sum() > 0, lambda: ag.sin(x), lambda: x * x / x.shape[0])
            return y, *ag.grad(y.sum(), x)

        self.assert_exports(chosen, [abs(floats(3, 2))], [-abs(floats(5, 2))], [{0: "n"}], "If")
