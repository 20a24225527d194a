"""Making a file that was exported at batch size one take any batch."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnx_io.errors import InputError
from onnx_io.importing.contents import Contents, decoded
from onnx_io.importing.flow import Flow
from onnx_io.importing.graphs import keep_only, names_in, refill, rename
from onnx_io.importing.inputs import Inputs
from onnx_io.importing.stored import stored_tensors
from singa_lite import Tensor
from singa_lite.backend import NumpyArray
from singa_lite.dtypes import is_float
from singa_lite.errors import SingaError

Evaluate = Callable[[Contents, Mapping[str, NumpyArray]], Sequence[NumpyArray]]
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
    samples = [batch | {name: batch[name][i : i + 1] for name in batched} for i in range(_PROBE)]
    results = list(zip(*[evaluate(contents, sample) for sample in samples]))
    has_axis = [ys[0].shape[:1] == (1,) for ys in results]
    for candidate in _with_free_shapes(contents) if all(has_axis) else ():
        try:
            if _confirms(evaluate(candidate, batch), results):
                return _declared_batched(candidate, batched, has_axis)
        except SingaError:
            continue
    return _declared_batched(_sample_by_sample(contents, batched, has_axis), batched, has_axis)


def _confirms(together: Sequence[NumpyArray], apart: Sequence[Sequence[NumpyArray]]) -> bool:
    """Outputs that are the same for every sample would hide a rewrite that mixes samples up."""
    tells_samples_apart = False
    for got, samples in zip(together, apart):
        if any(y.shape != (1, *got.shape[1:]) for y in samples) or len(got) != len(samples):
            return False
        want = np.concatenate(samples)
        if is_float(want.dtype) and want.size:
            want, got = np.nan_to_num(want.astype(float)), np.nan_to_num(got.astype(float))
            noise, spread = 2e-5 * np.abs(want).max(), np.ptp(want, axis=0).max()
            tells_samples_apart |= spread > 100 * noise
            if np.abs(got - want).max() > noise:
                return False
        elif not np.array_equal(got, want):
            return False
    return tells_samples_apart


def _with_free_shapes(contents: Contents) -> Iterator[Contents]:
    """Guess that the batch is a Reshape's leading axis, and then that it is its first 1."""
    varying = Flow(contents.proto).varying
    for leading in True, False:
        editor = _Editor(contents.copy())
        graph = editor.contents.proto.graph
        stored = stored_tensors(graph)
        for node in graph.node:
            data = next((name for name in node.input if name in varying), None)
            last = node.input[-1] if data and node.op_type in ("Reshape", "Resize") else ""
            sizes = decoded(stored[last], last).ravel().tolist() if last in stored else []
            if node.op_type == "Reshape" and sizes:
                node.input[1] = editor.integers(_freed(sizes, leading))
                keep_only(node.attribute, lambda attribute: attribute.name != "allowzero")
            elif node.op_type == "Resize" and len(node.input) == 4 and sizes[:1] == [1]:
                count = editor.add(
                    "Gather", editor.add("Shape", node.input[0]), editor.integers([0])
                )
                node.input[3] = editor.add("Concat", count, editor.integers(sizes[1:]), axis=0)
            elif node.op_type == "Concat" and data and not varying.issuperset(node.input):
                # A class token, say, which every sample needs a copy of.
                axis = next((a.i for a in node.attribute if a.name == "axis"), 1)
                shape = editor.add(
                    "Shape", editor.add("Gather", data, editor.integers([0]), axis=axis)
                )
                node.input[:] = [
                    x if x in varying else editor.add("Expand", x, shape) for x in node.input
                ]
            editor.nodes.append(node)
        refill(graph.node, editor.nodes)
        yield editor.contents


def _freed(target: list[int], leading: bool) -> list[int]:
    if -1 in target:
        return [0, *target[1:]] if target[0] == 1 else target
    axis = 0 if leading or 1 not in target else target.index(1)
    return [*target[:axis], -1, *target[axis + 1 :]]


class _Editor:
    def __init__(self, contents: Contents) -> None:
        self.contents, self.names = contents, names_in(contents.proto.graph)
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self.names.claim(f"batch_{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def integers(self, values: int | list[int]) -> str:
        return self.contents.store(self.names.claim("batch_constant"), np.array(values, np.int64))


def _sample_by_sample(
    contents: Contents, batched: Collection[str], has_axis: Sequence[bool]
) -> Contents:
    """The graph as the body of a Loop, in operators that every opset spells alike."""
    editor = _Editor(contents.copy())
    graph, names, add = editor.contents.proto.graph, editor.names, editor.add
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
        add("Gather", inner.get(y, y), zero) if axis else add("Identity", inner.get(y, y))
        for y, axis in zip(outputs, has_axis)
    ]
    refill(body.node, editor.nodes)
    body.output.extend(onnx.ValueInfoProto(name=name) for name in results)

    editor.nodes = []
    count = add("Gather", add("Shape", next(iter(batched))), zero)
    for value in graph.output:
        value.name = value.name if value.name in made else names.claim(value.name)
    stacked = [names.claim("batch_unused"), *[value.name for value in graph.output]]
    loop = helper.make_node("Loop", [count, "", zero], stacked, body=body)
    refill(graph.node, [*editor.nodes, loop])
    return editor.contents


def _declared_batched(
    contents: Contents, batched: Collection[str], has_axis: Sequence[bool]
) -> Contents:
    graph = contents.proto.graph
    del graph.value_info[:]
    inputs = [(value, True) for value in graph.input if value.name in batched]
    for value, replaces in (*inputs, *zip(graph.output, has_axis)):
        if value.type.tensor_type.HasField("shape"):
            dims = value.type.tensor_type.shape.dim
            refill(dims, [onnx.TensorShapeProto.Dimension(dim_param="batch"), *dims[replaces:]])
    return contents
