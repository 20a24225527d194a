"""Making a file that was exported at a fixed batch size take any batch.

Where `rebatching` can prove that the graph keeps samples apart, the batch runs through it at once.
Any other graph becomes the body of a Loop over the samples, which keeps them apart by construction.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_io.errors import InputError
from onnx_io.graphs import Dims, all_values, dims_of, name_of
from onnx_io.rewrites.axis_labels import Unprovable
from onnx_io.rewrites.batch_tracking import Batch, Example, NoBatch
from onnx_io.rewrites.editing import Editor
from onnx_io.rewrites.rebatching import rebatch
from singa_lite.backend import NumpyArray, Shape


class Batched(NamedTuple):
    model: ir.Model
    is_at_once: bool
    """Whether it was proved to keep samples apart, and so needs no Loop."""


def for_any_batch(model: ir.Model, batch: Batch, example: Example | None) -> Batched:
    """A model that gives for a batch what this one gives for each sample alone, or else NoBatch.

    Without an `example` nothing is proved, and the outputs are taken to be as they are declared.
    """
    is_time_major = 0 not in batch.axes.values()
    with suppress(Unprovable):
        if example is not None:
            result = model.clone()
            found = rebatch(result, batch, example)
            if is_time_major and not found.is_recurrent and not _has_steps_first(model, batch):
                raise NoBatch("nothing shows that axis to be a batch")
            if found.pools_samples:
                _loop_over_samples(result, batch.axes, found.output_axes, _dims(model, example), 1)
            _declare_batch(result, batch.axes, found.output_axes)
            return Batched(result, not found.pools_samples)
    if is_time_major:
        raise NoBatch("nothing shows that axis to be a batch")
    result, dims = model.clone(), _dims(model, example)
    axes = [
        _output_axis(model, batch, example, y, own) for y, own in zip(model.graph.outputs, dims)
    ]
    _loop_over_samples(result, batch.axes, axes, dims, batch.size)
    for y, axis in zip(result.graph.outputs, axes):
        if axis is None and y.shape is not None:
            y.shape = ir.Shape([1, *y.shape])
    _declare_batch(result, batch.axes, [axis or 0 for axis in axes])
    return Batched(result, False)


def _has_steps_first(model: ir.Model, batch: Batch) -> bool:
    """Whether the inputs are like (steps, 1, features), where only axis 1 can be a batch."""
    shapes = [dims_of(x) or [] for x in model.graph.inputs if x.name in batch.axes]
    return all(len(dims) > 2 and dims[0] != 1 and dims[1] == 1 for dims in shapes)


def _dims(model: ir.Model, example: Example | None) -> list[Dims | None]:
    """The shape of each output."""
    for y in model.graph.outputs:
        if not (
            isinstance(y.type, ir.TensorType | None)
            if example is None
            else y.name in example.shapes
        ):
            raise InputError(
                f"The file takes a fixed batch, and its output {y.name!r} is no tensor, so it "
                "cannot be given another. Call it on one sample at a time, or cut it with outputs=."
            )
    if example is None:
        return [*map(dims_of, model.graph.outputs)]
    return [_as_declared(example.shapes[name_of(y)], dims_of(y)) for y in model.graph.outputs]


def _as_declared(seen: Shape, declared: Dims | None) -> Dims:
    """What the file declares goes first, since made-up inputs may have set the sizes seen."""
    if declared is None or len(declared) != len(seen):
        return [*seen]
    return [want if isinstance(want, int) else n for want, n in zip(declared, seen)]


def _output_axis(
    model: ir.Model, batch: Batch, example: Example | None, y: ir.Value, dims: Dims | None
) -> int | None:
    """Where the samples' outputs are joined. None stacks them on a new first axis.

    An output that is shaped like a batched input is its next state, and has the same batch axis.
    """
    like = [
        batch.axes[name_of(x)]
        for x in model.graph.inputs
        if x.name in batch.axes and dims_of(x) == dims
    ]
    sized = [axis for axis, n in enumerate((dims or [])[:2]) if n == batch.size]
    if batch.size == 1:
        return next((axis for axis in (*like, 0) if axis in sized), None)
    if not sized:
        raise NoBatch(f"the output {y.name!r} has no such axis")
    axis = next(axis for axis in (*like, *sized) if axis in sized)
    if example is not None and not _is_alike_along(example.arrays[name_of(y)], axis):
        raise NoBatch(f"equal samples give unequal results in {y.name!r}")
    return axis


def _is_alike_along(values: NumpyArray, axis: int) -> bool:
    slices = np.nan_to_num(np.moveaxis(values, axis, 0).astype(float))
    return bool(np.allclose(slices, slices[0], 0, 1e-3 * np.abs(slices).max(initial=0)))


def _loop_over_samples(
    model: ir.Model,
    input_axes: Mapping[str, int],
    output_axes: Sequence[int | None],
    output_dims: Sequence[Dims | None],
    copies: int,
) -> None:
    """Move the nodes into a Loop, using only operators that every opset spells alike.

    Each turn fills the graph's batch with `copies` of one sample.
    """
    graph, editor = model.graph, Editor(model, "batch")
    add, constant = editor.add, editor.constant
    nodes, outputs = list(graph), list(graph.outputs)
    inputs = {x: input_axes[name_of(x)] for x in graph.inputs if x.name in input_axes}
    graph.outputs.clear()
    graph.remove(nodes)

    # Before opset 11, a Loop must carry at least one value.
    index, going, carried = map(editor.value, ("index", "going", "carried"))
    picks = add("Add", constant([0] * copies), index)
    for x, input_axis in inputs.items():
        readers = x.uses()
        sample = add("Gather", x, picks, axis=input_axis)
        outputs = [add("Identity", sample) if y is x else y for y in outputs]
        for node, position in readers:
            node.replace_input_with(position, sample)
    picking = editor.take()
    results = [add("Identity", going), add("Identity", carried)]
    for y, axis in zip(outputs, output_axes):
        if axis is not None and copies > 1:
            results.append(add("Gather", y, constant([0]), axis=axis))
        else:
            results.append(add("Identity", y))
    for value in index, going, carried, *results[:2]:
        is_flag = value in (going, results[0])
        value.dtype, value.shape = ir.DataType.BOOL if is_flag else ir.DataType.INT64, ir.Shape([])
    body_nodes = [*picking, *nodes, *editor.take()]
    body = ir.Graph([index, going, carried], results, nodes=body_nodes, name="one_sample")

    first_input, input_axis = next(iter(inputs.items()))
    count = add("Gather", add("Shape", first_input), constant(input_axis))
    stacks = [editor.value("stack") for _ in results[1:]]
    loop = ir.node("Loop", [count, None, constant(0)], {"body": body}, outputs=stacks)
    graph.extend([*editor.take(), loop])
    for y, result, stack, axis, dims in zip(
        outputs, results[2:], stacks[1:], output_axes, output_dims
    ):
        joined = stack if axis is None or dims is None else _joined(editor, stack, axis, len(dims))
        joined.type, joined.shape, result.type = y.type, y.shape, y.type
        if y.producer() is not None:
            joined.name, y.name = y.name, joined.name
        graph.outputs.append(joined)
    graph.extend(editor.take())


def _joined(editor: Editor, stack: ir.Value, axis: int, rank: int) -> ir.Value:
    """Samples of `rank` axes that are stacked on a new first one, concatenated along `axis`."""
    if axis:
        order = [*range(1, axis + 1), 0, *range(axis + 1, rank + 1)]
        stack = editor.add("Transpose", stack, perm=order)
    sizes = editor.add("Concat", editor.add("Shape", stack), editor.constant([-1]), axis=0)
    positions = [*range(axis), rank + 1, *range(axis + 2, rank + 1)]
    return editor.add("Reshape", stack, editor.add("Gather", sizes, editor.constant(positions)))


def _declare_batch(
    model: ir.Model, input_axes: Mapping[str, int], output_axes: Sequence[int | None]
) -> None:
    graph = model.graph
    ports = {x: input_axes.get(name_of(x)) for x in graph.inputs} | dict(
        zip(graph.outputs, output_axes)
    )
    sizes = {
        (dims_of(x) or [None])[input_axes[name_of(x)]] for x in graph.inputs if x.name in input_axes
    }
    for value in all_values(graph):
        if value not in ports and value.producer() is not None and not value.is_graph_output():
            value.shape = None
    for value, axis in ports.items():
        if axis is not None and (dims := dims_of(value)):
            # An axis that the batch was merged into is some multiple of it.
            dims[axis] = "batch" if dims[axis] in sizes or not isinstance(dims[axis], int) else None
            value.shape = ir.Shape(dims)
