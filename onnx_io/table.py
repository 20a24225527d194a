"""The one table between our operators and ONNX's, read in both directions.

A `Mapping` row serves import and export. An operator that differs by more than names gets a
function for the direction that needs one, registered with `reads` or `writes`, and its row is then
added for the other direction alone. No operator has two entries for one direction and opset.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from onnx_io.builder import Builder, Writer
from singa_lite import Tensor
from singa_lite.autograd import Operator
from singa_lite.core.context import context


@dataclass(frozen=True, slots=True)
class Node:
    """What a reader is told besides its inputs. `node["axis"]` is an attribute, or None.

    Omitted attributes have ONNX's defaults. A subgraph is a function of its inputs.
    """

    op_type: str
    attributes: dict[str, Any]
    opset: int
    wanted: tuple[bool, ...]
    """For each output, whether anything reads it. Trailing ones that are not may be left out."""
    training: bool | None = None
    """For Dropout and BatchNormalization, the model's mode. None leaves it to the file."""
    maskable: bool = False
    """Whether a Where may throw away part of its result. See `operators/singularities.py`."""

    @property
    def output_count(self) -> int:
        return len(self.wanted)

    def __getitem__(self, name: str) -> Any:
        return self.attributes.get(name)


Reader = Callable[..., Any]
"""(node, *inputs) to a Tensor, or a tuple of outputs. An omitted input is None, as is an empty
optional, and a sequence is a list. NotImplementedError passes the node on to its function body or
to another runtime."""

READERS: dict[str, dict[int, Reader]] = defaultdict(dict)
WRITERS: dict[type[Operator], dict[int, Writer]] = defaultdict(dict)
Entry = Callable[..., Any]
"""A reader or a writer."""
Function = TypeVar("Function", bound=Entry)


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def reads(*op_types: str, domain: str = "", since: int = 1) -> Callable[[Function], Function]:
    """Decorate the library's own reader of `op_types`, from opset `since` on."""

    def register(reader: Function) -> Function:
        for op_type in op_types:
            name = qualified(domain, op_type)
            _enter(READERS[name], since, reader, f"reader of {name}")
        return reader

    return register


def writes(*operators: type[Operator], since: int = 1) -> Callable[[Function], Function]:
    """Decorate the writer of `operators`, from opset `since` on."""

    def register(writer: Function) -> Function:
        for operator in operators:
            _enter(WRITERS[operator], since, writer, f"writer of {operator.__name__}")
        return writer

    return register


def _enter(versions: dict[int, Entry], since: int, function: Entry, subject: str) -> None:
    if since in versions:  # Otherwise the order of imports would decide between the two.
        raise ValueError(f"The table already has a {subject} from opset {since}.")
    versions[since] = function


def register_operator(
    *op_types: str, domain: str = "", since: int = 1
) -> Callable[[Function], Function]:
    """Decorate `reader(node, *inputs)` to have it evaluate `op_types`, from opset `since` on.

    It takes and returns Tensors, so whatever it computes with our operators has a gradient. It
    replaces a reader that was registered from the same opset, ours included.
    """

    def register(reader: Function) -> Function:
        def users_reader(node: Node, *inputs: object) -> object:
            context.interpreter.enter_users_code()  # Graph mode must run it on every call.
            return reader(node, *inputs)

        for op_type in op_types:
            READERS[qualified(domain, op_type)][since] = users_reader
        return reader

    return register


@dataclass(frozen=True)
class Mapping:
    """From opset `since`, `operator` is `op_type`, and its fields are the attributes so named.

    `renamed` gives the attribute for a field named otherwise, and `as_inputs` the position of one
    that ONNX passes as an input.
    """

    operator: type[Operator]
    op_type: str
    since: int = 1
    renamed: dict[str, str] = field(default_factory=dict)
    as_inputs: dict[str, int] = field(default_factory=dict)

    @property
    def fields(self) -> list[str]:
        operator: Any = self.operator
        has_fields = dataclasses.is_dataclass(operator)
        return [f.name for f in dataclasses.fields(operator)] if has_fields else []

    def read(self, node: Node, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        settings = {name: node[self.renamed.get(name, name)] for name in self.fields}
        for name, position in self.as_inputs.items():
            settings[name] = setting(inputs[position]) if position < len(inputs) else None
        tensors = [x for i, x in enumerate(inputs) if i not in self.as_inputs.values()]
        given = {name: value for name, value in settings.items() if value is not None}
        return self.operator(**given).apply(*tensors)

    def write(self, builder: Builder, op: Operator, *inputs: str) -> Sequence[str]:
        names, attributes = list(inputs), {}
        for name in self.fields:
            value = getattr(op, name)
            if name in self.as_inputs:
                names += [""] * (self.as_inputs[name] + 1 - len(names))
                names[self.as_inputs[name]] = builder.setting(value)
            else:
                attributes[self.renamed.get(name, name)] = value
        return builder.nodes(self.op_type, *names, count=len(builder.outputs), **attributes)


def add(*rows: Mapping) -> None:
    add_readers(*rows)
    add_writers(*rows)


def add_readers(*rows: Mapping) -> None:
    for row in rows:
        reads(row.op_type, since=row.since)(row.read)


def add_writers(*rows: Mapping) -> None:
    for row in rows:
        writes(row.operator, since=row.since)(row.write)


def setting(x: Tensor | None) -> Any:
    """An input's value as an operator's field: a number, a tuple, or None if it was omitted."""
    if x is None:
        return None
    return integers(x) if x.ndim == 1 else number(x) if x.ndim == 0 else tuple(x.tolist())


def number(x: Tensor | None, default: Any = None) -> Any:
    """The one element of an input that ONNX treats as a scalar, whatever its rank."""
    if x is None:
        return default
    return integers(x)[0] if x.size == 1 else x.item()  # `item` words the error.


def integers(x: Tensor | None) -> Any:
    """An input that ONNX treats as a list of sizes or axes, which exporters also write as 0-d.

    In graph mode and while exporting, those that were computed from varying sizes are Sizes.
    """
    return None if x is None else context.interpreter.integers(x)


def is_constant(x: Tensor) -> bool:
    """Whether reading x's value would cost neither a gradient nor graph mode."""
    return not x.requires_grad and isinstance(x.array, np.ndarray)
