"""An ONNX graph, ready to be evaluated on our operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import numpy_helper

import onnx_io.operators  # noqa: F401
from onnx_io.attributes import attributes_of
from onnx_io.errors import ModelError
from onnx_io.importing.stored import is_constant, stored_tensors
from onnx_io.table import READERS, Node, Reader, at_opset
from singa_lite import Tensor
from singa_lite.backend import NumpyArray

Observer = Callable[[onnx.NodeProto, dict[str, Any]], object]
"""Called with each node of the main graph, and its outputs by name."""


@dataclass(frozen=True, slots=True)
class Step:
    source: onnx.NodeProto
    reader: Reader
    node: Node
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    last_uses: tuple[str, ...]


class Program:
    """The nodes of `model` that `outputs` depend on. By default those are the graph's outputs.

    `inputs` names the graph inputs that they read and that have no stored value. `stored` holds
    the stored tensors that they read, keyed as by `stored_tensors`.
    """

    __slots__ = ("_arrays", "_steps", "inputs", "outputs", "stored")

    def __init__(self, model: onnx.ModelProto, outputs: Sequence[str] | None = None) -> None:
        graph = model.graph
        self.outputs = tuple(outputs or [value.name for value in graph.output])
        self._steps, needed = _steps(model, self.outputs)
        self.stored = {name: t for name, t in stored_tensors(graph).items() if name in needed}
        self.inputs = tuple(v.name for v in graph.input if v.name in needed - self.stored.keys())
        self._arrays: dict[str, NumpyArray] = {}

    def run(self, values: Mapping[str, Any], observe: Observer | None = None) -> tuple[Any, ...]:
        """The outputs, given the inputs and any stored tensors to replace, all by name."""
        known = {name: self._constant(name) for name in self.stored if name not in values}
        known |= values
        for step in self._steps:
            result = step.reader(step.node, *[known[n] if n else None for n in step.inputs])
            made = dict(zip(step.outputs, [result] if isinstance(result, Tensor) else result))
            known |= made
            if observe:
                observe(step.source, made)
            for name in step.last_uses:
                del known[name]
        return tuple(known[name] for name in self.outputs)

    def _constant(self, name: str) -> Tensor:
        """A new Tensor on every run, which is what lets graph mode fold it."""
        if name not in self._arrays:
            self._arrays[name] = numpy_helper.to_array(self.stored[name])
        return Tensor.wrap(self._arrays[name])


def _steps(model: onnx.ModelProto, outputs: Sequence[str]) -> tuple[tuple[Step, ...], set[str]]:
    opset = max((entry.version for entry in model.opset_import if not entry.domain), default=1)
    needed, steps, unknown = set(outputs), [], set()
    for node in reversed(model.graph.node):
        if needed.isdisjoint(node.output) or is_constant(node):
            continue
        last_uses = tuple(set(filter(None, node.input)) - needed)
        needed.update(last_uses)
        reader = None if node.domain else at_opset(READERS[node.op_type], opset)
        if reader is None:
            unknown.add(node.op_type)
            continue
        attributes = attributes_of(node, onnx.defs.get_schema(node.op_type, opset))
        described = Node(node.op_type, attributes, len(node.output), opset)
        steps.append(Step(node, reader, described, (*node.input,), (*node.output,), last_uses))
    if unknown:
        raise ModelError(f"These operators are not supported: {', '.join(sorted(unknown))}.")
    return tuple(reversed(steps)), needed
