"""Where each value of a graph holds the batch, followed along the labels of its nodes' axes."""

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
    subgraphs_of,
    values_read,
)
from onnx_io.rewrites.axis_labels import Facts, Labels, Signature, Unprovable, signature_of
from onnx_io.rewrites.editing import Editor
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


def varying_values(graph: ir.Graph) -> set[ir.Value]:
    """Those of the main graph that depend on the values of the inputs, not just on their shapes."""
    varying = set(free_inputs(graph))
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(values_read(node)):
            varying.update(node.outputs)
    return varying


class BatchTracker:
    """`places` has the values that hold the batch, and `count` is its size when the graph runs."""

    def __init__(self, model: ir.Model, batch: Batch, example: Example) -> None:
        graph, self.example, self.size = model.graph, example, batch.size
        self.graph, self.opset, self.editor = graph, opset_of(model), Editor(model, "batch")
        self.varying = varying_values(graph)
        self.places = {
            x: Place(batch.axes[name_of(x)]) for x in graph.inputs if x.name in batch.axes
        }
        self.sizes_are_fixed = all(
            (dims := dims_of(x)) is not None and all(isinstance(n, int) for n in dims)
            for x in free_inputs(graph)
        )
        self.pools_samples = False
        self.trained: set[ir.Value] = set()
        self.repeated: dict[ir.Value, set[int]] = {}
        """For values that follow from weights, the axes along which they repeat by construction."""
        first, place = next(iter(self.places.items()))
        self.count = self.pick(self.editor.add("Shape", first), [place.axis])
        if len(graph):
            graph.insert_before(graph[0], self.editor.take())

    def shape_of(self, value: ir.Value) -> Shape:
        if is_stored(value):
            return tuple(tensor_of(value).shape.numpy())
        if value.name not in self.example.shapes:
            raise Unprovable(f"{value.name!r} is no tensor.")
        return self.example.shapes[name_of(value)]

    def known(self, value: ir.Value) -> NumpyArray:
        if value not in self.varying and value.name in self.example.arrays:
            return self.example.arrays[name_of(value)]
        if not is_stored(value) or is_released(value):
            raise Unprovable(f"{value.name!r} depends on the inputs.")
        return array_of(value)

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
            elif self.places[x].axis != axis:
                x = self.swapped(x, axis, len(labels))
            node.replace_input_with(position, x)
        self.pools_samples |= label in signature.pooled
        for position, y in enumerate(node.outputs):
            if position >= len(signature.outputs):
                if y.uses() or y.is_graph_output():
                    raise Unprovable(f"A later output of {describe(node)} spans the batch.")
            elif label in signature.outputs[position]:
                self.places[y] = Place(signature.outputs[position].index(label), outer)

    def swapped(self, x: ir.Value, axis: int, rank: int) -> ir.Value:
        """x with the batch moved to `axis`. For one sample, both axes must have size 1."""
        order, present = list(range(rank)), self.places[x].axis
        order[axis], order[present] = present, axis
        return self.editor.add("Transpose", x, perm=order)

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


def _without_labels(node: ir.Node, labelled: Sequence[Labels | None]) -> list[ir.Value | None]:
    return [x for i, x in enumerate(node.inputs) if i >= len(labelled) or labelled[i] is None]
