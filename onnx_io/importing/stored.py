"""The tensors that a file stores: initializers and Constant nodes, at any depth."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_io.attributes import attribute_value
from onnx_io.errors import ModelError
from onnx_io.limits import check_size

_LITERAL_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Each by its name, which is qualified only where two subgraphs use the same one.

    The protos are the graph's own, so writing to one changes the graph. Only a sparse tensor and
    a Constant spelled as a plain number or list come back as copies.
    """
    shared = shared_names(graph)
    return {scope + name if name in shared else name: t for scope, name, t in _walk(graph, "")}


def shared_names(graph: onnx.GraphProto) -> set[str]:
    uses = Counter(name for _, name, _ in _walk(graph, ""))
    return {name for name, count in uses.items() if count > 1}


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


def domain_of(proto: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    """The standard domain has two spellings. This gives the empty one."""
    return "" if proto.domain == "ai.onnx" else proto.domain


def is_constant(node: onnx.NodeProto) -> bool:
    standard = node.op_type == "Constant" and not domain_of(node)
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
    check_size(sparse.dims, values.dtype)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    try:
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.flat[flat] = values
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(f"The sparse tensor {sparse.values.name!r} is broken: {error}") from None
    return numpy_helper.from_array(dense, sparse.values.name)
