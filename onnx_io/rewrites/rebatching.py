"""Guessing the graph that an exporter would have written, had the batch size been free."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper

from onnx_io.files.contents import Contents, fill
from onnx_io.files.stored import decoded, stored_tensors
from onnx_io.interpreter.linked import Observer, Values
from onnx_io.protos.attributes import attributes_of
from onnx_io.protos.flow import INITIAL_STATES, Flow
from onnx_io.protos.graphs import keep_only, names_in, prune, refill
from singa_lite import Tensor
from singa_lite.backend import NumpyArray, Shape


class Evaluate(Protocol):
    def __call__(
        self, contents: Contents, values: Mapping[str, Tensor], observe: Observer | None = None
    ) -> list[NumpyArray]: ...


class Editor:
    """Collects new nodes for a copy of a graph."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.names = contents.copy(), names_in(contents.proto.graph)
        self.graph = self.contents.proto.graph
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self.names.claim(f"batch_{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def integers(self, values: int | list[int]) -> str:
        return self.contents.store(self.names.claim("batch_constant"), np.array(values, np.int64))

    def size(self, x: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", x), self.integers([axis]))


def with_free_batch(
    contents: Contents,
    sample: Mapping[str, Tensor],
    batch: Mapping[str, Tensor],
    evaluate: Evaluate,
    sizes_are_fixed: bool,
) -> Contents:
    """Run the `batch`, and free each Reshape's target once its input shows where the batch lies.

    `sizes_are_fixed` says that no other axis of the inputs may vary.
    """
    editor = _with_constants_repeated(contents)
    stored, shapes = stored_tensors(editor.graph), dict[str, Shape]()
    evaluate(editor.contents, sample, _watching(sample, shapes.__setitem__))
    targets, reshapes = dict[str, Tensor](), defaultdict(list)
    for node in editor.graph.node:
        if node.op_type == "Reshape" and node.input[-1] in stored and node.output[0] in shapes:
            target = decoded(stored[node.input[-1]], node.input[-1]).ravel()
            node.input[-1] = editor.integers(target.tolist())
            targets[node.input[-1]] = Tensor(target, np.int64)
            reshapes[node.input[0]].append(node)
    tracker = _Tracker(sizes_are_fixed)

    def free_reshapes_of(name: str, shape: Shape) -> None:
        grown = [axis for axis, (m, n) in enumerate(zip(shapes[name], shape)) if m != n]
        for node in reshapes[name] if len(grown) == 1 else ():
            target, after = targets[node.input[-1]], shapes[node.output[0]]
            target.assign(np.array(tracker.freed(target.tolist(), shapes[name], grown[0], after)))

    evaluate(editor.contents, {**batch, **targets}, _watching(batch, free_reshapes_of))
    for tensor in editor.graph.initializer:
        if tensor.name in targets:
            fill(tensor, targets[tensor.name].numpy())
    prune(editor.graph)  # Nodes that nothing reads were never run, so they keep their sizes.
    return editor.contents


def _watching(inputs: Mapping[str, Tensor], notice: Callable[[str, Shape], None]) -> Observer:
    """An observer that passes on the shape of each value, starting with the `inputs`."""

    def observe(_: object, values: Values) -> None:
        for name, x in values.items():
            if isinstance(x, Tensor):
                notice(name, x.shape)

    observe(None, dict(inputs))
    return observe


class _Tracker:
    """Follows the batch through reshapes, which keep the number of elements that lie outside it."""

    def __init__(self, sizes_are_fixed: bool) -> None:
        self.sizes_are_fixed = sizes_are_fixed
        self.outer_parts: dict[int, int] = {}
        """For an axis that the batch was merged into, by its size: the part outside the batch."""

    def freed(self, target: list[int], before: Shape, axis: int, after: Shape) -> list[int]:
        """`before` and `after` are one sample's shapes, and the batch is on `axis` of the first."""
        if not after or 0 in after:
            return target
        new = self._axis_after(before, axis, after)
        if new == axis and before[axis] == after[new] and -1 in target and target[new] != -1:
            return [*target[:new], 0, *target[new + 1 :]]
        sizes = after if self.sizes_are_fixed else target
        return [*sizes[:new], -1, *sizes[new + 1 :]]

    def _axis_after(self, before: Shape, axis: int, after: Shape) -> int:
        outer = math.prod(before[:axis]) * self.outer_parts.get(before[axis], 1)
        starts = [math.prod(after[:a]) for a in range(len(after))]
        if ones := [a for a, n in enumerate(after) if n == 1 and starts[a] == outer]:
            return axis if axis in ones else ones[0]
        new = max(a for a, start in enumerate(starts) if start <= outer)
        if 0 < new == len(after) - 1 and starts[new] == outer:
            new -= 1  # Samples are merged into rows, and never into features.
        self.outer_parts[after[new]] = outer // starts[new]
        return new


def _with_constants_repeated(contents: Contents) -> Editor:
    """Give each sample its copy of what is stored for one, and its place in a Resize's sizes."""
    editor, varying = Editor(contents), Flow(contents.proto).varying
    stored, add = stored_tensors(editor.graph), editor.add
    for node in editor.graph.node:
        data = next((name for name in node.input if name in varying), "")
        constants = [i for i, name in enumerate(node.input) if name and name not in varying]
        settings = attributes_of(node)
        if node.op_type == "Reshape" and data:
            keep_only(node.attribute, lambda attribute: attribute.name != "allowzero")
        elif node.op_type == "Resize" and data and len(node.input) == 4 and node.input[3] in stored:
            sizes = decoded(stored[node.input[3]], node.input[3]).ravel().tolist()
            if sizes[:1] == [1]:
                rest = editor.integers(sizes[1:])
                node.input[3] = add("Concat", editor.size(data, 0), rest, axis=0)
        elif node.op_type == "Concat" and data and constants:  # A class token, say.
            row = add("Gather", data, editor.integers([0]), axis=settings.get("axis", 1))
            for i in constants:
                node.input[i] = add("Expand", node.input[i], add("Shape", row))
        for i in constants if data else ():
            if (node.op_type, i) in INITIAL_STATES and not settings.get("layout"):
                shape = add("Concat", editor.size(data, 1), editor.integers([1]), axis=0)
                node.input[i] = add("Expand", node.input[i], shape)
        editor.nodes.append(node)
    refill(editor.graph.node, editor.nodes)
    return editor
