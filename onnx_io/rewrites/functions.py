"""Function bodies: those that ONNX defines operators by, and those that a file brings."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_io import limits
from onnx_io.files.stored import is_constant
from onnx_io.protos.attributes import attributes_of
from onnx_io.protos.graphs import all_nodes, domain_of, subgraphs_of
from singa_lite import Tensor


def check_expansion(model: onnx.ModelProto) -> None:
    """Count before linking, which would take minutes over calls whose attributes all differ."""
    bodies = {(domain_of(f), f.name, f.overload): f.node for f in model.functions}
    counts: dict[object, int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        limits.check_nesting(depth)
        keys = [(domain_of(node), node.op_type, node.overload) for node in all_nodes(nodes)]
        for key in keys:
            if key in bodies and key not in counts:
                counts[key] = count(bodies[key], depth + 1)
        return sum(1 + counts.get(key, 0) for key in keys)

    limits.check_node_count(count(model.graph.node, 0) if bodies else 0)


def type_of(value: Any, any_shape: bool = False) -> onnx.TypeProto:
    """For a Tensor, an array or a list of them. Anything else counts as omitted."""
    if isinstance(value, list):
        return helper.make_sequence_type_proto(type_of(value[0] if value else None, any_shape))
    if not isinstance(value, Tensor | np.ndarray):
        return onnx.TypeProto()
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_type_proto(element, None if any_shape else value.shape)


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def standard_body(
    schema: Any, node: onnx.NodeProto, opset: int, types: Sequence[bytes]
) -> onnx.FunctionProto:
    """The body of a standard operator, which may depend on the node and its inputs' `types`."""
    versions = schema.all_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise NotImplementedError("ONNX gives it no function body for these inputs.")
    for declared in schema.attributes.values():
        if declared.default_value.type:
            function.attribute_proto.append(declared.default_value)
    return function


def body_for_call(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.GraphProto:
    """The function's nodes, with the call's attributes in place of references to them."""
    graph = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
    )
    _bind(graph.node, {a.name: a for a in (*function.attribute_proto, *call.attribute)})
    return graph


def _bind(nodes: Iterable[onnx.NodeProto], given: dict[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for subgraph in subgraphs_of(node).values():
            _bind(subgraph.node, given)
        for position, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference and reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                del node.attribute[position]


def bodies_of(node: onnx.NodeProto, graph: onnx.GraphProto) -> dict[str, onnx.GraphProto]:
    """The node's subgraphs. A Gradient's is the part of `graph` that it differentiates."""
    if (node.domain, node.op_type) != ("ai.onnx.preview.training", "Gradient"):
        return subgraphs_of(node)
    names = attributes_of(node)
    inputs = [*names["xs"], *names.get("zs", ())]
    earlier = takewhile(lambda other: other.output != node.output, graph.node)
    body = onnx.GraphProto(
        node=[n for n in earlier if not is_constant(n) and set(inputs).isdisjoint(n.output)],
        input=[onnx.ValueInfoProto(name=name) for name in inputs],
        output=[onnx.ValueInfoProto(name=names["y"])],
    )
    return {"body": body}
