"""An ONNX graph as a Model."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from onnx_io.errors import ModelError
from onnx_io.importing.program import Program
from singa_lite import Parameter, Tensor, autograd, dtypes, layer, model
from singa_lite.graph.trace import untraced

_STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}


class ImportedModel(model.Model):
    """Runs a file's nodes on our operators. Inputs go by position or by their ONNX names."""

    def __init__(self, proto: onnx.ModelProto, outputs: Sequence[str] | None = None) -> None:
        self.proto, graph = proto, proto.graph
        self.program = Program(proto, outputs)
        stored = {t.name for t in graph.initializer}
        self.input_types = {
            value.name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in graph.input
            if value.name not in stored
        }
        statistics = {
            name
            for node in graph.node
            for position, name in enumerate(node.input)
            if (node.op_type, position) in _STATISTICS
        }
        self.states: dict[str, Tensor] = {}
        with untraced():
            for name, tensor in self.program.stored.items():
                array = numpy_helper.to_array(tensor)
                if name in stored and dtypes.is_float(array.dtype) and array.ndim:
                    self.states[name] = (Tensor if name in statistics else Parameter)(array)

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
        outputs = self.program.run(values | self.states)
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
