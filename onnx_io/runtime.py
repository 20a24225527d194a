"""Running a model in onnxruntime, and comparing its results with ours."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_io.importing.contents import Contents
from onnx_io.importing.graphs import all_nodes
from onnx_io.saving import fits_in_one_file, write
from singa_lite.backend import NumpyArray
from singa_lite.dtypes import is_float

Run = Callable[[Mapping[str, Any]], Sequence[Any]]
_WIDELY_READ_IR = 10


def in_readable_version(model: onnx.ModelProto) -> None:
    """onnx stamps files with its newest format, which released runtimes refuse on sight."""
    needed = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(needed, _WIDELY_READ_IR))


@contextmanager
def serialized(contents: Contents) -> Iterator[bytes | str]:
    """The model as bytes, or as the path of a temporary file if it is too large for that."""
    if fits_in_one_file(contents):
        yield contents.filled().SerializeToString()
        return
    with tempfile.TemporaryDirectory() as folder:
        write(contents, Path(folder, "model.onnx"))
        yield str(Path(folder, "model.onnx"))


def onnxruntime_for(model: bytes | str) -> Run:
    """A function from inputs by name to all the outputs. It runs the nodes as they are written."""
    import onnxruntime  # Slow to import, and most programs never get here.

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, dict(inputs)))


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def tolerance_for(contents: Contents) -> float:
    """How far two right implementations may be apart, as a share of the largest value."""
    graph = contents.proto.graph
    nodes = all_nodes(graph.node)
    if any(map(is_random, nodes)):
        return np.inf
    halves = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
    elements = [tensor.data_type for tensor in graph.initializer]
    elements += [value.type.tensor_type.elem_type for value in graph.input]
    elements += [a.i for node in nodes if node.op_type == "Cast" for a in node.attribute]
    return 0.05 if any(element in halves for element in elements) else 1e-3


def rounds_activations(contents: Contents) -> bool:
    """If so, one value that rounds the other way can move all that follow by many steps."""
    return any("Quantize" in node.op_type for node in all_nodes(contents.proto.graph.node))


def difference(got: NumpyArray, want: NumpyArray, tolerance: float) -> str | None:
    """How `got` differs from `want`, as a predicate, or None if they agree."""
    if got.shape != want.shape:
        return f"has shape {got.shape} instead of {want.shape}"
    if tolerance == np.inf:
        return None
    if not is_float(want.dtype):
        wrong = int(np.sum(got != want))
        # A near tie in an ArgMax or a comparison can fall either way.
        return (
            f"differs in {wrong} of {want.size} values" if wrong > tolerance * want.size else None
        )
    got, want = got.astype(np.float64), want.astype(np.float64)
    ordinary = np.abs(want) < 1e30  # Masks hold the lowest float, which would excuse any error.
    largest = np.abs(want[ordinary]).max(initial=0)
    if np.allclose(got, want, tolerance, tolerance * largest + 1e-6, equal_nan=True):
        return None
    with np.errstate(invalid="ignore"):
        error = np.abs(got - want)[got != want].max()
    return f"is off by up to {error:.3g}, in values of up to {largest:.3g}"
