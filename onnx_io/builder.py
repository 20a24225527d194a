"""Assembling an ONNX graph node by node, with the type of every value known as it is added."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from onnx_io.comparing import is_random
from onnx_io.errors import ExportError
from onnx_io.files.conversion import set_type
from onnx_io.graphs import Dims, Names, at_opset, dims_of, dtype_of, name_of, values_read
from onnx_io.stored import ROLE_KEY, array_of, is_large, store, tensor_of
from singa_lite import Tensor, autograd
from singa_lite.backend import Array, NumpyArray, Size, resolved, varies
from singa_lite.dtypes import DType, is_float

Writer = Callable[..., str | Sequence[str] | None]
"""(builder, op, *input names) to the output's name or names. An omitted input has an empty name.
For a composite it may return None, to have the body written out."""
Writers = Mapping[type[autograd.Operator], Mapping[int, Writer]]
"""For each operator, its writers by the first opset that they serve."""


class NewerOpsetNeeded(ExportError):
    """The chosen opset cannot express an operator that a later one can."""


class Builder:
    """What a writer in the table, or an operator's own `to_onnx`, adds its nodes to."""

    def __init__(self, opset: int, name_of: Callable[[Tensor], str], writers: Writers) -> None:
        self.opset, self.name_of, self._writers = opset, name_of, writers
        graph = ir.Graph([], [], nodes=[], opset_imports={"": opset})
        self.model = ir.Model(graph, ir_version=0)
        """It holds the initializers, opsets, functions and metadata, and no nodes yet."""
        self.graph_nodes: list[ir.Node] = []
        self._values: dict[str, ir.Value] = {}
        self.names, self.node_names = Names(), Names()
        self.scope = ""
        """The dotted name of the layer that is running."""
        self.inputs: Sequence[Any] = ()
        self.outputs: Sequence[Tensor] = ()
        """The example tensors of the operator that is being written. A writer may call other
        operators on the inputs, and return `name_of` the result."""
        self._made: dict[object, list[str]] = {}

    def value(self, name: str) -> ir.Value:
        """Writers know values by name. One that nothing has made yet starts without a type."""
        if name not in self._values:
            self._values[name] = ir.Value(name=name)
        return self._values[name]

    def dtype(self, name: str) -> DType:
        if (dtype := dtype_of(self.value(name))) is None:
            raise ExportError(f"The dtype of {name!r} is not known. Give it with builder.declare.")
        return dtype

    def rank(self, name: str) -> int:
        return len(self.dims(name))

    def dims(self, name: str) -> Dims:
        return dims_of(self.value(name)) or []

    def sizes(self, name: str) -> list[int | None]:
        """The size of each axis, or None where it may vary."""
        return [n if isinstance(n, int) else None for n in self.dims(name)]

    def declare(self, name: str, dtype: DType, sizes: Sequence[int | str | None]) -> str:
        value = self.value(name)
        value.type = ir.TensorType(ir.DataType(helper.np_dtype_to_tensor_dtype(dtype)))
        value.shape = ir.Shape(sizes)
        return name

    def scoped(self, stem: str) -> str:
        return f"{self.scope}/{stem}" if self.scope else stem

    def initializer(self, stem: str, array: NumpyArray, role: str | None = "constant") -> str:
        """`role` is recorded beside a float tensor, so that importing need not work it out."""
        name = self.names.claim(stem)
        value = self._values[name] = store(self.model, name, array)
        if role and is_float(array.dtype):
            tensor_of(value).metadata_props[ROLE_KEY] = role
        return name

    def constant(self, values: ArrayLike | Array) -> str:
        """An array, or a NumPy scalar, as an initializer. Equal ones are stored once."""
        array = np.asarray(values)
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self._made:
            self._made[key] = [self.initializer("constant", array)]
        return self._made[key][0]

    def setting(self, value: int | Sequence[int] | None) -> str:
        """An operator's field as an int64 input, computed at run time if it holds a Size."""
        if value is None:
            return ""
        if isinstance(value, Size):
            return self.name_of(autograd.as_tensor(value))
        if isinstance(value, Sequence) and varies(value):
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
            node.attribute.extend(self._attribute(schema, name, resolved(value)))
        key = (node.SerializeToString(), count)
        if key in self._made and schema and not is_random(op_type):
            return self._made[key]
        node.name = self.node_names.claim(self.scoped(op_type))
        node.output[:] = [self.names.claim(node.name) for _ in range(count)]
        if schema:
            self._infer(schema, node)
        else:
            self.use_domain(domain)
        self._made[key] = list(node.output)
        self.add(self._connected(node))
        return self._made[key]

    def add(self, node: ir.Node) -> None:
        """Add a finished node, whose names were claimed from this builder."""
        self.graph_nodes.append(node)
        self._values |= {name_of(y): y for y in node.outputs if y.name}

    def _connected(self, proto: onnx.NodeProto) -> ir.Node:
        inputs = [self.value(name) if name else None for name in proto.input]
        attributes = list(map(ir.serde.deserialize_attribute, proto.attribute))
        outputs = list(map(self.value, proto.output))
        node = ir.Node(
            proto.domain, proto.op_type, inputs, attributes, outputs=outputs, name=proto.name
        )
        for x in values_read(node).difference(inputs):
            if x.graph is None:  # A subgraph names it, and does not define it.
                x.replace_all_uses_with(self.value(name_of(x)))
        return node

    def use_domain(self, domain: str, version: int = 1) -> None:
        self.model.opset_imports.setdefault(domain, version)

    def writer_of(self, op: autograd.Operator) -> Writer | None:
        if declared := getattr(op, "to_onnx", None):
            return lambda builder, op, *inputs: declared(builder, *inputs)
        return at_opset(self._writers.get(type(op), {}), self.opset)

    def apply(self, op: autograd.Operator, *inputs: str) -> Any:
        """Add the nodes of one of our operators. Returns what its writer does."""
        if writer := self.writer_of(op):
            return writer(self, op, *inputs)
        if versions := self._writers.get(type(op), {}):
            raise self._too_old(repr(op), min(versions))
        raise ExportError(
            f"The operator {op!r} has no ONNX form. Write it as an autograd.Composite of other "
            "operators, or give it a method to_onnx(builder, *inputs)."
        )

    def _too_narrow(
        self, schema: onnx.defs.OpSchema, inputs: Sequence[str]
    ) -> tuple[str, int] | None:
        """The schema's type name and the dtype of an input that must be cast to int32, if any."""
        for name, formal in zip(inputs, schema.inputs):
            if (dtype := dtype_of(self.value(name))) is None or "tensor(int32)" not in formal.types:
                continue
            # ONNX lets Where choose between bools, but onnxruntime does not.
            is_lacking = schema.name == "Where" and dtype.kind == "b"
            fits = f"tensor({dtype})" in formal.types and not is_lacking
            if not fits and dtype.kind in "biu" and dtype.itemsize < 4:
                return formal.type_str, helper.np_dtype_to_tensor_dtype(dtype)
        return None

    def _widened(
        self,
        schema: onnx.defs.OpSchema,
        inputs: Sequence[str],
        narrow: tuple[str, int],
        count: int,
        attributes: dict[str, Any],
    ) -> list[str]:
        """The node on int32, with its results cast back."""

        def cast(
            names: Sequence[str], formals: Sequence[onnx.defs.OpSchema.FormalParameter], to: int
        ) -> list[str]:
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
        is_default = default.type and helper.get_attribute_value(
            attribute
        ) == helper.get_attribute_value(default)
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
        inputs = {name: self.value(name) for name in node.input if name}
        if any(x.type is None for x in inputs.values()):
            return  # It follows a node of another domain, whose types only its maker knows.
        types = {name: ir.serde.serialize_value(x).type for name, x in inputs.items()}
        arrays = {name: array_of(x) for name, x in inputs.items() if x.is_initializer()}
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
        for name, kind in result.items():
            set_type(self.value(name), kind)


def _one_element(size: int) -> Tensor:
    return autograd.as_tensor(size).unsqueeze(0) if isinstance(size, Size) else Tensor([size])
