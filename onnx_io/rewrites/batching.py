"""Making a file that was exported at batch size one take any batch."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnx_io.errors import InputError
from onnx_io.files.contents import Contents
from onnx_io.interpreter.inputs import Inputs
from onnx_io.protos.graphs import refill, rename
from onnx_io.rewrites.rebatching import Editor, Evaluate, with_free_batch
from singa_lite import Tensor
from singa_lite.backend import NumpyArray
from singa_lite.dtypes import is_float
from singa_lite.errors import SingaError

_PROBE = 3


def batched_inputs(inputs: Inputs, values: Mapping[str, Any]) -> tuple[str, ...]:
    """The inputs that hold a batch, if the file declares a single sample for any of them."""
    leading = {
        name: (dims[0], x.shape[0])
        for name, x in values.items()
        if isinstance(x, Tensor) and (dims := inputs.dims[name])
    }
    # While exporting, a size of 1 may stand for any.
    sizes = {int(n) for want, n in leading.values() if want == 1 and (type(n) is not int or n != 1)}
    if len(sizes) > 1:
        given = {name: int(n) for name, (want, n) in leading.items() if want == 1}
        raise InputError(f"The inputs need one batch size, but got {given}.")
    return tuple(
        name
        for name, (want, n) in leading.items()
        if n in sizes
        and (want == 1 or not isinstance(want, int))
        and (n != 1 or type(n) is not int)
    )


def for_any_batch(
    contents: Contents,
    inputs: Inputs,
    values: Mapping[str, Tensor],
    batched: Collection[str],
    evaluate: Evaluate,
) -> Contents:
    """A graph that gives for a batch what this one gives for each sample, stacked.

    It has rewritten shapes if a random batch confirms them, and otherwise loops over the samples.
    """
    rng = np.random.default_rng(0)
    shapes = {name: x.held.shape for name, x in values.items()}
    shapes |= {name: (_PROBE, *shapes[name][1:]) for name in batched}
    batch = {name: inputs.example(name, shape, rng) for name, shape in shapes.items()}
    together = {name: Tensor(x) for name, x in batch.items()}
    samples = [together | {n: Tensor(batch[n][i : i + 1]) for n in batched} for i in range(_PROBE)]
    apart = list(zip(*[evaluate(contents, sample) for sample in samples]))
    with suppress(SingaError):
        dims = [dim for name in values for dim in inputs.dims[name] or [None]]
        is_fixed = all(isinstance(dim, int) for dim in dims)
        candidate = with_free_batch(contents, samples[0], together, evaluate, is_fixed)
        if axes := _confirmed_axes(evaluate(candidate, together), apart):
            return _declared_batched(candidate, batched, axes)
    firsts = [ys[0] for ys in apart]
    axes = [0 if y.shape[:1] == (1,) else None for y in firsts]
    return _declared_batched(_sample_by_sample(contents, batched, firsts), batched, axes)


def _confirmed_axes(
    together: Sequence[NumpyArray], apart: Sequence[Sequence[NumpyArray]]
) -> list[int | None]:
    """The batch axis of each output, or nothing unless all agree with the samples run apart.

    Outputs that are the same for every sample would hide a rewrite that mixes samples up.
    """
    axes, tells_samples_apart = list[int | None](), False
    for got, samples in zip(together, apart):
        axis = next((a for a, (m, n) in enumerate(zip(got.shape, samples[0].shape)) if m != n), 0)
        one = (*got.shape[:axis], 1, *got.shape[axis + 1 :])
        if any(y.shape != one for y in samples) or got.shape[axis : axis + 1] != (len(samples),):
            return []
        want = np.concatenate(samples, axis)
        if is_float(want.dtype) and want.size:
            want, got = np.nan_to_num(want.astype(float)), np.nan_to_num(got.astype(float))
            noise, spread = 2e-5 * np.abs(want).max(), np.ptp(want, axis=axis).max()
            tells_samples_apart |= spread > 100 * noise
            if np.abs(got - want).max() > noise:
                return []
        elif not np.array_equal(got, want):
            return []
        axes.append(axis)
    return axes if tells_samples_apart else []


def _sample_by_sample(
    contents: Contents, batched: Collection[str], examples: Sequence[NumpyArray]
) -> Contents:
    """The graph as the body of a Loop, in operators that every opset spells alike.

    `examples` are its outputs for one sample.
    """
    editor = Editor(contents)
    graph, names, add = editor.graph, editor.names, editor.add
    outputs = [value.name for value in graph.output]
    body = onnx.GraphProto(name="one_sample", node=graph.node)
    made = {name for node in graph.node for name in node.output}
    inner = {name: names.claim(f"{name}_sample") for name in (*batched, *made & set(outputs))}
    rename(body, inner)

    # Before opset 11, a Loop must carry at least one value.
    types = {"index": TensorProto.INT64, "going": TensorProto.BOOL, "carried": TensorProto.INT64}
    for stem, element in types.items():
        body.input.append(helper.make_tensor_value_info(names.claim(f"batch_{stem}"), element, []))
    index, going, carried = (value.name for value in body.input)
    zero, position = editor.integers(0), add("Reshape", index, editor.integers([1]))
    editor.nodes += [helper.make_node("Gather", [x, position], [inner[x]]) for x in batched]
    editor.nodes += body.node
    results = [add("Identity", going), add("Identity", carried)] + [
        add("Gather", inner.get(name, name), zero)
        if y.shape[:1] == (1,)
        else add("Identity", inner.get(name, name))
        for name, y in zip(outputs, examples)
    ]
    refill(body.node, editor.nodes)
    elements = [helper.np_dtype_to_tensor_dtype(y.dtype) for y in examples]
    for name, element in zip(results, [types["going"], types["carried"], *elements]):
        body.output.append(helper.make_tensor_value_info(name, element, None))

    editor.nodes = []
    count = add("Gather", add("Shape", next(iter(batched))), zero)
    for value in graph.output:
        value.name = value.name if value.name in made else names.claim(value.name)
    stacked = [names.claim("batch_unused"), *[value.name for value in graph.output]]
    loop = helper.make_node("Loop", [count, "", zero], stacked, body=body)
    refill(graph.node, [*editor.nodes, loop])
    return editor.contents


def _declared_batched(
    contents: Contents, batched: Collection[str], axes: Sequence[int | None]
) -> Contents:
    """`axes` holds each output's batch axis, or None where the samples are stacked on a new one."""
    graph = contents.proto.graph
    del graph.value_info[:]
    inputs = [(value, 0) for value in graph.input if value.name in batched]
    for value, axis in (*inputs, *zip(graph.output, axes)):
        if value.type.tensor_type.HasField("shape"):
            dims = value.type.tensor_type.shape.dim
            before, after = ([], dims[:]) if axis is None else (dims[:axis], dims[axis + 1 :])
            refill(dims, [*before, onnx.TensorShapeProto.Dimension(dim_param="batch"), *after])
    return contents
