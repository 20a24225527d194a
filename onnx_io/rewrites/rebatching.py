"""Freeing the batch size of a graph, with a proof that it keeps samples apart.

The nodes are visited in order, and each value that holds the batch gets a `Place`. The invariant is
that such a value holds, along that axis, just what the old graph computes for each sample. Every
other value is exactly as in the old graph, even a Shape, so arithmetic on sizes needs no thought.

Take x of (1, 5, 6), with the batch on axis 0. Transpose to (5, 1, 6) moves it to axis 1. Reshape to
two heads, (5, 2, 3), merges it into that axis, so the target becomes (5, -1, 3). A Softmax on the
last axis leaves it there. A ReduceMax over all axes would mix samples, and ends the proof.

One run of the old graph supplies the shapes, and the values that do not depend on the inputs.
Values that do are never looked at.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_io.graphs import (
    describe,
    prune,
    subgraphs_of,
    values_read,
)
from onnx_io.rewrites.axis_labels import Facts, Unprovable, signature_of
from onnx_io.rewrites.batch_tracking import Batch, BatchTracker, Example, NoBatch, Place
from onnx_io.rewrites.editing import replace_value
from singa_lite.backend import NumpyArray, Shape


class Rebatched(NamedTuple):
    output_axes: list[int | None]
    """None for an output that is the same for all samples."""
    pools_samples: bool
    """Whether some node combines the samples. The graph is then right for one at a time."""
    is_recurrent: bool


def rebatch(model: ir.Model, batch: Batch, example: Example) -> Rebatched:
    """Edit the model to take any batch. If that raises Unprovable or NoBatch, it is spoiled."""
    prune(model.graph)  # The example holds nothing of nodes that no output needs.
    nodes, rebatcher = list(model.graph), _Rebatcher(model, batch, example)
    for node in nodes:
        rebatcher.visit(node)
    axes = [rebatcher.finish(y) for y in list(model.graph.outputs)]
    prune(model.graph)
    return Rebatched(axes, rebatcher.pools_samples, rebatcher.is_recurrent)


class _Rebatcher(BatchTracker):
    """Adds the operators that have sizes written into them, which need editing."""

    def __init__(self, model: ir.Model, batch: Batch, example: Example) -> None:
        super().__init__(model, batch, example)
        self.batched_inputs = dict(self.places)
        self.is_recurrent = False
        self.unsettled: set[ir.Value] = set()
        """Values after a Reshape that could as well have put one sample on another axis."""

    def visit(self, node: ir.Node) -> None:
        facts, read = Facts(node, self.opset, self.shape_of, self.known), values_read(node)
        if self.places.keys().isdisjoint(read):
            self.visit_shared(facts, read)
            return
        if subgraphs_of(node):
            raise Unprovable(f"The batch enters {describe(node)}.")
        special = {
            "Expand": self.expand, "Flatten": self.flatten, "Gather": self.gather,
            "GatherND": self.gather, "Reshape": self.reshape, "Resize": self.resize,
            "Shape": self.shape, "Size": self.shape, "Slice": self.slice,
            "Squeeze": self.squeeze, "Unsqueeze": self.squeeze, "Upsample": self.resize,
        }  # fmt: skip
        if node.op_type in special and not node.domain:
            if node.op_type != "Gather" and node.op_type != "GatherND":
                self.require_fixed(node.inputs[1:])
            special[node.op_type](facts)
        else:
            self.follow(facts, signature_of(facts))
        if node.op_type in ("GRU", "LSTM", "RNN"):
            self.is_recurrent = True
        elif node.op_type == "Reshape" or not self.unsettled.isdisjoint(read):
            self.unsettled.update(node.outputs)
        self.graph.insert_before(node, self.editor.take())

    def data(self, facts: Facts) -> tuple[ir.Value, Place, Shape, Shape]:
        """The first input, its place, its shape, and the shape of the result."""
        x, y = facts.node.inputs[0], facts.node.outputs[0]
        if x is None or x not in self.places:
            raise Unprovable(f"The batch configures {describe(facts.node)}.")
        return x, self.places[x], self.shape_of(x), self.shape_of(y)

    def replace(self, node: ir.Node, new: ir.Value, place: Place | None) -> None:
        old = node.outputs[0]
        if old in self.varying:
            self.varying.add(new)
        if place is not None and not self.unsettled.isdisjoint(node.inputs):
            self.unsettled.add(new)
        if place is not None:
            self.places[new] = place
        replace_value(old, new)

    def shape(self, facts: Facts) -> None:
        """Shape and Size keep answering as they did."""
        node, editor = facts.node, self.editor
        x, place, before, _ = self.data(facts)
        if self.sizes_are_fixed:
            self.replace(node, editor.constant(self.known(node.outputs[0])), None)
            return
        ones = np.ones(len(before), np.int64)
        grown = editor.add(
            "Mul", editor.add("Shape", x), self.with_entry(ones, place.axis, self.size)
        )
        sizes = editor.add("Div", grown, self.with_entry(ones, place.axis, self.count))
        if node.op_type == "Size":
            self.replace(node, editor.add("ReduceProd", sizes, keepdims=0), None)
        else:
            axes = range(len(before))[facts.number("start", 0) : facts.number("end", len(before))]
            self.replace(node, self.pick(sizes, axes), None)

    def reshaped(self, place: Place, before: Shape, after: Shape) -> Place:
        """Reshaping keeps the order of elements, and so how many runs of samples there are."""
        runs, places = math.prod(before[: place.axis]) * place.outer, []
        for axis, size in enumerate(after if 0 not in after else ()):
            outer, remainder = divmod(runs, math.prod(after[:axis]))
            if outer and not remainder and size % (outer * self.size) == 0:
                places.append(Place(axis, outer))
        if not places:
            raise Unprovable(f"Reshaping {before} to {after} splits the batch.")
        # With one sample several places are right. The likeliest lets the proof go on.
        alone = [each for each in places if after[each.axis] == self.size]
        if alone:
            return place if place in alone else alone[0]
        return [each for each in places if each.axis < len(after) - 1 or each is places[0]][-1]

    def reshape(self, facts: Facts) -> None:
        node, target = facts.node, facts.input(1)
        _, place, before, after = self.data(facts)
        if target is None:
            raise Unprovable("Its target is an attribute.")
        new = self.places[node.outputs[0]] = self.reshaped(place, before, after)
        sizes = self.known(target).tolist()
        if self.sizes_are_fixed:
            node.replace_input_with(1, self.with_entry(np.array(after), new.axis, -1))
        elif sizes[place.axis : place.axis + 1] == [0] or sizes[new.axis] == 0:
            if new.axis != place.axis:  # A 0 copies the input's size on the same axis.
                raise Unprovable(f"{describe(node)} copies a size that the batch has changed.")
        elif -1 not in sizes:
            node.replace_input_with(1, self.with_entry(target, new.axis, -1))
        elif sizes[new.axis] != -1:
            node.replace_input_with(1, self.scaled(target, new.axis))

    def flatten(self, facts: Facts) -> None:
        _, place, before, _ = self.data(facts)
        split = len(before[: facts.number("axis", 1)])
        axis, start = (0, 0) if place.axis < split else (1, split)
        outer = math.prod(before[start : place.axis]) * place.outer
        self.places[facts.node.outputs[0]] = Place(axis, outer)

    def squeeze(self, facts: Facts) -> None:
        """Squeeze and Unsqueeze become a Reshape if they take or make the batch's own axis."""
        node, editor, named = facts.node, self.editor, facts.setting("axes", 1)
        x, place, before, after = self.data(facts)
        sources = list(range(len(before)))  # For each new axis the old one, or the rank for a 1.
        if node.op_type == "Squeeze":
            gone = {a % len(before) for a in named or [a for a in sources if before[a] == 1]}
            sources = [axis for axis in sources if axis not in gone]
        else:
            for axis in sorted(a % len(after) for a in named or ()):
                sources.insert(axis, len(before))
        keeps_its_axis = named and place.axis in sources
        if keeps_its_axis and (before[place.axis] == self.size or self.size > 1):
            self.places[node.outputs[0]] = Place(sources.index(place.axis), place.outer)
            return
        new = self.reshaped(place, before, after)
        if self.sizes_are_fixed:
            target = self.with_entry(np.array(after), new.axis, -1)
        else:
            sources[new.axis] = len(before) + 1
            sizes = editor.add("Concat", editor.add("Shape", x), editor.constant([1, -1]), axis=0)
            target = self.pick(sizes, sources)
        self.replace(node, editor.add("Reshape", x, target), new)

    def expand(self, facts: Facts) -> None:
        node, target = facts.node, facts.input(1)
        _, place, before, after = self.data(facts)
        axis = place.axis + len(after) - len(before)
        if target is None or after[axis] != before[place.axis]:
            raise Unprovable(f"{describe(node)} repeats the batch.")
        if (position := axis + len(self.known(target)) - len(after)) >= 0:
            node.replace_input_with(1, self.with_entry(target, position, 1))
        self.places[node.outputs[0]] = Place(axis, place.outer)

    def resize(self, facts: Facts) -> None:
        node, sizes = facts.node, facts.input(3)
        _, place, before, after = self.data(facts)
        axes = [axis % len(before) for axis in facts.setting("axes") or range(len(before))]
        modes = {
            attribute.value
            for attribute in node.attributes.values()
            if attribute.type.name == "STRING"
        }
        if place.axis in axes:
            crops = not modes.isdisjoint({"tf_crop_and_resize", "not_larger", "not_smaller"})
            shifts = "tf_half_pixel_for_nn" in modes and place.axis > 1
            if after[place.axis] != before[place.axis] or crops or shifts:
                raise Unprovable(f"{describe(node)} resamples the batch.")
            if sizes is not None and self.known(sizes).size:
                node.replace_input_with(3, self.scaled(sizes, axes.index(place.axis)))
        self.places[node.outputs[0]] = place

    def slice(self, facts: Facts) -> None:
        """Converters spell x[:, 1:] with a slice of the whole batch."""
        node, ends = facts.node, facts.setting("ends", 2) or []
        _, place, before, after = self.data(facts)
        axes = [axis % len(before) for axis in facts.setting("axes", 3) or range(len(ends))]
        steps = facts.setting("steps", 4) or [1] * len(ends)
        position = axes.index(place.axis) if place.axis in axes else None
        if position is None or after[place.axis] != before[place.axis] or steps[position] != 1:
            self.follow(facts, signature_of(facts))
            return
        starts = facts.setting("starts", 1) or []
        for name, slot, old, new in ("starts", 1, starts, 0), ("ends", 2, ends, 2**31 - 1):
            if (given := facts.input(slot)) is not None:
                node.replace_input_with(slot, self.with_entry(given, position, new))
            else:
                node.attributes.add(
                    ir.AttrInt64s(name, [*old[:position], new, *old[position + 1 :]])
                )
        self.places[node.outputs[0]] = place

    def gather(self, facts: Facts) -> None:
        """Fixed indices may name the samples, as in mask[arange(batch)[:, None], positions]."""
        x, indices = facts.node.inputs
        signature = signature_of(facts)
        if x is None or indices is None or indices in self.varying or not self.sizes_are_fixed:
            self.follow(facts, signature)
        elif self.places[x] == Place(0) and (signature.inputs[0] or [0])[0] is None:
            self.gather_within_samples(facts, self.known(indices))
        else:
            self.follow(facts, signature)

    def gather_within_samples(self, facts: Facts, indices: NumpyArray) -> None:
        """Gather the elements' own numbers, to see that each sample reads its own alike."""
        node, editor = facts.node, self.editor
        x, place, before, after = self.data(facts)
        numbers = np.arange(math.prod(before)).reshape(before)
        read = numbers[indices if node.op_type == "Gather" else tuple(np.moveaxis(indices, -1, 0))]
        each = numbers.size // self.size
        if not after or not read.size or after[0] % self.size:
            raise Unprovable(f"{describe(node)} picks among the samples.")
        offsets = read.reshape(self.size, -1) - each * np.arange(self.size)[:, None]
        if (offsets != offsets[0]).any():
            raise Unprovable(f"{describe(node)} picks among the samples.")
        rows = editor.add("Reshape", x, editor.constant([-1, each]))
        picked = editor.add("Gather", rows, editor.constant(offsets[0]), axis=1)
        self.replace(node, editor.add("Reshape", picked, editor.constant([-1, *after[1:]])), place)

    def finish(self, y: ir.Value) -> int | None:
        """The batch axis of an output. One sample's output gains a first axis if it has none."""
        if y in self.places and (node := y.producer()) and node.op_type == "ZipMap":
            return None  # It has a row for each sample, and no shape to declare.
        place, shape = self.places.get(y), self.shape_of(y)
        if self.size > 1:
            if place is None and y in self.varying and self.pools_samples:
                raise NoBatch(f"the output {y.name!r} combines that axis")
            return None if place is None else place.axis
        if place is not None and shape[place.axis] == 1:
            axis = self.expected_axis(y, place.axis)
            if axis != place.axis:
                self.replace_output(y, self.swapped(y, axis, len(shape)), shape)
            return axis
        if place not in (None, Place(0)) or not self.sizes_are_fixed or y.producer() is None:
            raise Unprovable(f"The output {y.name!r} has no axis for the batch.")
        rest = shape[1:] if shape[:1] == (1,) else shape
        new = self.editor.add("Reshape", y, self.editor.constant([-1, *rest]))
        if place is None:
            repeats = self.with_entry(np.ones(1 + len(rest), np.int64), 0, self.count)
            new = self.editor.add("Tile", new, repeats)
        self.replace_output(y, new, (1, *rest))
        return 0

    def expected_axis(self, y: ir.Value, present: int) -> int:
        """Among an output's axes of size 1, that of an input like it, or else the first."""
        shape, inputs = self.shape_of(y), self.batched_inputs.items()
        alike = {place.axis for x, place in inputs if self.shape_of(x) == shape}
        axis = alike.pop() if len(alike) == 1 else min(place.axis for _, place in inputs)
        return axis if y in self.unsettled and shape[axis : axis + 1] == (1,) else present

    def replace_output(self, y: ir.Value, new: ir.Value, shape: Shape) -> None:
        self.graph.extend(self.editor.take())
        y.name, new.name, new.type = new.name, y.name, y.type
        new.shape = ir.Shape(shape) if self.sizes_are_fixed else y.shape
        self.graph.outputs[self.graph.outputs.index(y)] = new
