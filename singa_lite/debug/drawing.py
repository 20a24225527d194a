"""A picture of the tape, as Mermaid or Graphviz text."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from singa_lite.core.tape import Call, Leaf, Node, nodes_behind
from singa_lite.core.tensor import Tensor
from singa_lite.errors import ArgumentError, GradientError

__all__ = ["draw_graph"]


def draw_graph(
    outputs: Tensor | Sequence[Tensor],
    params: Mapping[str, Tensor] | None = None,
    format: Literal["mermaid", "dot"] = "mermaid",
) -> str:
    """The operators that a gradient of `outputs` would pass through, and the leaves it would reach.

    Each is labelled with its output's shape. `params`, such as `net.get_params()`, names leaves.
    """
    if format not in ("mermaid", "dot"):
        raise ArgumentError(f"format must be 'mermaid' or 'dot', but got {format!r}.")
    nodes = nodes_behind([y.edge for y in ([outputs] if isinstance(outputs, Tensor) else outputs)])
    if not nodes:
        raise GradientError("There is no graph to draw, since the outputs need no gradient.")
    names = {tensor: name for name, tensor in (params or {}).items()}
    ids = {node: f"n{i}" for i, node in enumerate(nodes)}
    arrows = [(ids[edge[0]], ids[node]) for node in nodes for edge in node.edges if edge]
    if format == "dot":
        lines = [
            f'{ids[n]} [label="{_escaped(_label(n, names), "&#")}", '
            f"shape={'box' if isinstance(n, Call) else 'ellipse'}];"
            for n in nodes
        ]
        lines += [f"{source} -> {target};" for source, target in arrows]
        return "\n    ".join(["digraph {", *lines]) + "\n}\n"
    boxes = {n: f'["{_escaped(_label(n, names), "#")}"]' for n in nodes}
    lines = [ids[n] + (box if isinstance(n, Call) else f"({box})") for n, box in boxes.items()]
    lines += [f"{source} --> {target}" for source, target in arrows]
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _label(node: Node, names: Mapping[Tensor, str]) -> str:
    if isinstance(node, Call):
        shown = node.outputs[: len(node.outputs) - node.op.saved_outputs]
        return " ".join([type(node.op).__name__, *[str(y.shape) for y in shown]])
    leaf = node.tensor() if isinstance(node, Leaf) else None
    return "leaf" if leaf is None else f"{names.get(leaf) or leaf.name or 'leaf'} {leaf.shape}"


def _escaped(text: str, entity: str) -> str:
    """Names may come from a file, so all that could be markup becomes a numbered character."""

    def numbered(match: re.Match[str]) -> str:
        character = match[0] if match[0].isprintable() else "\ufffd"
        # Graphviz reads backslash escapes after it has decoded the entities.
        return f"{entity}{ord(character)};" * (2 if character == "\\" and entity == "&#" else 1)

    return re.sub(r"[^\w (),./-]", numbered, text)
