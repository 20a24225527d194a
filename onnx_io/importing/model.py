"""An ONNX graph as a Model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper, numpy_helper

import onnx_io.operators  # noqa: F401
from onnx_io.attributes import attributes_of
from onnx_io.errors import ModelError
from onnx_io.table import READERS, Node, Reader, at_opset
from singa_lite import Parameter, Tensor, autograd, dtypes, layer, model
from singa_lite.graph.trace import untraced

_STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}


@dataclass(frozen=True, slots=True)
class Step:
    reader: Reader
    node: Node
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class ImportedModel(model.Model):
    """Runs a file's nodes on our operators. Inputs go by position or by their ONNX names."""

    def __init__(self, proto: onnx.ModelProto, outputs: Sequence[str] | None = None) -> None:
        self.proto, graph = proto, proto.graph
        self.output_names = tuple(outputs or [value.name for value in graph.output])
        self.steps, needed = _steps(proto, self.output_names)
        arrays = {t.name: numpy_helper.to_array(t) for t in graph.initializer if t.name in needed}
        stored = {t.name for t in graph.initializer}
        self.input_types = {
            value.name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in graph.input
            if value.name not in stored
        }
        statistics = {
            name
            for step in self.steps
            for position, name in enumerate(step.inputs)
            if (step.node.op_type, position) in _STATISTICS
        }
        self.states: dict[str, Tensor] = {}
        self.constants = {}
        with untraced():
            for name, array in arrays.items():
                if dtypes.is_float(array.dtype) and array.ndim:
                    self.states[name] = (Tensor if name in statistics else Parameter)(array)
                else:
                    self.constants[name] = array

    def members(self) -> Iterator[tuple[str, layer.Layer | Tensor]]:
        return iter(self.states.items())

    def adapt(self, value: Any) -> Any:
        return autograd.as_tensor(value)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor | tuple[Tensor, ...]:
        given = dict(zip(self.input_types, args)) | kwargs
        if given.keys() != self.input_types.keys() or len(args) + len(kwargs) != len(given):
            raise ModelError(
                f"The model takes the inputs {list(self.input_types)}, but got {len(args)} by "
                f"position and {list(kwargs)} by name."
            )
        values = {name: x.astype(self.input_types[name]) for name, x in given.items()}
        values |= self.states | {name: Tensor.wrap(a) for name, a in self.constants.items()}
        for step in self.steps:
            result = step.reader(step.node, *[values[n] if n else None for n in step.inputs])
            values.update(zip(step.outputs, [result] if isinstance(result, Tensor) else result))
        outputs = tuple(values[name] for name in self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def with_current_weights(self) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        for stored in proto.graph.initializer:
            if stored.name in self.states:
                stored.CopyFrom(
                    numpy_helper.from_array(self.states[stored.name].numpy(), stored.name)
                )
        return proto


def _steps(proto: onnx.ModelProto, outputs: Sequence[str]) -> tuple[tuple[Step, ...], set[str]]:
    """The nodes that `outputs` depend on, and the names that those read."""
    opset = max((entry.version for entry in proto.opset_import if not entry.domain), default=1)
    needed, steps, unknown = set(outputs), [], set()
    for node in reversed(proto.graph.node):
        if needed.isdisjoint(node.output):
            continue
        needed.update(filter(None, node.input))
        reader = None if node.domain else at_opset(READERS[node.op_type], opset)
        if reader is None:
            unknown.add(node.op_type)
            continue
        attributes = attributes_of(node, onnx.defs.get_schema(node.op_type, opset))
        described = Node(node.op_type, attributes, len(node.output), opset)
        steps.append(Step(reader, described, tuple(node.input), tuple(node.output)))
    if unknown:
        raise ModelError(f"These operators are not supported: {', '.join(sorted(unknown))}.")
    return tuple(reversed(steps)), needed
