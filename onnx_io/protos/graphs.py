"""Walking and editing ONNX graphs in which no two values share a name, even across subgraphs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from singa_lite.dtypes import DType

Dims = list[int | str | None]
"""For each axis its size, or its name if it may vary, or None if it may vary and has no name."""


class Names:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {"", *taken}
        self._repeats: Counter[str] = Counter()

    def claim(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self.taken.add(name)
        return name


def subgraphs_of(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {a.name: a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH}


def domain_of(proto: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    """The standard domain has two spellings. This gives the empty one."""
    return "" if proto.domain == "ai.onnx" else proto.domain


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """`graph`, then its subgraphs at any depth."""
    return [graph, *inner_graphs(graph.node)]


def inner_graphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from all_graphs(attribute.g)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """`nodes`, then those of their subgraphs at any depth."""
    return [*nodes, *[node for graph in inner_graphs(nodes) for node in graph.node]]


def names_defined(graph: onnx.GraphProto) -> list[str]:
    """The values that `graph` itself defines, leaving out its subgraphs."""
    given = [value.name for value in graph.input] + stored_names(graph)
    return [*dict.fromkeys(given), *[name for node in graph.node for name in node.output if name]]


def stored_names(graph: onnx.GraphProto) -> list[str]:
    return [tensor.name for tensor in graph.initializer]


def names_in(graph: onnx.GraphProto) -> Names:
    return Names(name for inner in all_graphs(graph) for name in names_defined(inner))


def names_read(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and all that its subgraphs read."""
    names = set(node.input)
    for graph in inner_graphs([node]):
        names.update(value.name for value in graph.output)
        names.update(name for inner in graph.node for name in inner.input)
    return names - {""}


def free_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give. Old files list their weights as inputs too."""
    stored = set(stored_names(graph))
    return [value for value in graph.input if value.name not in stored]


def dims_of(kind: onnx.TypeProto) -> Dims | None:
    """None if the rank is not declared, or the value is no tensor."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]


def dtype_of(kind: onnx.TypeProto) -> DType | None:
    element = kind.tensor_type.elem_type
    known = element in helper.get_all_tensor_dtypes()
    return np.dtype(helper.tensor_dtype_to_np_dtype(element)) if known else None


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def opset_of(model: onnx.ModelProto) -> int:
    return opsets_of(model.opset_import).get("", 1)


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for inner in all_graphs(graph):
        named: list[Any] = [*inner.input, *inner.output, *inner.value_info, *inner.initializer]
        for value in named:
            value.name = names.get(value.name, value.name)
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def make_names_unique(graph: onnx.GraphProto) -> None:
    """ONNX lets two branches use one name for different values. Rename the later ones."""
    names, seen = names_in(graph), set[str]()
    for inner in all_graphs(graph):
        if clashes := seen.intersection(names_defined(inner)):
            rename(inner, {name: names.claim(name) for name in sorted(clashes)})
        seen.update(names_defined(inner))


def keep_only(entries: MutableSequence[Any], wanted: Callable[[Any], object]) -> None:
    kept = [entry for entry in entries if wanted(entry)]
    if len(kept) < len(entries):
        refill(entries, kept)


def refill(entries: MutableSequence[Any], new: Iterable[Any]) -> None:
    del entries[:]
    entries.extend(new)


def needed_nodes(
    nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Those of the sorted `nodes` that `outputs` depend on, and the names that those read."""
    needed, kept = set(outputs), []
    for node in reversed(list(nodes)):
        if not needed.isdisjoint(node.output):
            needed |= names_read(node)
            kept.append(node)
    return kept[::-1], needed


def prune(graph: onnx.GraphProto) -> None:
    """Drop the nodes and stored tensors that no output depends on."""
    nodes, needed = needed_nodes(graph.node, [value.name for value in graph.output])
    unused = set(stored_names(graph)) - needed
    refill(graph.node, nodes)
    keep_only(graph.initializer, lambda tensor: tensor.name in needed)
    keep_only(graph.input, lambda value: value.name not in unused)
    keep_only(graph.value_info, lambda value: value.name in needed)


def readers_of(nodes: Iterable[onnx.NodeProto]) -> dict[str, list[tuple[onnx.NodeProto, int]]]:
    """For each value, the nodes that take it as an input, and at which position."""
    readers = defaultdict(list)
    for node in nodes:
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
    return readers
