"""How values flow through a model: where each one ends up, and what depends on the inputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnx_io.graphs import free_inputs, subgraphs_of
from onnx_io.stored import is_stored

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
_FLOATS = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_HORIZON = 32
"""How far one tensor is followed. Many tensors can share one long trail, at a quadratic cost."""


class Use(NamedTuple):
    node: ir.Node
    position: int

    @property
    def slot(self) -> tuple[str, int]:
        return self.node.op_type, self.position

    @property
    def partners(self) -> list[ir.Value]:
        """The other operand, if the node has two."""
        operands = enumerate(self.node.inputs[:2])
        return [x for position, x in operands if x is not None and position != self.position]

    @property
    def is_setting(self) -> bool:
        """Whether this input takes no gradient, or none that anyone wants."""
        node = self.node
        if node.op_type == "Cast":
            return "to" in node.attributes and node.attributes["to"].value not in (*_FLOATS, None)
        is_marked = self.position in _settings(node.op_type, node.domain)
        return is_marked and self.slot not in INITIAL_STATES


class Flow:
    """Subgraphs and local functions count as part of the one graph.

    `varying` holds what depends on the values of the inputs, and not just on their shapes.
    `influential` holds what a gradient from some output could reach.
    """

    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        self._inputs = set(free_inputs(graph))
        self._uses: dict[ir.Value, list[Use]] = defaultdict(list)
        self._passed_to: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._passed_from: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._calls: set[ir.Node] = set()
        given, results = [*self._inputs], [*graph.outputs]
        for body in graph, *[function.graph for function in model.functions.values()]:
            for node in body.all_nodes():
                self._add(node, model.functions.get(node.op_identifier()))
                for inner in subgraphs_of(node).values():
                    given.extend(inner.inputs)
                    if node.op_type == "If":
                        given.extend(node.outputs)
                        self._pass_on(inner.outputs, node.outputs)
                    else:
                        results.extend(inner.outputs)
        self.varying = set(_reached(given, self._computed_from))
        self.influential = set(_reached(results, self._differentiable_sources))

    def _add(self, node: ir.Node, function: ir.Function | None) -> None:
        if function is not None:
            self._calls.add(node)
            self._pass_on(node.inputs, function.inputs)
            self._pass_on(function.outputs, node.outputs)
            return
        for position, x in enumerate(node.inputs):
            if x is not None:
                self._uses[x].append(Use(node, position))

    def _pass_on(self, sources: Sequence[ir.Value | None], targets: Sequence[ir.Value]) -> None:
        for source, target in zip(sources, targets):
            if source is not None:
                self._passed_to[source].append(target)
                self._passed_from[target].append(source)

    def uses(self, value: ir.Value) -> list[Use]:
        """Where a value ends up, past the nodes that merely rearrange it."""
        forms = _reached([value], self._rearrangements, _HORIZON)
        return [use for x in forms for use in self._first_uses(x) if not self._rearranges(use)]

    def next_uses(self, node: ir.Node) -> list[Use]:
        """Where the node's first output ends up."""
        return [use for y in node.outputs[:1] for use in self.uses(y)]

    def makers(self, value: ir.Value | None) -> list[ir.Node]:
        """The nodes that compute it. A function's input has one for each call."""
        starts = [] if value is None else [value]
        sources = _reached(starts, lambda x: self._passed_from[x][:_HORIZON], _HORIZON)
        return [node for x in sources if (node := x.producer()) and node not in self._calls]

    def partner_makers(self, use: Use) -> list[ir.Node]:
        return [node for partner in use.partners for node in self.makers(partner)]

    def downstream_of(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """The values from which a gradient could reach one of `values`."""

        def onward(value: ir.Value) -> list[ir.Value]:
            nodes = [use.node for use in self._uses[value] if not use.is_setting]
            return self._passed_to[value] + [y for node in nodes for y in node.outputs]

        return _reached(values, onward)

    def is_raw_input(self, value: ir.Value) -> bool:
        """Whether it is an input of the model, at most rearranged, and scaled by stored tensors."""

        def source(x: ir.Value) -> list[ir.Value | None]:
            node = x.producer()
            if node is not None and node.op_type in ("Mul", "Div"):
                return [*node.inputs] if any(map(is_stored, node.inputs)) else []
            return [*node.inputs[:1]] if node is not None and node.op_type in _REARRANGING else []

        return not self._inputs.isdisjoint(_reached([value], source, _HORIZON))

    def is_angle(self, value: ir.Value) -> bool:
        """Whether only its sine and cosine are used."""
        passing = {"Concat", *_REARRANGING}

        def onward(x: ir.Value) -> list[ir.Value]:
            nodes = [use.node for use in self._first_uses(x) if use.node.op_type in passing]
            return [y for node in nodes for y in node.outputs[:_HORIZON]]

        forms = _reached([value], onward, _HORIZON)
        ends = {use.node.op_type for x in forms for use in self._first_uses(x)}
        return ends - passing - {"Shape"} == {"Sin", "Cos"}

    def _first_uses(self, value: ir.Value) -> list[Use]:
        return self._uses[value][:_HORIZON]

    def _rearranges(self, use: Use) -> bool:
        if use.node.op_type == "Concat" or use.slot == ("Gather", 0):
            return self.varying.isdisjoint(use.node.outputs)
        return use.position == 0 and use.node.op_type in _REARRANGING and not use.is_setting

    def _rearrangements(self, value: ir.Value) -> list[ir.Value]:
        nodes = [use.node for use in self._first_uses(value) if self._rearranges(use)]
        return self._passed_to[value][:_HORIZON] + [y for n in nodes for y in n.outputs[:_HORIZON]]

    def _computed_from(self, value: ir.Value) -> list[ir.Value]:
        nodes = [node for node, _ in self._uses[value] if node.op_type not in ("Shape", "Size")]
        return self._passed_to[value] + [y for node in nodes for y in node.outputs]

    def _differentiable_sources(self, value: ir.Value) -> Sequence[ir.Value | None]:
        node = value.producer()
        if node is None or value in self._passed_from:
            return self._passed_from[value]
        return [x for i, x in enumerate(node.inputs) if not Use(node, i).is_setting]


@cache
def _settings(op_type: str, domain: str) -> set[int]:
    if domain or not onnx.defs.has(op_type):
        return _SETTINGS.get(op_type, set()) if domain == "com.microsoft" else set()
    fixed = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
    inputs = enumerate(onnx.defs.get_schema(op_type).inputs)
    marked = {position for position, x in inputs if x.differentiation_category == fixed}
    return marked | _SETTINGS.get(op_type, set())


def _reached(
    starts: Iterable[ir.Value],
    step: Callable[[ir.Value], Sequence[ir.Value | None]],
    most: float = math.inf,
) -> list[ir.Value]:
    """Breadth first, so that the nearest come first."""
    reached = list(dict.fromkeys(starts))
    seen = set(reached)
    for value in reached:
        for neighbour in step(value):
            if neighbour is not None and neighbour not in seen and len(reached) < most:
                seen.add(neighbour)
                reached.append(neighbour)
    return reached
