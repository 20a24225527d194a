"""If, Loop, Scan and Gradient. Bodies run on the tape, so gradients reach outer values too."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_io.errors import ModelError
from onnx_io.operators.casts import dtype_of, on_host
from onnx_io.table import Node, is_constant, number, reads
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.ops.axes import filled, moved_axis, resized


def _holds(condition: Tensor) -> bool:
    """The condition's value. Graph mode assumes it, and checks on every replay that it is right."""
    if is_constant(condition):
        return bool(condition)
    # A plan holds only while each host call returns the shape that it did when traced.
    return on_host(lambda value: np.zeros(1 + bool(value)), condition).size == 2


@reads("If")
def read_if(node: Node, condition: Tensor) -> Any:
    return node["then_branch" if _holds(condition) else "else_branch"]()


@reads("Loop")
def read_loop(
    node: Node, trips: Tensor | None = None, condition: Tensor | None = None, *carried: Any
) -> Sequence[Any]:
    going_on = Tensor(True) if condition is None else condition
    count, rows = len(carried), []
    for turn in itertools.count() if trips is None else range(number(trips)):
        if not _holds(going_on):
            break
        going_on, *results = node["body"](Tensor(np.int64(turn)), going_on, *carried)
        carried = tuple(results[:count])
        rows.append(results[count:])
    return (*carried, *_stacked(node, rows, 1 + count))


def _stacked(node: Node, rows: Sequence[Sequence[Tensor]], first: int) -> list[Tensor]:
    """The body's outputs from `first` on, with a leading axis for the turns."""
    if rows:
        return [ag.stack(column) for column in zip(*rows)]
    return [
        Tensor(np.zeros([0, *[dim.dim_value for dim in kind.shape.dim]]), dtype_of(kind.elem_type))
        for kind in [declared.tensor_type for declared in node["body"].output_types[first:]]
    ]


def _scan(
    node: Node, states: Sequence[Tensor], sequences: Sequence[Tensor], backwards: Sequence[int]
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """The last states and the stacked outputs, for `sequences` with time as their first axis."""
    if len({len(x) for x in sequences}) != 1:
        raise ModelError(f"It needs equal lengths, but got {[len(x) for x in sequences]}.")
    # One Split has one gradient, where indexing would pad each turn's to the full length.
    pieces = [x.split([1] * len(x)) if len(x) else () for x in sequences]
    count, rows = len(states), []
    for turn in zip(*[p[::-1] if back else p for p, back in zip(pieces, backwards)]):
        results = node["body"](*states, *[piece.squeeze(0) for piece in turn])
        states = results[:count]
        rows.append(results[count:])
    return states, _stacked(node, rows, count)


@reads("Scan", since=9)
def read_scan(node: Node, *inputs: Tensor) -> Sequence[Tensor]:
    def each(name: str) -> Any:
        return node[f"scan_{name}"] or itertools.repeat(0)

    first = len(inputs) - node["num_scan_inputs"]
    sequences = [moved_axis(x, axis, 0) for x, axis in zip(inputs[first:], each("input_axes"))]
    states, outputs = _scan(node, inputs[:first], sequences, each("input_directions"))
    outputs = [y[::-1] if back else y for y, back in zip(outputs, each("output_directions"))]
    return (*states, *[moved_axis(y, 0, axis) for y, axis in zip(outputs, each("output_axes"))])


@reads("Scan", since=8)
def read_batched_scan(node: Node, lengths: Tensor | None, *inputs: Tensor) -> Sequence[Tensor]:
    """Opset 8 scans each sample of a batch up to its own length, and pads the outputs."""
    first = len(inputs) - node["num_scan_inputs"]
    batch, longest = inputs[first].shape[:2]
    backwards = node["directions"] or [0] * len(inputs)
    samples = []
    for i, length in enumerate([longest] * batch if lengths is None else lengths.tolist()):
        sequences = [x[i, :length] for x in inputs[first:]]
        states, outputs = _scan(node, [x[i] for x in inputs[:first]], sequences, backwards)
        samples.append([*states, *[resized(y, 0, longest) for y in outputs]])
    return [ag.stack(column) for column in zip(*samples)]


@reads("Gradient", domain="ai.onnx.preview.training")
def read_gradient(node: Node, *inputs: Tensor) -> Sequence[Tensor]:
    """The gradient of the value named `y`, at the given values of those named in `xs` and `zs`."""
    count, nested = len(node["xs"]), ag.is_grad_enabled()
    with ag.enable_grad():
        xs = [
            ag.identity(x) if x.requires_grad else Tensor(x, requires_grad=True)
            for x in inputs[:count]
        ]
        (y,) = node["body"](*xs, *inputs[count:])
        found = ag.grad(y.sum(), xs, create_graph=nested, allow_unused=True)
    return [
        filled(0, x, x.shape) if gradient is None else gradient for x, gradient in zip(xs, found)
    ]
