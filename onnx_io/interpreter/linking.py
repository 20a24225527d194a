"""From protobuf to blocks: decide once how each node is evaluated, and when each value dies."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import onnx

import onnx_io.operators  # noqa: F401
from onnx_io import limits
from onnx_io.errors import ModelError
from onnx_io.fallback.node import HandedOver, vendor_operators
from onnx_io.files.stored import is_constant, stored_in
from onnx_io.interpreter.blocks import Block, Run, Step, Stored, describe, distrusting
from onnx_io.interpreter.quantized import quantized_values
from onnx_io.protos.attributes import attributes_of
from onnx_io.protos.graphs import domain_of, opsets_of
from onnx_io.rewrites import functions
from onnx_io.table import READERS, Node, Reader, at_opset, qualified

# onnxruntime's optimizer writes it into files of any opset.
_EARLY_ARRIVALS = {"LayerNormalization": 17}


class Place(NamedTuple):
    """Where a graph sits. A function's names are its own, so its tensors cannot be replaced."""

    opsets: dict[str, int]
    in_function: bool = False
    depth: int = 0


class Linker:
    """Builds blocks, and notes the stored tensors that they need and the operators not ours."""

    def __init__(self, model: onnx.ModelProto) -> None:
        functions.check_expansion(model)
        self.functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self.stored: set[str] = set()
        self.unknown: set[str] = set()
        self.handed_over: set[str] = set()
        self.has_quantized = False
        self._calls: dict[object, Block] = {}

    def link(self, graph: onnx.GraphProto, place: Place, outputs: Sequence[str] = ()) -> Block:
        """The part of `graph` that `outputs` need. By default those are its own outputs."""
        limits.check_nesting(place.depth)
        outputs = outputs or [value.name for value in graph.output]
        quantized = quantized_values(graph.node)
        needed, steps, count, depth = set(outputs), [], 0, 0
        for source in reversed(graph.node):
            if not needed.isdisjoint(source.output) and not is_constant(source):
                step = self._step(source, graph, place, needed, bool(quantized & {*source.output}))
                needed.difference_update(step.outputs)
                needed.update(step.last_uses)
                steps.append(step)
                inner = [
                    b for b in (*step.subgraphs.values(), *step.readers) if isinstance(b, Block)
                ]
                count += 1 + sum(block.node_count for block in inner)
                depth = max([depth, *[block.depth + 1 for block in inner]])
                limits.check_node_count(count)
        limits.check_nesting(place.depth + depth)
        kept = {
            name: Stored(None if place.in_function else name, tensor)
            for name, tensor in stored_in(graph).items()
            if name in needed
        }
        self.stored.update(() if place.in_function else kept)
        initializers = {tensor.name for tensor in graph.initializer}
        inputs = tuple(value.name for value in graph.input if value.name not in initializers)
        captured = tuple(sorted(needed.difference(kept, inputs)))
        return Block(inputs, captured, kept, tuple(reversed(steps)), tuple(outputs), count, depth)

    def _step(
        self,
        source: onnx.NodeProto,
        graph: onnx.GraphProto,
        place: Place,
        needed: set[str],
        quantized: bool,
    ) -> Step:
        domain = domain_of(source)
        name = qualified(domain, source.op_type)
        opset = max(place.opsets.get(domain, 1), _EARLY_ARRIVALS.get(name, 1))
        is_standard = onnx.defs.has(source.op_type, opset, domain)
        schema = onnx.defs.get_schema(source.op_type, opset, domain) if is_standard else None
        if schema:
            _check(source, schema)
        wanted = tuple(output in needed for output in source.output)
        with distrusting(source):
            node = Node(source.op_type, attributes_of(source, schema), opset, wanted)
        subgraphs = {
            role: self.link(body, place._replace(depth=place.depth + 1))
            for role, body in functions.bodies_of(source, graph).items()
        }
        used = {*source.input, *[n for block in subgraphs.values() for n in block.captured]}
        last_uses = tuple(used - needed - {""})
        self.has_quantized |= quantized
        readers = self._readers(source, name, schema, opset, place)
        inputs, outputs = tuple(source.input), tuple(source.output)
        whole = _integer_positions(source.op_type, opset, domain) if schema else ()
        return Step(source, node, readers, inputs, outputs, subgraphs, last_uses, quantized, whole)

    def _readers(
        self, source: onnx.NodeProto, name: str, schema: Any, opset: int, place: Place
    ) -> list[Reader | Block]:
        own = at_opset(READERS.get(name, {}), opset)
        readers: list[Reader | Block] = (
            [own] if own and (schema or not _is_standard(source)) else []
        )
        if function := self.functions.get((domain_of(source), source.op_type, source.overload)):
            return [*readers, self._call(function, source, place)]
        if schema and functions.has_body(schema):
            readers.append(Expansion(self, source, schema, place))
        if not readers:
            is_known = schema or (not _is_standard(source) and name in vendor_operators())
            (self.handed_over if is_known else self.unknown).add(name)
        # onnxruntime refuses an opset that is newer than itself, even for an unchanged operator.
        version = schema.since_version if schema else opset
        return [*readers, HandedOver(source, version, place.opsets)]

    def _call(self, function: onnx.FunctionProto, call: onnx.NodeProto, place: Place) -> Block:
        """A local function's body. Calls that agree in their attributes share one."""
        attributes = tuple(attribute.SerializeToString() for attribute in call.attribute)
        key = (function.domain, function.name, function.overload, attributes)
        if key not in self._calls:
            self._calls[key] = self.link_body(function, call, place, function.output)
        return self._calls[key]

    def link_body(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        place: Place,
        outputs: Sequence[str],
    ) -> Block:
        inside = Place(place.opsets | opsets_of(function.opset_import), True, place.depth + 1)
        block = self.link(functions.body_for_call(function, call), inside, outputs)
        check_defined(block, f"The function {function.name!r}")
        return block


class Expansion:
    """Evaluates a standard operator by its function body, which depends on the inputs' types."""

    def __init__(self, linker: Linker, source: onnx.NodeProto, schema: Any, place: Place) -> None:
        self.linker, self.source, self.schema, self.place = linker, source, schema, place
        self._body = lru_cache(16)(self._link)

    def __call__(self, node: Node, *inputs: Any) -> list[Any]:
        types = tuple(functions.type_of(x).SerializeToString() for x in inputs)
        body = self._body(node.opset, node.wanted, types)
        results = iter(body.call(inputs, Run()))
        return [next(results) if wanted else None for wanted in node.wanted]

    def _link(self, opset: int, wanted: tuple[bool, ...], types: Sequence[bytes]) -> Block:
        function = functions.standard_body(self.schema, self.source, opset, types)
        outputs = [name for name, is_wanted in zip(function.output, wanted) if is_wanted]
        return self.linker.link_body(function, self.source, self.place, outputs)


def check_defined(block: Block, subject: str) -> None:
    if block.captured:
        raise ModelError(f"{subject} uses values that nothing makes: {list(block.captured)}.")


def _is_standard(node: onnx.NodeProto) -> bool:
    """Whether ONNX defines the operator at any opset."""
    return bool(onnx.defs.has(node.op_type, domain_of(node)))


@cache
def _integer_positions(op_type: str, opset: int, domain: str) -> tuple[int, ...]:
    """The inputs that are sizes, axes or indices."""
    inputs = onnx.defs.get_schema(op_type, opset, domain).inputs
    return tuple(i for i, x in enumerate(inputs) if x.types <= {"tensor(int32)", "tensor(int64)"})


def _check(node: onnx.NodeProto, schema: Any) -> None:
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, declared in schema.attributes.items():
        if given.get(name, None if declared.required else declared.type) != declared.type:
            kind = declared.type.name
            raise ModelError(f"In {describe(node)}: it needs an attribute {name!r} of type {kind}.")
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ModelError(f"In {describe(node)}: it cannot take {len(node.input)} inputs.")
    if any(node.output[schema.max_output :]):
        raise ModelError(f"In {describe(node)}: it cannot have {len(node.output)} outputs.")
    for name, formal in zip(node.input, schema.inputs):
        # Exporters leave out Resize's region and scales before opset 13 made them optional.
        if not name and formal.option.name == "Single" and node.op_type != "Resize":
            raise ModelError(f"In {describe(node)}: it needs the input {formal.name!r}.")
    if given.keys() >= {"broadcast", "axis"}:
        raise ModelError(
            f"In {describe(node)}: it broadcasts as opsets before 7 did. "
            "Upgrade the file with onnx.version_converter."
        )
