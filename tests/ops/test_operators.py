import numpy as np
import onnx
import pytest

import onnx_io
from singa_lite import jit
from tests.cases import all_cases
from tests.checks import as_list, assert_close, check_gradient, gradients_of, run_in_onnxruntime


@pytest.mark.parametrize("case", all_cases(), ids=repr)
class TestEveryOperator:
    def test_value_matches_reference(self, case):
        result = case.op(*case.tensors())
        assert_close(result, case.expected())
        assert all(y.dtype != np.float64 for y in as_list(result))

    def test_gradient_matches_finite_differences(self, case):
        check_gradient(case.op, case.tensors(np.float64), order=2)

    def test_graph_matches_eager(self, case):
        def step(*xs):
            return as_list(case.op(*xs)), gradients_of(case.op)(*xs)

        compiled, (values, gradients) = jit(step), step(*case.tensors())
        for _ in range(3):  # Traced, traced again, and replayed.
            got = compiled(*case.tensors())
            assert_close(got[0], values)
            assert_close(got[1], gradients)

    def test_onnx_round_trip(self, case):
        if not case.exports:
            with pytest.raises(onnx_io.ExportError, match="has no ONNX form"):
                onnx_io.to_onnx(case.op, case.tensors())
            return
        proto = onnx_io.to_onnx(case.op, case.tensors())
        onnx.checker.check_model(proto, full_check=True)
        assert_close(onnx_io.load(proto)(*case.tensors()), case.expected())
        # A wrong mapping can undo itself.
        assert_close(run_in_onnxruntime(proto, case.arrays()), case.expected())
