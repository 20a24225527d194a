"""Running a function once, and writing down each operator that it calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_io.errors import ExportError
from onnx_io.exporting.builder import Builder
from singa_lite import Tensor, autograd
from singa_lite.autograd.modes import Apply, observing, switched
from singa_lite.autograd.operator import Inputs, Outputs
from singa_lite.backend import NumpyArray, Shape
from singa_lite.graph.trace import Cell


class Recorder:
    """Values are known by their arrays, which the tape's copies of a tensor share."""

    def __init__(self, opset: int, states: dict[str, Tensor]) -> None:
        self.builder = Builder(opset, self.name_of)
        self.inputs: list[str] = []
        self.names: dict[int, str] = {}
        self.arrays: list[object] = []  # Keeps each id in `names` from being reused.
        self.failures: dict[str, ExportError] = {}
        for name, state in states.items():
            state.array = state.array.view()  # type: ignore[union-attr]
            self._name(state, self.builder.initializer(name, np.asarray(state.array)))

    def add_input(self, name: str, example: NumpyArray, sizes: Sequence[int | str]) -> Tensor:
        tensor = Tensor(example)
        self.inputs.append(self._name(tensor, self.builder.declare(name, tensor.dtype, sizes)))
        return tensor

    def run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        with observing(self._observe), switched(exported_shape=self._shape_of):
            return function(*inputs)

    def name_of(self, tensor: Tensor) -> str:
        known = self.names.get(id(tensor.held))
        return known or self._name(tensor, self.builder.constant(np.asarray(tensor.array)))

    def _name(self, cell: Cell, name: str) -> str:
        self.arrays.append(cell.held)
        self.names[id(cell.held)] = name
        return name

    def _shape_of(self, tensor: Tensor) -> Shape:
        if id(tensor.held) not in self.names:
            return tensor.held.shape
        frozen = Tensor.wrap(tensor.held)
        fixed = self.builder.sizes(self.name_of(tensor))
        return tuple(
            n if known is not None else autograd.Size(n, partial(_size_of, frozen, axis))
            for axis, (n, known) in enumerate(zip(tensor.held.shape, fixed))
        )

    def _observe(self, apply: Apply, op: autograd.Operator, inputs: Inputs) -> Outputs:
        composite = isinstance(op, autograd.Composite)
        outputs = apply(op, inputs)
        written = self._write(op, inputs, outputs, composite)
        if written is None:
            return outputs
        results = []
        for position, (y, name) in enumerate(zip(outputs, written)):
            # An operator may return its input's array, which has a name already.
            fresh = Tensor.wrap(np.asarray(y.held).view(), y.edge)
            if y.creator and not composite:
                y.creator.outputs[position] = fresh.held
            self.builder.declare(self._name(fresh, name), y.dtype, self._sizes(op, name, y))
            results.append(fresh)
        return tuple(results)

    def _write(
        self, op: autograd.Operator, inputs: Inputs, outputs: Outputs, has_body: bool
    ) -> Sequence[str] | None:
        builder = self.builder
        outer, builder.inputs, builder.outputs = (builder.inputs, builder.outputs), inputs, outputs
        try:
            written = builder.apply(op, *["" if x is None else self.name_of(x) for x in inputs])
            return [written] if isinstance(written, str) else written
        except ExportError as error:
            if has_body:
                return None
            # It matters only if an output turns out to depend on it.
            names = [self.builder.fresh_name("unwritable") for _ in outputs]
            self.failures |= dict.fromkeys(names, error)
            return names
        finally:
            builder.inputs, builder.outputs = outer

    def _sizes(self, op: autograd.Operator, name: str, y: Tensor) -> list[int | None]:
        inferred = self.builder.sizes(name) if name in self.builder.types else []
        fixed = [n is not None for n in inferred] if len(inferred) == y.ndim else [False] * y.ndim
        if isinstance(op, autograd.Reshape | autograd.BroadcastTo):
            fixed = [known or (type(n) is int and n > 0) for known, n in zip(fixed, op.shape)]
        return [n if known else None for n, known in zip(y.held.shape, fixed)]

    def graph(self, outputs: dict[str, Tensor]) -> onnx.GraphProto:
        """The nodes and initializers that `outputs` need."""
        builder = self.builder
        for name, y in outputs.items():
            source = self.name_of(y)
            builder.graph_nodes.append(helper.make_node("Identity", [source], [name], name))
            builder.types[name] = builder.types[source]
        needed, nodes = set(outputs), []
        for node in reversed(builder.graph_nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        for name in needed & self.failures.keys():
            raise self.failures[name]
        return helper.make_graph(
            nodes[::-1],
            "singa_lite",
            [helper.make_value_info(name, builder.types[name]) for name in self.inputs],
            [helper.make_value_info(name, builder.types[name]) for name in outputs],
            [numpy_helper.from_array(a, n) for n, a in builder.initializers.items() if n in needed],
        )


def _size_of(tensor: Tensor, axis: int) -> Tensor:
    return autograd.Gather()(autograd.ShapeOf()(tensor), axis)
