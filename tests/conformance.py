"""The cases of ONNX's own backend test suite."""

import warnings
from functools import cache

import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):  # The suite casts infinities on purpose.
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def arrays_of(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]
