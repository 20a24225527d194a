"""Evaluating a list of nodes: a graph, a subgraph or a function's body."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from onnx_io.errors import ModelError
from onnx_io.files.stored import decoded, stored_tensors
from onnx_io.interpreter.quantized import Barrier
from onnx_io.limits import check_size
from onnx_io.table import Node, Reader
from singa_lite import Tensor
from singa_lite.backend import NumpyArray
from singa_lite.errors import SingaError

Values = dict[str, Any]
Observer = Callable[[onnx.NodeProto, Values], object]
"""Called with each node of the main graph, and its outputs by name."""

# What Python, NumPy and onnx raise when a node's attributes or inputs make no sense.
_NONSENSE = (
    ArithmeticError, AttributeError, LookupError, TypeError, ValueError,
    onnx.checker.ValidationError, onnx.shape_inference.InferenceError,
)  # fmt: skip
SWITCHED = frozenset({"BatchNormalization", "Dropout"})
"""The operators that behave differently in training."""


def describe(node: onnx.NodeProto) -> str:
    """A node for a message. Escaping keeps text from the file from steering a terminal."""
    kind = repr(node.op_type)[1:-1]
    if node.name:
        return f"{kind} node {node.name!r}"
    return f"the {kind} node that makes {next(filter(None, node.output), '')!r}"


@contextmanager
def distrusting(node: onnx.NodeProto) -> Iterator[None]:
    """Blame the node for errors that are not ours, since nobody has vetted what it holds."""
    try:
        yield
    except SingaError:
        raise
    except MemoryError as error:
        raise ModelError(f"In {describe(node)}: there is not enough memory. {error}") from error
    except _NONSENSE as error:
        raise ModelError(
            f"In {describe(node)}: its inputs or attributes are not valid. {error}"
        ) from error


@dataclass(slots=True)
class Stored:
    """An initializer or a Constant. The caller may replace it under `key`."""

    key: str | None
    proto: onnx.TensorProto
    array: NumpyArray | None = None

    def tensor(self) -> Tensor:
        """A new Tensor on every run, which is what lets graph mode fold it."""
        if self.array is None:
            self.array = decoded(self.proto, self.key or self.proto.name)
        return Tensor.wrap(self.array)


@dataclass(slots=True)
class Run:
    """What one evaluation shares with all its subgraphs."""

    replacements: Mapping[Any, Any] = field(default_factory=dict)
    training: Collection[str] | None = None
    barrier: Barrier | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """One node. `readers` are the ways to evaluate it, best first."""

    source: onnx.NodeProto
    node: Node
    readers: Sequence[Reader | Block]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    subgraphs: dict[str, Block]
    last_uses: tuple[str, ...]
    quantized: bool
    integer_positions: tuple[int, ...]

    def evaluate(self, known: Values, run: Run) -> Values:
        inputs = [known[name] if name else None for name in self.inputs]
        with distrusting(self.source):
            try:
                outputs = self._checked(inputs, known, run)
            except SingaError as error:
                error.args = (f"In {describe(self.source)}: {error}",)
                raise
        if self.quantized and run.barrier:
            outputs = run.barrier.block(describe(self.source), inputs, outputs)
        return {name: y for name, y in zip(self.outputs, outputs) if name}

    def _checked(self, inputs: list[Any], known: Values, run: Run) -> Sequence[Any]:
        for i in self.integer_positions:
            if i < len(inputs) and (x := inputs[i]) is not None and x.dtype.kind not in "iu":
                raise ModelError(f"The input {self.inputs[i]!r} needs integers, not {x.dtype}.")
        outputs = self._read(self._node_for(known, run), inputs, run)
        if any(self.node.wanted[len(outputs) :]):
            raise ModelError(f"It lists {len(self.outputs)} outputs, but has {len(outputs)}.")
        for y in outputs:
            if isinstance(y, Tensor):  # A kernel that was compiled earlier calls no primitive.
                check_size(y.held.shape, y.dtype)
        return outputs

    def _node_for(self, known: Values, run: Run) -> Node:
        node = self.node
        if self.subgraphs:
            bound = {
                role: Subgraph(b, node[role], known, run) for role, b in self.subgraphs.items()
            }
            return replace(node, attributes=node.attributes | bound)
        if run.training is not None and node.op_type in SWITCHED:
            return replace(node, training=node.op_type in run.training)
        return node

    def _read(self, node: Node, inputs: list[Any], run: Run) -> Sequence[Any]:
        refusal = None
        for reader in self.readers:
            if isinstance(reader, Block):
                return reader.call(inputs, run)
            try:
                result = reader(node, *inputs)
            except NotImplementedError as error:
                refusal = error
            else:
                return (result,) if isinstance(result, Tensor) else result
        raise ModelError(f"This use of the operator is not supported. {refusal}")


@dataclass(frozen=True, slots=True)
class Block:
    """`captured` names the values that it reads from the graphs around it."""

    inputs: tuple[str, ...]
    captured: tuple[str, ...]
    stored: dict[str, Stored]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    node_count: int
    depth: int

    def call(self, inputs: Sequence[Any], run: Run) -> tuple[Any, ...]:
        """Evaluate it as a function. Inputs that are left off count as omitted."""
        if len(inputs) > len(self.inputs):
            raise ModelError(f"It takes {len(self.inputs)} inputs, but got {len(inputs)}.")
        return self.evaluate(dict.fromkeys(self.inputs) | dict(zip(self.inputs, inputs)), run)

    def evaluate(self, known: Values, run: Run, observe: Observer | None = None) -> tuple[Any, ...]:
        """The outputs. `known` holds the inputs and captured values, and is used up."""
        for name, stored in self.stored.items():
            replacement = run.replacements.get(stored.key)
            known[name] = stored.tensor() if replacement is None else replacement
        for step in self.steps:
            made = step.evaluate(known, run)
            known |= made
            if observe:
                observe(step.source, made)
            for name in step.last_uses:
                known.pop(name, None)
        return tuple(known[name] for name in self.outputs)


@dataclass(frozen=True, slots=True)
class Subgraph:
    """A block, together with the values around it."""

    block: Block
    source: onnx.GraphProto
    outer: Values
    run: Run

    @property
    def output_types(self) -> list[onnx.TypeProto]:
        return [value.type for value in self.source.output]

    @property
    def borrowed(self) -> Values:
        """What `source` lacks to run alone: outer values, and stored ones that were replaced."""
        stored, given = stored_tensors(self.source), self.run.replacements
        outer = {name: self.outer[name] for name in self.block.captured}
        return outer | {name: given[name] for name in stored if name in given}

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        names = self.block.inputs
        if len(inputs) != len(names):
            raise ModelError(f"Its subgraph takes {len(names)} inputs, but got {len(inputs)}.")
        known = {name: self.outer[name] for name in self.block.captured}
        return self.block.evaluate(known | dict(zip(names, inputs)), self.run)
