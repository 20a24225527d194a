"""Judging whether two runtimes' results agree."""

import numpy as np
import onnx

from onnx_io.files.contents import Contents
from onnx_io.protos.graphs import all_nodes
from singa_lite.backend import NumpyArray
from singa_lite.dtypes import is_float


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
