"""Running a function once, and writing down each operator that it calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np

from onnx_io.builder import Builder
from onnx_io.errors import ExportError
from onnx_io.exporting.axes import NAMELESS, Axes
from onnx_io.graphs import Dims, names_of, values_read
from onnx_io.table import WRITERS
from singa_lite import Parameter, Tensor, autograd, layer
from singa_lite.backend import Dim, Shape, Size, resolved
from singa_lite.callers import SourceLine, users_line
from singa_lite.core.context import Stacked, context, evaluating
from singa_lite.core.operator import Inputs, Outputs
from singa_lite.core.tracer import untraced


class Recorder(Stacked):
    """Values are known by their arrays, which the tape's copies of a tensor share.

    `members` are the layers and states by dotted name. If the function `differentiates`, the
    bodies of composites are recorded as well as their names, since the gradients refer to them.
    """

    exporting = keeps_all_values = True

    def __init__(
        self, opset: int, members: Mapping[str, layer.Layer | Tensor], differentiates: bool
    ) -> None:
        self.builder, self.differentiates = Builder(opset, self.name_of, WRITERS), differentiates
        self.failures: dict[str, ExportError] = {}
        """Why a value could not be written. It matters only if an output depends on it."""
        self.axes = Axes()
        self.reads: list[SourceLine] = []
        """Where values that depend on the inputs went to Python, which a file cannot follow."""
        self._names: dict[int, str] = {}
        self._arrays: list[object] = []  # Keeps each id in `_names` from being reused.
        self._paths: dict[int, str] = {}
        self._input_sizes: list[Size] = []
        self._settled: set[str] = set()
        self._from_inputs: set[str] = set()
        self._from_shapes: set[str] = set()
        self._nodes_followed = 0
        for path, member in members.items():
            if isinstance(member, Tensor):
                member.array = np.asarray(member.array).view()  # Two states may share an array.
                self._arrays.append(member.held)
            self._paths[id(member.held if isinstance(member, Tensor) else member)] = path

    def add_input(self, name: str, example: Tensor, dims: Dims) -> Tensor:
        tensor = Tensor.wrap(np.asarray(example.array).view())
        tensor.requires_grad = example.requires_grad
        self._settle(tensor, self.builder.names.claim(name), dims)
        self._from_inputs.add(name)
        self._input_sizes = list(self.axes.by_name.values())
        return tensor

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self.axes, as_exported(), self:
            yield

    def name_of(self, tensor: Tensor) -> str:
        if known := self._names.get(id(tensor.held)):
            return known
        if (recomputed := self.axes.recomputed(tensor)) is not None:
            return self._settle(tensor, self.name_of(recomputed), [])
        builder, array = self.builder, np.asarray(tensor.array)
        if path := self._paths.get(id(tensor.held)):
            name = builder.initializer(path, array, _role_of(tensor))
        elif isinstance(tensor, Parameter):
            stem = tensor.name or "parameter"
            path = f"{builder.scope}.{stem}" if builder.scope else stem
            name = builder.initializer(path, array, _role_of(tensor))
        else:
            name = builder.constant(array)
        return self._settle(tensor, name, list(array.shape))

    def _settle(self, tensor: Tensor, name: str, dims: Dims) -> str:
        """Tie the tensor's array to `name`, and give each of its varying axes a Size."""
        self._arrays.append(tensor.held)
        self._names[id(tensor.held)] = name
        if name not in self._settled:
            self._settled.add(name)
            named = [self._axis(tensor, axis, dim) for axis, dim in enumerate(dims)]
            self.builder.declare(name, tensor.dtype, named)
        return name

    def _axis(self, tensor: Tensor, axis: int, dim: int | str | None) -> int | str:
        n = tensor.held.shape[axis]
        if isinstance(dim, int):
            return n
        known = self.axes.by_name
        if dim is None or (dim in known and self.axes[known[dim]] != n):
            dim = f"{NAMELESS}{len(known)}"
        if dim not in known:
            self.axes.add(dim, n, partial(_size_of, Tensor.wrap(tensor.held), axis))
        return dim

    def shape(self, tensor: Tensor) -> Shape:
        if (name := self._names.get(id(tensor.held))) is None:
            return tensor.held.shape
        sizes, dims = self.axes.by_name, self.builder.dims(name)
        return cast(Shape, tuple(n if isinstance(n, int) else sizes[n or ""] for n in dims))

    def length(self, tensor: Tensor) -> int:
        if isinstance(size := self.shape(tensor)[0], Size):
            self.axes.given_to_len.add(size)
        return int(size)

    def integers(self, tensor: Tensor) -> Shape:
        values = tuple(tensor.numpy().ravel().tolist())
        if tensor.dtype != np.int64 or self._names.get(id(tensor.held)) not in self._from_shapes:
            return values
        element = tensor.flatten().__getitem__
        sizes = [self.axes.computed(n, partial(element, i)) for i, n in enumerate(values)]
        return cast(Shape, tuple(sizes))

    def notice_read(self, tensor: Tensor) -> None:
        nodes = self.builder.graph_nodes
        for node in nodes[self._nodes_followed :]:
            if node.op_type == "Shape":
                self._from_shapes.update(names_of(node.outputs))
                continue
            for dependents in self._from_inputs, self._from_shapes:
                if not dependents.isdisjoint(names_of(values_read(node))):
                    dependents.update(names_of(node.outputs))
        self._nodes_followed = len(nodes)
        name = self._names.get(id(tensor.held))
        if name in self.failures:
            raise self.failures[name]
        if name in self._from_inputs:
            self.reads.append(users_line())

    def apply(self, op: autograd.Operator, inputs: Inputs) -> Outputs:
        apply = self.outer.apply
        if isinstance(op, autograd.Reshape) and (x := inputs[0]) is not None:
            varying = [n for n in cast(Sequence[Dim], x.shape) if isinstance(n, Size)]
            candidates = [*varying[:1], *self._input_sizes] if varying else []
            op = self.axes.with_length_restored(op, candidates)
        if not isinstance(op, autograd.Composite):
            outputs = apply(op, inputs)
            return self._named(op, inputs, outputs, self._write_or_defer(op, inputs, outputs))
        if not self.builder.writer_of(op):
            return apply(op, inputs)
        if self.differentiates:
            outputs = apply(op, inputs)
        else:
            with as_exported():
                outputs = resolved(op).run(inputs)
        try:
            written = self._write(op, inputs, outputs)
        except ExportError:
            written = None
        if written is None:
            return outputs if self.differentiates else apply(op, inputs)
        return self._named(op, inputs, outputs, written)

    def _write(self, op: autograd.Operator, inputs: Inputs, outputs: Outputs) -> list[str] | None:
        builder = self.builder
        outer, builder.inputs, builder.outputs = (builder.inputs, builder.outputs), inputs, outputs
        builder.scope = self._paths.get(id(context.layer), builder.scope if context.layer else "")
        try:
            written = builder.apply(op, *["" if x is None else self.name_of(x) for x in inputs])
        finally:
            builder.inputs, builder.outputs = outer
        return written if written is None else [written] if isinstance(written, str) else [*written]

    def _write_or_defer(self, op: autograd.Operator, inputs: Inputs, outputs: Outputs) -> list[str]:
        try:
            written = self._write(op, inputs, outputs) or []
            if len(written) < len(outputs):
                raise ExportError(f"The ONNX form of {op!r} must name its {len(outputs)} outputs.")
        except ExportError as error:
            written = [self.builder.names.claim("unwritable") for _ in outputs]
            self.failures |= dict.fromkeys(written, error)
        return written

    def _named(
        self, op: autograd.Operator, inputs: Inputs, outputs: Outputs, names: Sequence[str]
    ) -> Outputs:
        # An output that has no gradient, such as an index, is on the tape only through its call.
        call = next((y.creator for y in outputs if y.creator and y.creator.op is op), None)
        results = []
        for position, (y, name) in enumerate(zip(outputs, names)):
            # An operator may return its input's array, which has a name already.
            fresh = Tensor.wrap(np.asarray(y.held).view(), y.edge)
            if call is not None:
                call.outputs[position] = fresh.held
            dims = self.builder.dims(name)
            dims = dims if len(dims) == y.ndim else [None] * y.ndim
            stated = zip(dims, self.axes.stated_dims(op, inputs) or dims)
            self._settle(fresh, name, [a if isinstance(a, int) else b or a for a, b in stated])
            results.append(fresh)
        return tuple(results)


class _Inference(Stacked):
    exporting, sees_parts = True, False


@contextmanager
def as_exported() -> Iterator[None]:
    """A context that computes as an export does, in inference mode, and records nothing."""
    with untraced(), _Inference(), evaluating():
        yield


def _role_of(tensor: Tensor) -> str | None:
    """A frozen parameter gets no record, since whoever imports the file may want to train it."""
    if not isinstance(tensor, Parameter):
        return "constant"
    return "weight" if tensor.requires_grad else None


def _size_of(tensor: Tensor, axis: int) -> Tensor:
    return autograd.Gather()(autograd.ShapeOf()(tensor), axis)
