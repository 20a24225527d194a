"""Files that ask for too much are refused or interrupted, and the others cost linear work."""

import cProfile
import gc
import signal
import threading
import tracemalloc

import numpy as np
import onnx
import pytest

import onnx_io
import singa_lite
from onnx_io import ModelError
from onnx_io.table import READERS
from tests.onnx_models import parse
from tests.onnx_nodes import fixed, floats, node

X, HUGE = floats(2, 3), 2**20
COLUMN, ROW, PLACES = floats(4000, 1), floats(1, 4000), np.zeros(4000, np.int64)


def calls(depth, each, last="Sin"):
    """Functions that call the next one `each` times, `depth` deep."""
    bodies = [
        f'<domain: "f", opset_import: ["": 17, "f": 1]> F{i} (v0) => (v{each}) {{'
        + " ".join(f"v{n + 1} = {f'f.F{i + 1}' if i < depth else last}(v{n})" for n in range(each))
        + "}"
        for i in range(depth + 1)
    ]
    return parse(
        "(float[3] x) => (float[3] y) { y = f.F0(x) }" + "\n".join(bodies), domains='"f": 1'
    )


LOOP_OF_SINES = parse("""(int64 n, float[3] x) => (float[3] y) {
    y = Loop(n, , x) <body = b (int64 i, bool c, float[3] h) => (bool c, k) { k = Sin(h) }>
}""")


def calls_that_all_differ(depth):
    """Each function calls the next twice, and gives one more of its attributes either value."""
    names, bodies = [f"a{i}" for i in range(depth)], []
    for i in range(depth):
        passed = "".join(f", {name}: int = @{name}" for name in names[:i])
        first, second = (f"f.F{i + 1} <a{i} = {n}{passed}>" for n in (0, 1))
        header = f'<domain: "f", opset_import: ["f": 1]> F{i} <{", ".join(names)}> (x) => (y)'
        bodies.append(f"{header} {{ h = {first} (x) y = {second} (h) }}")
    return parse("(float x) => (float y) { y = f.F0(x) }" + "\n".join(bodies), domains='"f": 1')


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (calls(40, 2), "MAX_EXPANDED_NODES"),
        (calls_that_all_differ(30), "MAX_EXPANDED_NODES"),
        (calls(200, 1), "MAX_NESTING"),
        (calls(1, 1, last="f.F0"), "calls itself"),
    ],
    ids=["wide", "varied", "deep", "recursive"],
)
def test_functions_cannot_expand_without_end(model, complaint):
    with pytest.raises(ModelError, match=complaint):
        onnx_io.load(model)


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize(
    "sample",
    [
        node("ConstantOfShape", fixed([HUGE, HUGE])),
        node("Expand", X, fixed([HUGE, HUGE, 1, 1])),
        node("Range", fixed(0), fixed(HUGE**2), fixed(1)),
        node("Tile", X, fixed([HUGE, HUGE])),
        *[node("Pad", X, fixed([0, 0, 0, 16 * HUGE]), mode=mode) for mode in ("constant", "edge")],
        node("OneHot", np.array([1]), fixed(HUGE**2), fixed([0, 1])),
        node("Resize", X, None, None, fixed([HUGE, HUGE])),
        node("Resize", X, None, fixed([1e6, 1e6])),
        node("RandomNormal", shape=[HUGE, HUGE]),
        node("Conv", X[None, None], X[None, None], pads=[HUGE] * 4),
        node("Conv", ROW[:, None], COLUMN[:, None]),
        node("ConvTranspose", X[None, None], X[None, None], strides=[HUGE] * 2),
        *[node(name, COLUMN, ROW) for name in ("Add", "Pow", "Less", "MatMul", "Gemm")],
        node("Einsum", COLUMN, ROW, equation="ij,jk->ik"),
        node("Gather", ROW, PLACES),
        node("Attention", *[COLUMN[None, None]] * 3, opset=23, outputs=4),
        node("Concat", *[floats(100_000)] * 20, axis=0),
        node("com.microsoft.CDist", COLUMN, COLUMN, metric="euclidean"),
        node("MelWeightMatrix", *map(fixed, (4000, 8000, 8000, 0.0, 9.0)), output_datatype=16),
    ],
    ids=repr,
)
def test_a_huge_tensor_is_refused_before_it_is_made(sample, use_graph, monkeypatch):
    monkeypatch.setattr(onnx_io.limits, "MAX_TENSOR_BYTES", 2**22)
    net = onnx_io.load(sample.model)
    run, tensors = singa_lite.jit(net) if use_graph else net, sample.tensors()

    def refuse():
        with pytest.raises(ModelError, match="MAX_TENSOR_BYTES"):
            run(*tensors)

    assert peak_memory(refuse) < 2**23


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("handed_over", [False, True])
def test_a_runaway_loop_can_be_interrupted(handed_over, monkeypatch):
    if handed_over:
        monkeypatch.setitem(READERS, "Loop", {})
    net, threads = onnx_io.load(LOOP_OF_SINES), threading.active_count()
    net(np.array(1), floats(3))
    gc.collect()  # Python drops an interrupt that arrives inside a finalizer.
    ctrl_c = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start()
        net(np.array(10**7), floats(3))
    ctrl_c.join()
    assert threading.active_count() == threads
    assert net(np.array(1), floats(3)).shape == (3,)


def test_a_crash_of_onnxruntime_is_an_error_and_the_next_call_works(monkeypatch):
    monkeypatch.setitem(READERS, "ReverseSequence", {})
    text = "(float[] x) => (float[] y) { y = ReverseSequence(x, lengths) }"
    net = onnx_io.load(parse(text, lengths=[2]))
    for _ in range(2):
        assert net(np.float32([[1], [2]])).tolist() == [[2], [1]]
        with pytest.raises(ModelError, match="onnxruntime crashed"):
            net(np.float32(1))


def calls_made(function, *arguments):
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return sum(entry.callcount for entry in profile.getstats())


def chain(length):
    """Each link has a weight of its own, one that all share, a call and a subgraph."""
    link = """a{i} = f.Shift(v{i}, own{i}) b{i} = Mul(a{i}, shared)
        v{j} = If(c) <then_branch = t () => (r) {{ r = Sin(b{i}) }},
                      else_branch = e () => (r) {{ r = Cos(b{i}) }}>"""
    weights = ", ".join(f"float[2] own{i} = {{0.1, 0.3}}" for i in range(length))
    body = " ".join(link.format(i=i, j=i + 1) for i in range(length))
    ports = f"(float[n, 2] v0, bool c) => (float[n, 2] v{length})"
    shift = '<domain: "f", opset_import: ["": 17]> Shift (a, b) => (c) { c = Add(a, b) }'
    graph = f"{ports} <float[2] shared = {{1, 1}}, {weights}> {{ {body} }}"
    return parse(graph + shift, domains='"f": 1')


def test_loading_and_exporting_take_linear_work():
    def work(length):
        def unrolled(x):
            for _ in range(length):
                x = (x + 1).reshape(x.shape[0], -1).tanh()
            return x

        model, inputs = chain(length), [floats(3, 2), np.array(True)]
        net = onnx_io.load(model)
        return np.array([
            calls_made(onnx_io.load, model),
            calls_made(onnx_io.to_onnx, net),
            calls_made(onnx_io.to_onnx, lambda *xs: net(*xs) * 2, inputs),
            calls_made(onnx_io.to_onnx, unrolled, inputs[:1]),
        ])  # fmt: skip

    work(1)  # It fills the caches.
    small, medium, large = work(40), work(80), work(160)
    assert (large - medium < 2.05 * (medium - small)).all()


@pytest.mark.parametrize("external", [False, True])
def test_loading_makes_few_copies_of_the_weights(external, tmp_path):
    """Protobuf's own copy does not show here, so this one is half of the whole."""
    table = floats(2000, 500)
    model = node("Gather", fixed(table), PLACES).model
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=external)
    assert peak_memory(lambda: onnx_io.load(tmp_path / "net.onnx")) < 1.3 * table.nbytes
