"""The tensors that a file stores: initializers and Constant nodes, at any depth."""

from collections.abc import Container

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_io.errors import ModelError
from onnx_io.limits import check_size
from onnx_io.protos.attributes import attribute_value
from onnx_io.protos.graphs import all_graphs, domain_of, keep_only
from singa_lite.backend import NumpyArray

_LITERAL_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The graph's own protos, or copies for the Constants that are not spelled as tensors."""
    return {name: t for inner in all_graphs(graph) for name, t in stored_in(inner).items()}


def stored_in(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """What `graph` itself stores, leaving out its subgraphs."""
    constants = {node.output[0]: _constant(node) for node in graph.node if is_constant(node)}
    return {tensor.name: tensor for tensor in graph.initializer} | constants


def unstore(graph: onnx.GraphProto, names: Container[str]) -> None:
    """Remove the stored tensors `names`, so that they can be inputs of the outermost graph."""
    for inner in reversed(all_graphs(graph)):
        keep_only(inner.initializer, lambda tensor: tensor.name not in names)
        keep_only(inner.node, lambda node: not (is_constant(node) and node.output[0] in names))
        for value in inner.output if inner is not graph else ():
            if value.name in names:  # A subgraph must make its own outputs.
                inner.node.append(helper.make_node("Identity", [value.name], [f"{value.name}_out"]))
                value.name += "_out"


def is_constant(node: onnx.NodeProto) -> bool:
    standard = node.op_type == "Constant" and not domain_of(node)
    return standard and len(node.attribute) == len(node.output) == 1


def decoded(tensor: onnx.TensorProto, name: str) -> NumpyArray:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"The stored tensor {name!r} is damaged: {error}") from None


def densified(sparse: onnx.SparseTensorProto, name: str) -> NumpyArray:
    values, indices = decoded(sparse.values, name), decoded(sparse.indices, name)
    check_size(sparse.dims, values.dtype)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.flat[flat] = values
    except (IndexError, MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"The sparse tensor {name!r} cannot be read: {error}") from None
    return dense


def _constant(node: onnx.NodeProto) -> onnx.TensorProto:
    attribute, name = node.attribute[0], node.output[0]
    if attribute.type == onnx.AttributeProto.TENSOR:
        tensor: onnx.TensorProto = attribute.t
        return tensor
    if attribute.type == onnx.AttributeProto.SPARSE_TENSOR:
        return numpy_helper.from_array(densified(attribute.sparse_tensor, name))
    dtype = _LITERAL_DTYPES.get(attribute.name.removeprefix("value_").removesuffix("s"))
    try:
        return numpy_helper.from_array(np.array(attribute_value(attribute), dtype))
    except (NotImplementedError, TypeError, ValueError):
        raise ModelError(f"The Constant {name!r} has no usable {attribute.name!r}.") from None
