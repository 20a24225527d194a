"""Running one node in onnxruntime, or else in ONNX's reference evaluator. It has no gradient."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_io import limits
from onnx_io.errors import ModelError
from onnx_io.fallback.session import OnnxruntimeError, Run, onnxruntime_for
from onnx_io.files.contents import Contents
from onnx_io.files.stored import unstore
from onnx_io.interpreter.blocks import Subgraph, describe
from onnx_io.protos.graphs import dims_of, domain_of, dtype_of, keep_only, subgraphs_of
from onnx_io.rewrites.functions import type_of
from onnx_io.table import Node, qualified
from singa_lite import Tensor, autograd
from singa_lite.backend import NumpyArray
from singa_lite.errors import GradientError


@cache
def vendor_operators() -> frozenset[str]:
    """Every operator that onnxruntime knows."""
    from onnxruntime.capi import _pybind_state  # Slow to import, and most files never need it.

    return frozenset(qualified(s.domain, s.name) for s in _pybind_state.get_all_operator_schema())


class HandedOver:
    """The last of a node's readers. `version` is its operator's, and `opsets` the graph's."""

    __slots__ = ("_runtimes", "opsets", "source", "version")

    def __init__(self, source: onnx.NodeProto, version: int, opsets: dict[str, int]) -> None:
        self.source, self.version, self.opsets = source, version, opsets
        self._runtimes: dict[object, Run] = {}

    def __call__(self, node: Node, *inputs: Any) -> Sequence[Any]:
        settings = (x for x in inputs[2:] if x is not None)
        if node.op_type == "NonMaxSuppression" and 0 in [x.size for x in settings]:
            raise ModelError("Its settings cannot be empty.")  # onnxruntime would read past them.
        values = {f"input {i}": x for i, x in enumerate(inputs) if x is not None}
        for attribute in node.attributes.values():
            values |= attribute.borrowed if isinstance(attribute, Subgraph) else {}
        op = _Evaluation(self, tuple(values))
        if node.op_type != "ZipMap" and all(isinstance(x, Tensor) for x in values.values()):
            return op.apply(*values.values())
        # Sequences and maps do not fit in an array, so they pass around the tape.
        sources = [x for value in values.values() for x in _items(value) if isinstance(x, Tensor)]
        error = autograd.DelayedError(op.no_gradient)
        return [
            error(y, *sources) if isinstance(y, np.ndarray) else y
            for y in op.forward(*values.values())
        ]

    def evaluate(self, feeds: dict[str, Any]) -> list[Any]:
        """One runtime serves every shape."""
        types = {name: type_of(x, any_shape=True) for name, x in feeds.items()}
        key = tuple((name, kind.SerializeToString()) for name, kind in types.items())
        try:
            if key not in self._runtimes:
                self._runtimes[key] = self._start(self._alone(types))
            results = self._runtimes[key](feeds)
        except ModelError:
            raise
        except Exception as error:  # Neither runtime's errors share a narrower base.
            if "Available memory of" in str(error):
                raise limits.too_large("Its tensors") from error
            raise ModelError(f"It was handed to another runtime, which failed: {error}") from error
        return [y if isinstance(y, list | dict) else _as_onnx_array(y) for y in results]

    def _start(self, model: onnx.ModelProto) -> Run:
        try:
            return onnxruntime_for(model.SerializeToString(), is_one_node=True)
        except OnnxruntimeError:
            if not onnx.defs.has(self.source.op_type, domain_of(self.source)):
                raise
            return partial(_run_in_reference_evaluator, model)

    def _alone(self, types: dict[str, onnx.TypeProto]) -> onnx.ModelProto:
        source, domain = self.source, domain_of(self.source)
        inputs = [f"input {i}" for i in range(len(source.input))]
        node = helper.make_node(
            source.op_type,
            [name if name in types else "" for name in inputs],
            [f"output {i}" for i in range(len(source.output))],
            domain=domain,
        )
        node.attribute.extend(source.attribute)
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(*entry) for entry in types.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output],
        )
        unstore(graph, types)
        versions = self.opsets if subgraphs_of(source) else {"": 17, domain: self.version}
        opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class _Evaluation(autograd.Operator):
    """A handed-over node as an operator on the values `names`."""

    def __init__(self, node: HandedOver, names: tuple[str, ...]) -> None:
        self.node, self.names = node, names

    def forward(self, *values: Any) -> list[Any]:
        return self.node.evaluate(dict(zip(self.names, map(_plain, values))))

    def backward(self, *args: Any) -> Any:
        raise GradientError(self.no_gradient)

    @property
    def no_gradient(self) -> str:
        return (
            f"No gradient can pass through {self}, which another runtime evaluates. "
            "Freeze what comes before it, or define it with onnx_io.register_operator."
        )

    def __repr__(self) -> str:
        return describe(self.node.source)


def _run_in_reference_evaluator(model: onnx.ModelProto, feeds: Mapping[str, Any]) -> Any:
    """It has no cap on memory, so the sizes of the results are inferred first."""
    from onnx.reference import ReferenceEvaluator  # Slow to import.

    known = Contents(model).copy()
    stored = [known.store(name, x) for name, x in feeds.items() if isinstance(x, np.ndarray)]
    keep_only(known.proto.graph.input, lambda value: value.name not in stored)
    for y in onnx.shape_inference.infer_shapes(known.proto).graph.output:
        sizes = [n for n in dims_of(y.type) or () if isinstance(n, int)]
        limits.check_size(sizes, np.dtype(dtype_of(y.type)))
    return ReferenceEvaluator(model).run(None, dict(feeds))


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(value: Any) -> Any:
    return list(map(_plain, value)) if isinstance(value, list) else np.asarray(value, order="C")


def _as_onnx_array(value: Any) -> NumpyArray:
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array
