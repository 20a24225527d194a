"""Function bodies: those that ONNX defines operators by, and those that a file brings."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_io import limits
from onnx_io.graphs import names_of, subgraphs_of
from onnx_io.stored import attributes_of, is_constant


def check_expansion(model: ir.Model) -> None:
    """Count before linking, which would take minutes over calls whose attributes all differ."""
    counts: dict[ir.OperatorIdentifier, int] = {}

    def count(graph: ir.Graph, depth: int) -> int:
        limits.check_nesting(depth)
        keys = [node.op_identifier() for node in graph.all_nodes()]
        for key in keys:
            if key in model.functions and key not in counts:
                counts[key] = count(model.functions[key].graph, depth + 1)
        return sum(1 + counts.get(key, 0) for key in keys)

    if model.functions:
        limits.check_node_count(count(model.graph, 0))


def has_body(schema: OpSchema) -> bool:
    untyped: Any = schema  # onnx's stubs leave out what a schema says of its function.
    return bool(untyped.has_function or untyped.has_context_dependent_function)


def standard_function(
    schema: OpSchema, node: ir.Node, opset: int, types: Sequence[bytes]
) -> ir.Function:
    """What defines a standard operator. It may depend on the node and its inputs' `types`."""
    untyped: Any = schema
    versions = untyped.all_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in untyped.function_opset_versions:
        body = untyped.get_function_with_opset_version(version)
    else:
        body = untyped.get_context_dependent_function_with_opset_version(
            version, ir.serde.serialize_node(node).SerializeToString(), types
        )
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise NotImplementedError("ONNX gives it no function body for these inputs.")
    del function.attribute[:]
    for declared in schema.attributes.values():
        if declared.default_value.type:
            function.attribute_proto.append(declared.default_value)
    return ir.serde.deserialize_function(function)


def bind_attributes(function: ir.Function, call: ir.Node) -> None:
    """Put the call's attributes, or else the defaults, in place of references to them."""
    given: Mapping[str, ir.Attr] = {**function.attributes, **call.attributes}
    for node in list(function.all_nodes()):
        for name, attribute in list(node.attributes.items()):
            if attribute.ref_attr_name is None:
                continue
            actual = given.get(attribute.ref_attr_name)
            if actual is None or actual.value is None:
                del node.attributes[name]
            else:
                node.attributes[name] = ir.Attr(name, actual.type, actual.value)


def bodies_of(node: ir.Node) -> Mapping[str, ir.Graph | ir.GraphView]:
    """The node's subgraphs. A Gradient's is the part of its own graph that it differentiates."""
    if (node.domain, node.op_type) != ("ai.onnx.preview.training", "Gradient"):
        return subgraphs_of(node)
    names = attributes_of(node)
    inputs = [*names["xs"], *names.get("zs", ())]
    earlier = takewhile(lambda other: other is not node, node.graph or ())
    nodes = [n for n in earlier if not is_constant(n) and not {*inputs} & {*names_of(n.outputs)}]
    return {"body": ir.GraphView(list(map(ir.val, inputs)), [ir.val(names["y"])], nodes=nodes)}
