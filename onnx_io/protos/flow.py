"""How values flow through a model: who makes each, who reads it, and what it depends on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import onnx
from onnx import helper

from onnx_io.protos.graphs import (
    all_nodes,
    domain_of,
    free_inputs,
    inner_graphs,
    readers_of,
    subgraphs_of,
)

_REARRANGING = {
    "Cast", "CastLike", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_SETTINGS = {
    "Attention": {3, 4}, "CastLike": {1}, "DequantizeLinear": {1}, "Dropout": {1, 2},
    "GroupQueryAttention": {3, 4, 7, 8}, "MultiHeadAttention": {6, 7},
    "NegativeLogLikelihoodLoss": {2}, "Pow": {1}, "QuantizeLinear": {1}, "Range": {0, 1, 2},
    "RotaryEmbedding": {1, 2, 3}, "SoftmaxCrossEntropyLoss": {2}, "Upsample": {1},
}  # fmt: skip
"""The inputs that configure an operator, besides those that ONNX marks as not differentiable."""
INITIAL_STATES = {("RNN", 5), ("GRU", 5), ("LSTM", 5), ("LSTM", 6)}
_FLOATS = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16")}
_HORIZON = 32
"""How far one tensor is followed. Many tensors can share one long trail, at a quadratic cost."""


class Use(NamedTuple):
    node: onnx.NodeProto
    position: int

    @property
    def slot(self) -> tuple[str, int]:
        return self.node.op_type, self.position

    @property
    def partners(self) -> list[str]:
        """The other operand, if the node has two."""
        return [name for i, name in enumerate(self.node.input[:2]) if name and i != self.position]


class Flow:
    """Subgraphs and local functions count as part of the one graph."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, nodes = model.graph, list(_flattened(model))
        self.readers = readers_of(nodes)
        self.makers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.output:
                self.makers[name].append(node)
        inner = list(inner_graphs(graph.node))
        given = [value.name for value in free_inputs(graph)]
        given += [value.name for subgraph in inner for value in subgraph.input]
        given += [name for node in nodes if node.op_type == "If" for name in node.output]
        self.varying = _reached(given, self._computed_from)
        """What depends on the values of the inputs, and not just on their shapes."""
        bodies = [g for n in nodes if n.op_type != "If" for g in subgraphs_of(n).values()]
        results = [value.name for each in (graph, *bodies) for value in each.output]
        self.influential = _reached(results, self._differentiable_sources)
        """What a gradient from some output could reach."""

    def uses(self, name: str) -> list[Use]:
        """Where a stored tensor ends up, past the nodes that merely rearrange it."""
        forms = _reached([name], self._rearrangements, _HORIZON)
        return [
            use for form in forms for use in self._first_uses(form) if not self._rearranges(*use)
        ]

    def downstream_of(self, names: Iterable[str]) -> set[str]:
        """The values from which a gradient could reach one of `names`."""

        def onward(name: str) -> list[str]:
            return [y for use in self.readers[name] if not is_setting(*use) for y in use[0].output]

        return _reached(names, onward)

    def is_angle(self, name: str) -> bool:
        """Whether only its sine and cosine are used."""

        def onward(name: str) -> list[str]:
            nodes = [node for node, _ in self._first_uses(name) if node.op_type in passing]
            return [y for node in nodes for y in node.output[:_HORIZON]]

        passing = {"Concat", *_REARRANGING}
        forms = _reached([name], onward, _HORIZON)
        ends = {node.op_type for x in forms for node, _ in self._first_uses(x)}
        return ends - passing - {"Shape"} == {"Sin", "Cos"}

    def made_by(self, name: str) -> set[str]:
        return {node.op_type for node in self.makers[name][:_HORIZON]}

    def partner_makers(self, use: Use) -> list[onnx.NodeProto]:
        """What makes the other operand. A function's input has a maker for each call."""
        return [node for name in use.partners for node in self.makers[name][:_HORIZON]]

    def next_uses(self, node: onnx.NodeProto) -> list[Use]:
        return [use for name in filter(None, node.output[:1]) for use in self._first_uses(name)]

    def _first_uses(self, name: str) -> list[Use]:
        return [Use(*use) for use in self.readers[name][:_HORIZON]]

    def _rearranges(self, node: onnx.NodeProto, position: int) -> bool:
        if node.op_type == "Concat" or (node.op_type, position) == ("Gather", 0):
            return self.varying.isdisjoint(node.output)
        return position == 0 and node.op_type in _REARRANGING and not is_setting(node, position)

    def _rearrangements(self, name: str) -> list[str]:
        nodes = [use.node for use in self._first_uses(name) if self._rearranges(*use)]
        return [name for node in nodes for name in node.output[:_HORIZON]]

    def _computed_from(self, name: str) -> list[str]:
        nodes = [node for node, _ in self.readers[name] if node.op_type not in ("Shape", "Size")]
        return [name for node in nodes for name in node.output]

    def _differentiable_sources(self, name: str) -> list[str]:
        nodes = self.makers[name]
        return [x for node in nodes for i, x in enumerate(node.input) if not is_setting(node, i)]


def is_setting(node: onnx.NodeProto, position: int) -> bool:
    """Whether this input takes no gradient, or none that anyone wants."""
    if node.op_type == "Cast":
        return any(a.name == "to" and a.i not in _FLOATS for a in node.attribute)
    return position in _settings(node.op_type, domain_of(node))


@cache
def _settings(op_type: str, domain: str) -> set[int]:
    if domain or not onnx.defs.has(op_type):
        return _SETTINGS.get(op_type, set()) if domain == "com.microsoft" else set()
    fixed = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
    inputs = enumerate(onnx.defs.get_schema(op_type).inputs)
    marked = {position for position, x in inputs if x.differentiation_category == fixed}
    return marked | _SETTINGS.get(op_type, set())


def _reached(
    starts: Iterable[str], step: Callable[[str], list[str]], most: float = math.inf
) -> set[str]:
    reached, pending = set[str](), list(starts)
    while pending and len(reached) < most:
        if (name := pending.pop()) and name not in reached:
            reached.add(name)
            pending += step(name)
    return reached


def _flattened(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node, with each function's body once, and Identity nodes in place of its calls.

    Identity nodes also lead from the results of an If's branches to its outputs.
    """
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def inside(scope: object, names: Iterable[str]) -> list[str]:
        return [f"{scope}{name}" if scope and name else name for name in names]

    for scope, body in (None, model.graph), *functions.items():
        for node in all_nodes(body.node):
            inputs, outputs = inside(scope, node.input), inside(scope, node.output)
            for branch in subgraphs_of(node).values() if node.op_type == "If" else ():
                yield from _links(inside(scope, [value.name for value in branch.output]), outputs)
            if callee := functions.get(key := (node.domain, node.op_type, node.overload)):
                yield from _links(inputs, inside(key, callee.input))
                yield from _links(inside(key, callee.output), outputs)
            elif scope:
                scoped = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
                scoped.attribute.extend(a for a in node.attribute if a.name == "to")
                yield scoped
            else:
                yield node


def _links(sources: list[str], targets: list[str]) -> list[onnx.NodeProto]:
    return [helper.make_node("Identity", [a], [b]) for a, b in zip(sources, targets)]
