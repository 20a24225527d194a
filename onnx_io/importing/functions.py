"""Function bodies: those that ONNX defines operators by, and those that a file brings."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import onnx
from onnx import helper

from onnx_io.protos.attributes import attributes_of
from onnx_io.protos.graphs import subgraphs_of
from onnx_io.protos.stored import is_constant
from singa_lite import Tensor
from singa_lite.backend import Spec


class SequenceOf(NamedTuple):
    element: Spec | None


Signature = tuple[Spec | SequenceOf | None, ...]


def signature_of(values: Sequence[Any]) -> Signature:
    def one(value: Any) -> Any:
        if isinstance(value, list):
            return SequenceOf(one(value[0]) if value else None)
        return Spec(value.held.shape, value.dtype) if isinstance(value, Tensor) else None

    return tuple(map(one, values))


def type_proto(spec: Spec | SequenceOf | None) -> onnx.TypeProto:
    if spec is None:
        return onnx.TypeProto()
    if isinstance(spec, SequenceOf):
        return helper.make_sequence_type_proto(type_proto(spec.element))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def standard_body(
    schema: Any, node: onnx.NodeProto, opset: int, signature: Signature
) -> onnx.FunctionProto:
    """The body of a standard operator, which may depend on the node and its inputs' types."""
    versions = schema.all_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [type_proto(spec).SerializeToString() for spec in signature]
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
