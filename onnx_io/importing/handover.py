"""Running one node in onnxruntime, or else in ONNX's reference evaluator. It has no gradient."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_io.errors import ModelError
from onnx_io.importing.blocks import describe
from onnx_io.importing.functions import SequenceOf, Signature, signature_of, type_proto
from onnx_io.importing.stored import domain_of
from onnx_io.table import Node, qualified
from singa_lite import Tensor, autograd
from singa_lite.backend import NumpyArray, Spec
from singa_lite.errors import GradientError


@cache
def vendor_operators() -> frozenset[str]:
    """Every operator that onnxruntime knows."""
    from onnxruntime.capi import _pybind_state  # Slow to import, and most files never need it.

    return frozenset(qualified(s.domain, s.name) for s in _pybind_state.get_all_operator_schema())


class HandedOver(autograd.Operator):
    def __init__(self, source: onnx.NodeProto, opsets: dict[str, int]) -> None:
        self.source, self.opsets = source, opsets
        self._runtime = lru_cache(8)(self._start)

    def read(self, node: Node, *inputs: Any) -> Sequence[Any]:
        if node.op_type != "ZipMap" and all(x is None or isinstance(x, Tensor) for x in inputs):
            return self.apply(*inputs)
        # Sequences and maps do not fit in an array, so they pass around the tape.
        sources = [x for value in inputs for x in _items(value) if isinstance(x, Tensor)]
        error = autograd.DelayedError(self._no_gradient)
        results = self._evaluate(signature_of(inputs), inputs)
        return [error(y, *sources) if isinstance(y, np.ndarray) else y for y in results]

    def forward(self, *arrays: NumpyArray | None) -> list[Any]:
        return self._evaluate(
            tuple(x if x is None else Spec(x.shape, x.dtype) for x in arrays), arrays
        )

    def backward(self, *args: Any) -> Any:
        raise GradientError(self._no_gradient)

    @property
    def _no_gradient(self) -> str:
        return (
            f"No gradient can pass through {describe(self.source)}, which another runtime "
            "evaluates. Freeze what comes before it, or define it with onnx_io.register_operator."
        )

    def _evaluate(self, signature: Signature, inputs: Sequence[Any]) -> list[Any]:
        feeds = {f"x{i}": _plain(x) for i, x in enumerate(inputs) if x is not None}
        try:
            results = self._runtime(tuple(map(_any_size, signature))).run(None, feeds)
        except Exception as error:  # Neither runtime's errors share a narrower base.
            raise ModelError(f"It was handed to another runtime, which failed: {error}") from error
        return [y if isinstance(y, list | dict) else _as_onnx_array(y) for y in results]

    def _start(self, signature: Signature) -> Any:
        import onnxruntime
        from onnx.reference import ReferenceEvaluator

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # A pool of spinning threads for each node would starve ours.
        options.intra_op_num_threads = 1
        model = self._alone(signature)
        try:
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception:
            if not onnx.defs.has(self.source.op_type, domain_of(self.source)):
                raise
            return ReferenceEvaluator(model)

    def _alone(self, signature: Signature) -> onnx.ModelProto:
        inputs = ["" if spec is None else f"x{i}" for i, spec in enumerate(signature)]
        outputs = [f"y{i}" for i in range(len(self.source.output))]
        node = onnx.NodeProto(
            op_type=self.source.op_type,
            domain=domain_of(self.source),
            input=inputs,
            output=outputs,
            attribute=self.source.attribute,
        )
        graph = onnx.GraphProto(
            name="node",
            node=[node],
            input=[
                helper.make_value_info(x, type_proto(s)) for x, s in zip(inputs, signature) if x
            ],
            output=[onnx.ValueInfoProto(name=name) for name in outputs],
        )
        opsets = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def __repr__(self) -> str:
        return describe(self.source)


def _any_size(spec: Any) -> Any:
    """One session serves every shape."""
    if isinstance(spec, SequenceOf):
        return SequenceOf(_any_size(spec.element))
    return spec and spec._replace(shape=None)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(value: Any) -> Any:
    return list(map(_plain, value)) if isinstance(value, list) else np.asarray(value, order="C")


def _as_onnx_array(value: Any) -> NumpyArray:
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array
