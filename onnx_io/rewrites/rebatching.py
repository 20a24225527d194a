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
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_io.graphs import (
    describe,
    dims_of,
    free_inputs,
    name_of,
    opset_of,
    prune,
    subgraphs_of,
    values_read,
)
from onnx_io.rewrites.axis_labels import Facts, Labels, Signature, Unprovable, signature_of
from onnx_io.rewrites.editing import Editor, replace_value
from onnx_io.rewrites.uniformity import repeats_along
from onnx_io.stored import array_of, is_released, is_stored, tensor_of
from singa_lite.backend import NumpyArray, Shape
from singa_lite.dtypes import is_float


class NoBatch(Exception):
    """The graph treats the positions along the axis differently, so they are no samples."""


class Batch(NamedTuple):
    size: int
    """The size at which the file was exported."""
    axes: Mapping[str, int]
    """For each input that holds the batch, its axis."""


@dataclass(frozen=True)
class Example:
    """One run of a graph, by the names of its values."""

    shapes: dict[str, Shape]
    arrays: dict[str, NumpyArray]
    """The outputs, and whatever does not depend on the values of the inputs."""
    trained: Collection[str]
    """The stored tensors that may change."""


class Place(NamedTuple):
    """The axis is (outer, samples, inner) flattened."""

    axis: int
    outer: int = 1


class Rebatched(NamedTuple):
    output_axes: list[int | None]
    """None for an output that is the same for all samples."""
    pools_samples: bool
    """Whether some node combines the samples. The graph is then right for one at a time."""
    is_recurrent: bool


def varying_values(graph: ir.Graph) -> set[ir.Value]:
    """Those of the main graph that depend on the values of the inputs, not just on their shapes."""
    varying = set(free_inputs(graph))
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(values_read(node)):
            varying.update(node.outputs)
    return varying


def rebatch(model: ir.Model, batch: Batch, example: Example) -> Rebatched:
    """Edit the model to take any batch. If that raises Unprovable or NoBatch, it is spoiled."""
    prune(model.graph)  # The example holds nothing of nodes that no output needs.
    nodes, rebatcher = list(model.graph), _Rebatcher(model, batch, example)
    for node in nodes:
        rebatcher.visit(node)
    axes = [rebatcher.finish(y) for y in list(model.graph.outputs)]
    prune(model.graph)
    return Rebatched(axes, rebatcher.pools_samples, rebatcher.is_recurrent)


class _Rebatcher:
    def __init__(self, model: ir.Model, batch: Batch, example: Example) -> None:
        graph, self.example, self.size = model.graph, example, batch.size
        self.graph, self.opset, self.editor = graph, opset_of(model), Editor(model, "batch")
        self.varying = varying_values(graph)
        self.places = {x: Place(batch.axes[x.name]) for x in graph.inputs if x.name in batch.axes}
        self.sizes_are_fixed = all(
            (dims := dims_of(x)) is not None and all(isinstance(n, int) for n in dims)
            for x in free_inputs(graph)
        )
        self.pools_samples = self.is_recurrent = False
        self.trained: set[ir.Value] = set()
        self.repeated: dict[ir.Value, set[int]] = {}
        """For values that follow from weights, the axes along which they repeat by construction."""
        first, place = next(iter(self.places.items()))
        self.count = self.pick(self.editor.add("Shape", first), [place.axis])
        if len(graph):
            graph.insert_before(graph[0], self.editor.take())

    def shape_of(self, value: ir.Value) -> Shape:
        if is_stored(value):
            return tensor_of(value).shape.numpy()
        if value.name not in self.example.shapes:
            raise Unprovable(f"{value.name!r} is no tensor.")
        return self.example.shapes[name_of(value)]

    def known(self, value: ir.Value) -> NumpyArray:
        if value not in self.varying and value.name in self.example.arrays:
            return self.example.arrays[name_of(value)]
        if not is_stored(value) or is_released(value):
            raise Unprovable(f"{value.name!r} depends on the inputs.")
        return array_of(value)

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
        self.is_recurrent |= node.op_type in ("GRU", "LSTM", "RNN")
        self.graph.insert_before(node, self.editor.take())

    def visit_shared(self, facts: Facts, read: set[ir.Value]) -> None:
        """A node that serves all samples alike."""
        node = facts.node
        inner = [each for graph in subgraphs_of(node).values() for each in graph.all_nodes()]
        if any(
            n.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for n in (node, *inner)
        ):
            raise Unprovable(f"Each sample needs its own draw from {describe(node)}.")
        if not self.varying.isdisjoint(read):  # The example must show its shape for any input.
            reshapes = {"Expand", "Flatten", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
            labelled = [[0]] if node.op_type in reshapes else signature_of(facts).inputs
            self.require_fixed(_without_labels(node, labelled))
        if node.op_type not in ("Shape", "Size") and any(map(self.is_trained, read)):
            self.trained.update(node.outputs)
            with suppress(Unprovable):
                self.repeated[node.outputs[0]] = self.repeated_axes(facts)

    def repeated_axes(self, facts: Facts) -> set[int]:
        """Those along which the node's result repeats, because all its operands do."""
        node, labels = facts.node, range(facts.result_rank)
        if node.op_type in ("Expand", "Tile"):
            signature = Signature([labels[len(labels) - facts.rank() :]], [labels])
        else:
            signature = signature_of(facts)

        def repeats(x: ir.Value, axis: int) -> bool:
            if self.shape_of(x)[axis] == 1 or axis in self.repeated.get(x, ()):
                return True
            return not self.is_trained(x) and repeats_along(self.known(x), axis)

        operands = [(x, own) for x, own in zip(node.inputs, signature.inputs) if x and own]
        return {
            axis
            for axis, label in enumerate(signature.outputs[0])
            if label is not None and label not in signature.pooled
            if all(repeats(x, own.index(label)) for x, own in operands if label in own)
        }

    def is_trained(self, value: ir.Value) -> bool:
        return value in self.trained or value.name in self.example.trained

    def require_fixed(self, values: Sequence[ir.Value | None]) -> None:
        for value in self.varying.intersection(values):
            raise Unprovable(f"The setting {name_of(value)!r} depends on the inputs.")

    def follow(self, facts: Facts, signature: Signature) -> None:
        """Carry the batch through a node along one of its labels."""
        node = facts.node
        self.require_fixed(_without_labels(node, signature.inputs))
        operands = [
            (position, x, labels)
            for position, (x, labels) in enumerate(zip(node.inputs, signature.inputs))
            if x is not None and labels is not None
        ]
        batched = [(x, labels) for _, x, labels in operands if x in self.places]
        label = self.common_label(batched, signature, node)
        first, first_labels = batched[0]
        outer = self.places[first].outer
        size = self.shape_of(first)[first_labels.index(label)]
        for position, x, labels in operands:
            if label not in labels:
                continue
            axis = labels.index(label)
            if x not in self.places:
                x = self.for_each_sample(x, Place(axis, outer), size, signature.broadcasts)
            elif self.places[x].axis != axis:  # Both axes had size 1, so they may trade places.
                order = list(range(len(labels)))
                order[axis], order[self.places[x].axis] = self.places[x].axis, axis
                x = self.editor.add("Transpose", x, perm=order)
            node.replace_input_with(position, x)
        self.pools_samples |= label in signature.pooled
        for position, y in enumerate(node.outputs):
            if position >= len(signature.outputs):
                if y.uses() or y.is_graph_output():
                    raise Unprovable(f"A later output of {describe(node)} spans the batch.")
            elif label in signature.outputs[position]:
                self.places[y] = Place(signature.outputs[position].index(label), outer)

    def common_label(
        self, batched: Sequence[tuple[ir.Value, Labels]], signature: Signature, node: ir.Node
    ) -> Hashable:
        """A label along which all the operands have the batch alike, or can be given it."""

        def layout(x: ir.Value, labels: Labels, label: Hashable) -> tuple[int, int] | None:
            place, shape = self.places[x], self.shape_of(x)
            axis = labels.index(label) if label in labels else None
            if axis is None or (axis != place.axis and not shape[axis] == shape[place.axis] == 1):
                return None
            return place.outer, shape[axis]

        present = [labels[self.places[x].axis] for x, labels in batched]
        for label in [*present, *signature.outputs[0]]:
            # A file for one sample is right as it is, if it is run on one at a time.
            if label is None or (label in signature.pooled and self.size == 1):
                continue
            layouts = {layout(x, labels, label) for x, labels in batched}
            sizes = {
                self.shape_of(x)[labels.index(label)]
                for x, labels in zip(node.inputs, signature.inputs)
                if x is not None and labels and label in labels
            }
            if len(layouts) == 1 and (found := layouts.pop()) and sizes <= {1, found[1]}:
                return label
        raise Unprovable(f"{describe(node)} works across the batch.")

    def for_each_sample(self, x: ir.Value, place: Place, size: int, broadcasts: bool) -> ir.Value:
        """A value without the batch, made to fit operands that have `size` along its axis."""
        shape, axis = self.shape_of(x), place.axis
        if broadcasts and shape[axis] == 1:
            return x
        if shape[axis] != size or (place.outer > 1 and not broadcasts):
            raise Unprovable(f"{x.name!r} does not line up with the batch.")
        period = 1 if place.outer > 1 else size // self.size
        if period < size:
            self.require_period(x, axis, period)
            x = self.editor.add("Gather", x, self.editor.constant(range(period)), axis=axis)
        if broadcasts and period == 1:
            return x
        repeats = self.with_entry(np.ones(len(shape), np.int64), axis, self.count)
        return self.editor.add("Tile", x, repeats)

    def require_period(self, x: ir.Value, axis: int, period: int) -> None:
        """Prove that x repeats along `axis`, and will do so however the weights train."""
        if axis in self.repeated.get(x, ()):
            return
        values = np.moveaxis(self.known(x), axis, 0)
        blocks = values.reshape(len(values) // period, -1)
        is_periodic = bool((blocks == blocks[0]).all())
        differs = x.name in self.example.trained or (is_float(values.dtype) and not is_periodic)
        if differs and self.size > 1 and len(blocks) == self.size:
            raise NoBatch(f"each position along that axis meets its own part of {x.name!r}")
        if not is_periodic or self.is_trained(x):
            raise Unprovable(f"{x.name!r} differs along the batch.")

    def pick(self, vector: ir.Value, positions: Sequence[int]) -> ir.Value:
        return self.editor.add("Gather", vector, self.editor.constant(positions))

    def with_entry(
        self, sizes: ir.Value | NumpyArray, position: int, entry: ir.Value | int
    ) -> ir.Value:
        """A vector of sizes with one of them replaced."""
        editor, old = self.editor, self.known(sizes) if isinstance(sizes, ir.Value) else sizes
        if isinstance(sizes, ir.Value) and not self.sizes_are_fixed and not is_stored(sizes):
            return self.spliced(sizes, old, position, entry)
        if isinstance(entry, ir.Value):
            return self.spliced(editor.constant(old), old, position, entry)
        return editor.constant([*old[:position], entry, *old[position + 1 :]], old.dtype)

    def spliced(
        self, sizes: ir.Value, like: NumpyArray, position: int, entry: ir.Value | int
    ) -> ir.Value:
        new = entry if isinstance(entry, ir.Value) else self.editor.constant([entry], like.dtype)
        order = [len(like) if each == position else each for each in range(len(like))]
        return self.pick(self.editor.add("Concat", sizes, new, axis=0), order)

    def scaled(self, sizes: ir.Value, position: int) -> ir.Value:
        """Sizes of the old graph, with the one that holds the batch grown to the new batch."""
        old = self.pick(sizes, [position])
        each = self.editor.add("Div", old, self.editor.constant([self.size]))
        return self.with_entry(sizes, position, self.editor.add("Mul", each, self.count))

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
        place, shape = self.places.get(y), self.shape_of(y)
        if self.size > 1:
            if place is None and y in self.varying and self.pools_samples:
                raise NoBatch(f"the output {y.name!r} combines that axis")
            return None if place is None else place.axis
        if place is not None and shape[place.axis] == 1:
            return place.axis
        if place not in (None, Place(0)) or not self.sizes_are_fixed or y.producer() is None:
            raise Unprovable(f"The output {y.name!r} has no axis for the batch.")
        rest = shape[1:] if shape[:1] == (1,) else shape
        new = self.editor.add("Reshape", y, self.editor.constant([-1, *rest]))
        if place is None:
            repeats = self.with_entry(np.ones(1 + len(rest), np.int64), 0, self.count)
            new = self.editor.add("Tile", new, repeats)
        self.graph.extend(self.editor.take())
        y.name, new.name, new.type, new.shape = new.name, y.name, y.type, ir.Shape([1, *rest])
        self.graph.outputs[self.graph.outputs.index(y)] = new
        return 0


def _without_labels(node: ir.Node, labelled: Sequence[Labels | None]) -> list[ir.Value | None]:
    return [x for i, x in enumerate(node.inputs) if i >= len(labelled) or labelled[i] is None]
