"""A model with its large tensors held apart, as arrays.

The graph that remains is cheap to copy and edit, the weights are in memory once, and protobuf's
limit of 2 GB never applies to them.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnx_io.files import conversion
from onnx_io.files.stored import decoded, is_constant, stored_tensors
from onnx_io.protos.graphs import all_graphs
from singa_lite.backend import NumpyArray

_SMALL = 1024
"""Tensors of up to this many elements stay in the graph, where shape inference can read them."""


@dataclass(slots=True)
class Contents:
    """`arrays` holds the values of stored tensors by name, and overrides whatever `proto` says."""

    proto: onnx.ModelProto
    arrays: dict[str, NumpyArray] = field(default_factory=dict)

    def copy(self, arrays: Mapping[str, NumpyArray] | None = None) -> Self:
        """A copy of the graph, sharing the arrays except those that `arrays` replaces."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return type(self)(proto, {**self.arrays, **(arrays or {})})

    def to_ir(self) -> ir.Model:
        """The same model, sharing the arrays. Weights that are not in `arrays` are released."""
        stored = stored_tensors(self.proto.graph)
        apart = {name: None for name, tensor in stored.items() if _is_hollow(tensor)}
        return conversion.from_outline(self.copy().proto, {**apart, **self.arrays})

    @classmethod
    def from_ir(cls, model: ir.Model) -> Self:
        apart = conversion.left_out_of_outline(model)
        return cls(conversion.outline(model), {n: x for n, x in apart.items() if x is not None})

    def stored(self) -> dict[str, NumpyArray]:
        """The values of all initializers and Constant nodes."""
        return {
            name: self.arrays[name] if name in self.arrays else decoded(tensor, name)
            for name, tensor in stored_tensors(self.proto.graph).items()
        }

    def store(self, name: str, array: NumpyArray) -> str:
        """Add an initializer."""
        self.proto.ir_version = max(self.proto.ir_version, 4)  # Before, it had to be an input too.
        self.put(name, self.proto.graph.initializer.add(name=name), array)
        return name

    def put(self, name: str, tensor: onnx.TensorProto, array: NumpyArray) -> None:
        """Give the stored `tensor` these values."""
        if is_large(array.shape):
            self.arrays[name] = array
            _hollow(tensor, array)
        else:
            fill(tensor, array)

    def filled(self) -> onnx.ModelProto:
        """An ordinary model, with every value inside it."""
        proto = self.copy().proto
        for name, tensor in writable_tensors(proto.graph, self.arrays):
            fill(tensor, self.arrays[name])
        return proto


def is_large(shape: Collection[int]) -> bool:
    return math.prod(shape) > _SMALL


def _is_hollow(tensor: onnx.TensorProto) -> bool:
    has_values = any(kind.name.endswith("_data") for kind, _ in tensor.ListFields())
    return math.prod(tensor.dims) > 0 and not has_values


def fill(tensor: onnx.TensorProto, array: NumpyArray) -> None:
    _overwrite(tensor, numpy_helper.from_array(array))


def _hollow(tensor: onnx.TensorProto, array: NumpyArray) -> None:
    """Leave the tensor its name, dtype and shape, and no values."""
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    _overwrite(tensor, onnx.TensorProto(dims=array.shape, data_type=element))


def _overwrite(tensor: onnx.TensorProto, values: onnx.TensorProto) -> None:
    for kind in tensor.DESCRIPTOR.fields:
        if kind.name not in ("name", "doc_string", "metadata_props"):
            tensor.ClearField(kind.name)
    tensor.MergeFrom(values)


def writable_tensors(
    graph: onnx.GraphProto, names: Collection[str]
) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Where to write each of the stored tensors `names`. A Constant's list becomes a tensor."""
    for inner in all_graphs(graph):
        yield from ((tensor.name, tensor) for tensor in inner.initializer if tensor.name in names)
        for node in inner.node:
            if is_constant(node) and node.output[0] in names:
                if node.attribute[0].type != onnx.AttributeProto.TENSOR:
                    node.attribute[0].CopyFrom(helper.make_attribute("value", onnx.TensorProto()))
                yield node.output[0], node.attribute[0].t
