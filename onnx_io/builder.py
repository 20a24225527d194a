"""Assembling an ONNX graph node by node, with the type of every value known as it is added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_io.comparing import is_random
from onnx_io.errors import ExportError
from onnx_io.files.contents import is_large
from onnx_io.protos.attributes import attribute_value
from onnx_io.protos.graphs import Dims, Names, dims_of
from onnx_io.table import WRITERS, Writer, at_opset
from singa_lite import Tensor, autograd
from singa_lite.backend import NumpyArray
from singa_lite.dtypes import DType


class NewerOpsetNeeded(ExportError):
    """The chosen opset cannot express an operator that a later one can."""


class Builder:
    """What a writer in the table, or an operator's own `to_onnx`, adds its nodes to."""

    def __init__(self, opset: int, name_of: Callable[[Tensor], str]) -> None:
        self.opset, self.name_of = opset, name_of
        self.model = onnx.ModelProto(opset_import=[helper.make_opsetid("", opset)])
        """Everything but the graph: opsets, functions and metadata."""
        self.graph_nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, NumpyArray] = {}
        self.types: dict[str, onnx.TypeProto] = {}
        self.names, self.node_names = Names(), Names()
        self.scope = ""
        """The dotted name of the layer that is running."""
        self.inputs: Sequence[Any] = ()
        self.outputs: Sequence[Tensor] = ()
        """The example tensors of the operator that is being written. A writer may call other
        operators on the inputs, and return `name_of` the result."""
        self._made: dict[object, list[str]] = {}

    def dtype(self, name: str) -> DType:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.types[name].tensor_type.elem_type))

    def rank(self, name: str) -> int:
        return len(self.dims(name))

    def dims(self, name: str) -> Dims:
        return dims_of(self.types.get(name, onnx.TypeProto())) or []

    def sizes(self, name: str) -> list[int | None]:
        """The size of each axis, or None where it may vary."""
        return [n if isinstance(n, int) else None for n in self.dims(name)]

    def declare(self, name: str, dtype: DType, sizes: Sequence[int | str | None]) -> str:
        element = helper.np_dtype_to_tensor_dtype(dtype)
        self.types[name] = helper.make_tensor_type_proto(element, sizes)
        return name

    def scoped(self, stem: str) -> str:
        return f"{self.scope}/{stem}" if self.scope else stem

    def initializer(self, stem: str, array: NumpyArray) -> str:
        name = self.names.claim(stem)
        self.initializers[name] = array
        return self.declare(name, array.dtype, array.shape)

    def constant(self, values: Any) -> str:
        """An array, or a NumPy scalar, as an initializer. Equal ones are stored once."""
        array = np.asarray(values)
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self._made:
            self._made[key] = [self.initializer("constant", array)]
        return self._made[key][0]

    def setting(self, value: Any) -> str:
        """An operator's field as an int64 input, computed at run time if it holds a Size."""
        if value is None:
            return ""
        if isinstance(value, autograd.Size):
            return self.name_of(value.tensor)
        if isinstance(value, Sequence) and any(isinstance(n, autograd.Size) for n in value):
            parts = [_one_element(n) for n in value]
            return self.name_of(parts[0] if len(parts) == 1 else autograd.cat(parts))
        return self.constant(np.array(value, np.int64))

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        if op_type == "Identity":
            return inputs[0]
        return self.nodes(op_type, *inputs, count=1, **attributes)[0]

    def nodes(
        self, op_type: str, *inputs: str, count: int, domain: str = "", **attributes: Any
    ) -> list[str]:
        """Add a node with `count` outputs. Attributes at ONNX's default are left out."""
        if op_type == "Identity":
            return list(inputs)
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        schema = None if domain else self._schema(op_type)
        if schema and (narrow := self._too_narrow(schema, inputs)):
            return self._widened(schema, inputs, narrow, count, attributes)
        node = helper.make_node(op_type, inputs, [], domain=domain or None)
        for name, value in attributes.items():
            node.attribute.extend(self._attribute(schema, name, value))
        key = (node.SerializeToString(), count)
        if key in self._made and schema and not is_random(node):
            return self._made[key]
        node.name = self.node_names.claim(self.scoped(op_type))
        self._made[key] = [self.names.claim(node.name) for _ in range(count)]
        node.output[:] = self._made[key]
        self.graph_nodes.append(node)
        if schema:
            self._infer(schema, node)
        else:
            self.use_domain(domain)
        return self._made[key]

    def use_domain(self, domain: str, version: int = 1) -> None:
        if all(entry.domain != domain for entry in self.model.opset_import):
            self.model.opset_import.append(helper.make_opsetid(domain, version))

    def writer_of(self, op: autograd.Operator) -> Writer | None:
        if declared := getattr(op, "to_onnx", None):
            return lambda builder, op, *inputs: declared(builder, *inputs)
        return at_opset(WRITERS[type(op)], self.opset)

    def apply(self, op: autograd.Operator, *inputs: str) -> Any:
        """Add the nodes of one of our operators."""
        if writer := self.writer_of(op):
            return writer(self, op, *inputs)
        if versions := WRITERS[type(op)]:
            raise self._too_old(repr(op), min(versions))
        raise ExportError(
            f"The operator {op!r} has no ONNX form. Write it as an autograd.Composite of other "
            "operators, or give it a method to_onnx(builder, *inputs)."
        )

    def _too_narrow(
        self, schema: onnx.defs.OpSchema, inputs: Sequence[str]
    ) -> tuple[str, int] | None:
        """A type parameter and its bool or short integer type, if it has to become int32."""
        for name, formal in zip(inputs, schema.inputs):
            if name not in self.types or "tensor(int32)" not in formal.types:
                continue
            dtype = self.dtype(name)
            # ONNX lets Where choose between bools, but onnxruntime does not.
            is_lacking = schema.name == "Where" and dtype.kind == "b"
            fits = f"tensor({dtype})" in formal.types and not is_lacking
            if not fits and dtype.kind in "biu" and dtype.itemsize < 4:
                return formal.type_str, self.types[name].tensor_type.elem_type
        return None

    def _widened(
        self,
        schema: onnx.defs.OpSchema,
        inputs: Sequence[str],
        narrow: tuple[str, int],
        count: int,
        attributes: dict[str, Any],
    ) -> list[str]:
        def cast(names: Sequence[str], formals: Sequence[Any], to: int) -> list[str]:
            kinds = [formal.type_str for formal in formals] + [formals[-1].type_str] * len(names)
            return [
                self.node("Cast", name, to=to) if name and kind == narrow[0] else name
                for name, kind in zip(names, kinds)
            ]

        wide = cast(inputs, schema.inputs, onnx.TensorProto.INT32)
        return cast(
            self.nodes(schema.name, *wide, count=count, **attributes), schema.outputs, narrow[1]
        )

    def _schema(self, op_type: str) -> onnx.defs.OpSchema:
        if not onnx.defs.has(op_type, self.opset):
            raise self._missing(op_type, op_type, lambda schema: True)
        return onnx.defs.get_schema(op_type, self.opset)

    def _attribute(
        self, schema: onnx.defs.OpSchema | None, name: str, value: Any
    ) -> list[onnx.AttributeProto]:
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        if value is None or schema is None:
            return [] if value is None else [helper.make_attribute(name, value)]
        if name not in schema.attributes:
            if not value:
                return []
            subject = f"{schema.name} with {name}"
            raise self._missing(subject, schema.name, lambda later: name in later.attributes)
        declared: Any = schema.attributes[name]
        value = float(value) if declared.type == onnx.AttributeProto.FLOAT else value
        attribute = helper.make_attribute(name, value, attr_type=declared.type)
        default = declared.default_value
        is_default = default.type and attribute_value(attribute) == attribute_value(default)
        return [] if is_default else [attribute]

    def _missing(
        self, subject: str, op_type: str, suffices: Callable[[onnx.defs.OpSchema], bool]
    ) -> ExportError:
        for opset in range(self.opset + 1, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(op_type, opset) and suffices(onnx.defs.get_schema(op_type, opset)):
                return self._too_old(subject, opset)
        return ExportError(f"ONNX has no {subject} at opset {self.opset} or later.")

    def _too_old(self, subject: str, opset: int) -> ExportError:
        return NewerOpsetNeeded(
            f"{subject} needs opset {opset}, but the file is to have {self.opset}. "
            f"Pass opset={opset}."
        )

    def _infer(self, schema: onnx.defs.OpSchema, node: onnx.NodeProto) -> None:
        if any(name and name not in self.types for name in node.input):
            return  # It follows a node of another domain, whose types only its maker knows.
        types = {name: self.types[name] for name in node.input if name}
        arrays = {name: self.initializers[name] for name in types if name in self.initializers}
        small = {n: numpy_helper.from_array(a) for n, a in arrays.items() if not is_large(a.shape)}

        def inferred(schema: onnx.defs.OpSchema) -> dict[str, onnx.TypeProto] | Exception:
            try:
                return onnx.shape_inference.infer_node_outputs(schema, node, types, small)
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                return error

        if isinstance(result := inferred(schema), Exception):
            dtypes = ", ".join(str(self.dtype(name)) for name in types)
            subject = f"{node.op_type} on {dtypes} ({result})"
            raise self._missing(subject, schema.name, lambda s: isinstance(inferred(s), dict))
        self.types |= result


def _one_element(size: int) -> Tensor:
    return size.tensor.unsqueeze(0) if isinstance(size, autograd.Size) else Tensor([size])
