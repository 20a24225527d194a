"""The tensors that a file stores: initializers and Constant nodes, at any depth."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_io.attributes import attribute_value

_LITERAL_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Each by its name, which is qualified only where two subgraphs use the same one.

    The protos are the graph's own, so writing to one changes the graph. Only a sparse tensor and
    a Constant spelled as a plain number or list come back as copies.
    """
    found = list(_walk(graph, ""))
    uses = Counter(name for _, name, _ in found)
    return {scope + name if uses[name] > 1 else name: tensor for scope, name, tensor in found}


def _walk(graph: onnx.GraphProto, scope: str) -> Iterator[tuple[str, str, onnx.TensorProto]]:
    yield from ((scope, name, tensor) for name, tensor in stored_in(graph).items())
    for node in graph.node:
        for role, subgraph in subgraphs_of(node).items():
            yield from _walk(subgraph, inner_scope(scope, node, role))


def stored_in(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """What `graph` itself stores, leaving out its subgraphs."""
    return (
        {tensor.name: tensor for tensor in graph.initializer}
        | {sparse.values.name: _dense(sparse) for sparse in graph.sparse_initializer}
        | {node.output[0]: _constant(node.attribute[0]) for node in graph.node if is_constant(node)}
    )


def subgraphs_of(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {a.name: a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH}


def inner_scope(scope: str, node: onnx.NodeProto, role: str) -> str:
    return f"{scope}{next(filter(None, node.output), node.name)}/{role}/"


def is_constant(node: onnx.NodeProto) -> bool:
    standard = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
    return standard and len(node.attribute) == len(node.output) == 1


def _constant(attribute: onnx.AttributeProto) -> onnx.TensorProto:
    if attribute.type == onnx.AttributeProto.TENSOR:
        return attribute.t
    if attribute.type == onnx.AttributeProto.SPARSE_TENSOR:
        return _dense(attribute.sparse_tensor)
    dtype = _LITERAL_DTYPES.get(attribute.name.removeprefix("value_").removesuffix("s"))
    return numpy_helper.from_array(np.array(attribute_value(attribute), dtype))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = (
        values
    )
    return numpy_helper.from_array(dense, sparse.values.name)
