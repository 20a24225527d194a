"""Assembling an ONNX graph node by node, with the type of every value known as it is added."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_io.attributes import attribute_value
from onnx_io.errors import ExportError
from onnx_io.table import WRITERS, at_opset
from singa_lite import Tensor, autograd
from singa_lite.backend import NumpyArray
from singa_lite.dtypes import DType


class Builder:
    """What a writer in the table adds its nodes to."""

    def __init__(self, opset: int, name_of: Callable[[Tensor], str]) -> None:
        self.opset, self.name_of = opset, name_of
        self.graph_nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, NumpyArray] = {}
        self.types: dict[str, onnx.TypeProto] = {}
        self.inputs: Sequence[Any] = ()
        self.outputs: Sequence[Tensor] = ()
        """The example tensors of the operator that is being written. A writer may call other
        operators on the inputs, and return `name_of` the result."""
        self._constants: dict[object, str] = {}
        self._numbers = itertools.count()

    def dtype(self, name: str) -> DType:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.types[name].tensor_type.elem_type))

    def rank(self, name: str) -> int:
        return len(self.sizes(name))

    def sizes(self, name: str) -> list[int | None]:
        """The size of each axis, or None where it may vary."""
        dims = self.types[name].tensor_type.shape.dim
        return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]

    def declare(self, name: str, dtype: DType, sizes: Sequence[int | str | None]) -> str:
        element = helper.np_dtype_to_tensor_dtype(dtype)
        self.types[name] = helper.make_tensor_type_proto(element, sizes)
        return name

    def fresh_name(self, stem: str) -> str:
        names = (f"{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self.types)

    def initializer(self, name: str, array: NumpyArray) -> str:
        self.initializers[name] = array
        return self.declare(name, array.dtype, array.shape)

    def constant(self, array: NumpyArray) -> str:
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.initializer(self.fresh_name("constant"), array)
        return self._constants[key]

    def setting(self, value: Any) -> str:
        """An operator's field as an int64 input, computed at run time if it holds a Size."""
        if value is None:
            return ""
        if isinstance(value, autograd.Size):
            return self.name_of(value.tensor)
        if isinstance(value, Sequence) and any(isinstance(n, autograd.Size) for n in value):
            return self.name_of(autograd.cat([_one_element(n) for n in value]))
        return self.constant(np.array(value, np.int64))

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(op_type, *inputs, count=1, **attributes)[0]

    def nodes(self, op_type: str, *inputs: str, count: int, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. Attributes at ONNX's default are left out."""
        if not onnx.defs.has(op_type, self.opset):
            raise ExportError(f"{op_type} needs a newer opset than {self.opset}.")
        schema = onnx.defs.get_schema(op_type, self.opset)
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        outputs = [self.fresh_name(op_type) for _ in range(count)]
        node = helper.make_node(op_type, inputs, outputs, name=outputs[0])
        for name, value in attributes.items():
            if value is None or (name not in schema.attributes and not value):
                continue
            if name not in schema.attributes:
                raise ExportError(f"{op_type} with {name} needs a newer opset than {self.opset}.")
            declared: Any = schema.attributes[name]
            if not declared.default_value.type or value != attribute_value(declared.default_value):
                value = float(value) if declared.type == onnx.AttributeProto.FLOAT else value
                node.attribute.append(helper.make_attribute(name, value, attr_type=declared.type))
        self.graph_nodes.append(node)
        self._infer(schema, node)
        return outputs

    def apply(self, op: autograd.Operator, *inputs: str) -> Any:
        """Add the nodes of one of our operators."""
        writer = at_opset(WRITERS[type(op)], self.opset)
        if writer is None:
            raise ExportError(f"{op!r} has no ONNX form at opset {self.opset}.")
        return writer(self, op, *inputs)

    def _infer(self, schema: onnx.defs.OpSchema, node: onnx.NodeProto) -> None:
        types = {name: self.types[name] for name in node.input if name}
        arrays = {name: self.initializers[name] for name in types if name in self.initializers}
        small = {name: numpy_helper.from_array(a) for name, a in arrays.items() if a.size <= 64}
        try:
            self.types |= onnx.shape_inference.infer_node_outputs(schema, node, types, small)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ExportError(f"ONNX does not accept this {node.op_type}: {error}") from None


def _one_element(size: int) -> Tensor:
    return size.tensor.unsqueeze(0) if isinstance(size, autograd.Size) else Tensor([size])
