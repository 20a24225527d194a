"""ONNX's backend test suite, and the gradients of its float cases."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx.backend.test.runner import Runner

import onnx_io.backend
from onnx_io.fallback.node import HandedOver
from onnx_io.files.reading import read
from onnx_io.interpreter.graph import Interpreter
from singa_lite import Tensor
from tests.checks import assert_close, check_gradient, run_in_onnxruntime
from tests.conformance import arrays_of, node_cases
from tests.operator_table import is_differentiable

KNOWN_FAILURES = {
    "bernoulli.*": "The expected values are one draw from NumPy's global generator.",
    "logsoftmax_small_log_probability.*_expanded(_ver18)?": (
        "The graph spells out log(sum(exp(x))), which rounds to 0. The operator itself passes."
    ),
    "dft_inverse(_opset19)?": "It expects a rounding error of 2e-7 where the exact value is 0.",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the overhang of ceil_mode as padding. onnxruntime does not, nor do we."
    ),
    "loop16_seq_none": "The suite's comparison cannot take a sequence that holds a scalar.",
}


def known_failure(name):
    return next((why for pattern, why in KNOWN_FAILURES.items() if re.fullmatch(pattern, name)), "")


def check(model, data_sets, rtol=1e-3, atol=1e-7):
    prepared = onnx_io.backend.prepare(model)
    for inputs, outputs in data_sets:
        Runner.assert_similar_outputs(
            arrays_of(outputs), prepared.run(arrays_of(inputs)), rtol, atol
        )


def test_node_cases(monkeypatch):
    failures, handed_over, call = {}, set(), HandedOver.__call__
    for name, case in node_cases().items():
        monkeypatch.setattr(
            HandedOver, "__call__", lambda *args, name=name: handed_over.add(name) or call(*args)
        )
        try:
            check(case.model, case.data_sets, case.rtol, case.atol)
        except Exception as error:
            failures[name] = error
    passed = node_cases().keys() - failures.keys()
    print(f"{len(passed)} of {len(node_cases())} pass, {len(passed - handed_over)} on our own.")
    assert {name: error for name, error in failures.items() if not known_failure(name)} == {}
    assert not list(filter(known_failure, passed))
    assert len(passed) >= 2190 and len(passed - handed_over) >= 2000


# onnxruntime disagrees with the suite on these, or reads "mean" as "none" before it existed.
_NO_ORACLE = (
    "bernoulli|training_dropout|qk_matmul_bias_.d_mask_causal|averagepool_1d_dilations_same"
    "|mvn_zero_variance|scatter.*_mean"
)


def at_every_version(case):
    """A case of one node, at each opset from 7 in which its operator changed."""
    (node,) = case.model.graph.node
    opsets = range(7, onnx.defs.onnx_opset_version() + 1)
    schemas = [
        onnx.defs.get_schema(node.op_type, n) for n in opsets if onnx.defs.has(node.op_type, n)
    ]
    for version in sorted({max(schema.since_version, 7) for schema in schemas}):
        model = onnx.ModelProto(ir_version=10, graph=case.model.graph)
        model.opset_import.add(version=version)
        for output in model.graph.output:
            output.ClearField("type")
        yield version, model


def test_node_cases_at_other_opsets_match_onnxruntime():
    failures, compared = {}, 0
    for name, case in node_cases().items():
        inputs, outputs = map(arrays_of, case.data_sets[0])
        is_plain = all(map(_is_plain, inputs + outputs)) and not re.search(_NO_ORACLE, name)
        for version, model in (
            at_every_version(case) if is_plain and len(case.model.graph.node) == 1 else ()
        ):
            try:
                want = run_in_onnxruntime(model, list(map(np.array, inputs)))
            except Exception:
                continue  # The node is not valid at that opset, or onnxruntime lacks it.
            compared += 1
            try:
                got = onnx_io.backend.run_model(model, inputs)
                assert_close(got, want, 2e-3 if want[0].dtype == np.float16 else 1e-4)
            except Exception as error:
                failures[name, version] = error
    assert failures == {}
    assert compared > 2500


@pytest.mark.parametrize("case", load_model_tests(kind="simple"), ids=lambda case: case.name)
def test_simple_model(case):
    folder = Path(case.model_dir)
    model = onnx.load(folder / "model.onnx")

    def stored(kind, values):
        paths = sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))
        return [
            numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
            if value.type.HasField("sequence_type")
            else onnx.load_tensor(path)
            for path, value in zip(paths, values)
        ]

    check(model, [(stored("input", model.graph.input), stored("output", model.graph.output))])


@pytest.mark.parametrize("path", sorted(Path(DATA_DIR).glob("light/*.onnx")), ids=lambda p: p.stem)
def test_light_model(path):
    model = onnx.load(path)
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [
        Runner.generate_dummy_data(value, name=path.stem)
        for value in model.graph.input
        if value.name not in stored
    ]
    check(model, [(inputs, [onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb"))])])


def smooth_inputs(case):
    """The positions of the float inputs of a case of one differentiable node."""
    node, *others = case.model.graph.node
    is_random = node.op_type == "Dropout" and len(node.input) == 3
    if others or is_random or not is_differentiable(node.domain, node.op_type):
        return []
    schema = onnx.defs.get_schema(node.op_type, node.domain)
    kinds = [formal.differentiation_category.name for formal in schema.inputs]
    settings = {name for name, kind in zip(node.input, kinds) if kind == "NonDifferentiable"}
    inputs, outputs = map(arrays_of, case.data_sets[0])
    if not all(_is_plain(x) for x in (*inputs, *outputs)) or outputs[0].dtype.kind != "f":
        return []
    return [
        i
        for i, (value, x) in enumerate(zip(case.model.graph.input, inputs))
        if x.dtype in (np.float32, np.float64) and value.name not in settings
    ]


@np.errstate(invalid="ignore")  # A few cases hold uninitialised memory that nothing reads.
def _is_plain(x):
    is_number = hasattr(x, "dtype") and x.dtype.kind in "fiub"
    return is_number and bool(np.all(abs(x.astype(float)) < 1e6))


def check_case_gradient(case, positions):
    """Inputs are nudged off the ties and kinks that the suite's whole numbers sit on."""
    rng, program = np.random.default_rng(0), Interpreter(read(case.model))
    tensors = list(map(Tensor, arrays_of(case.data_sets[0][0])))
    for i in positions:
        x = tensors[i].numpy()
        tensors[i] = Tensor(x + rng.uniform(1e-3, 2e-3, x.shape), np.float64, requires_grad=True)
    names = [value.name for value in case.model.graph.input]
    check_gradient(lambda *xs: program.run(dict(zip(names, xs))), tensors)


def test_gradients_of_node_cases(monkeypatch):
    # Some operators pass through float32, which is too coarse for finite differences.
    astype = Tensor.astype
    monkeypatch.setattr(
        Tensor, "astype", lambda x, to: astype(x, np.float64 if to == np.float32 else to)
    )
    failures, checked = {}, []
    for name, case in node_cases().items():
        if positions := smooth_inputs(case):
            checked.append(case.model.graph.node[0].op_type)
            try:
                check_case_gradient(case, positions)
            except Exception as error:
                failures[name] = error
    print(f"{len(checked)} cases of {len(set(checked))} operators.")
    assert failures == {}
    assert len(set(checked)) > 100
