"""What is exported: a layer or a function, seen as flat lists of tensors in and out."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnx_io.errors import ExportError
from onnx_io.exporting.recorder import as_exported
from onnx_io.interpreter.variants import ImportedGraph, Runner
from singa_lite import Parameter, Tensor, autograd, layer
from singa_lite.backend import NumpyArray
from singa_lite.core.context import Apply, observing, switched
from singa_lite.core.operator import Inputs, Outputs
from singa_lite.ops.random import generator
from singa_lite.transforms.jit import trees


class Function:
    """`net` with its example arguments. A first call creates missing parameters, and finds out:

    - `differentiates`: whether it takes gradients.
    - `imported`: the imported files that it runs.
    - `input_names` and `output_names`: from keywords, dicts and those files, or else None.
    - `declared`: how such a file declares each input that goes straight into it, by position.
    """

    def __init__(self, net: Callable[..., Any], inputs: Any) -> None:
        self.net = net
        given = [inputs] if isinstance(inputs, Tensor | np.ndarray) else inputs
        if isinstance(given, Mapping):
            given = {key: _as_argument(value) for key, value in given.items()}
        else:
            given = list(map(_as_argument, given))
        leaves: list[Any] = []
        self._form = trees.flatten(given, leaves)
        tensors = set(map(id, leaves))
        keys = [key for key, x in _leaves(given) if id(x) in tensors]
        adapt = net.adapt if isinstance(net, layer.Layer) else autograd.as_tensor
        self.examples: list[Tensor] = list(map(adapt, leaves))
        self.differentiates = False
        self.imported: list[Runner] = []
        self._ports: dict[int, onnx.ValueInfoProto] = {}
        self._seen: list[object] = []
        with self.undone(), as_exported(), observing(self._survey):
            outputs = self._call(fresh := self._fresh(self.examples))
        if not outputs:
            raise ExportError("There is nothing to export: the function returns no Tensor.")
        self.declared = [self._ports.get(id(x.held)) for x in fresh]
        self.input_names = [key or self._port_name(x) for key, x in zip(keys, fresh)]
        self.output_names = [key or self._port_name(y) for key, y in outputs]
        self.expected = [y.numpy() for _, y in outputs]
        self._seen.clear()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with nullcontext() if self.differentiates else autograd.no_grad():
            return [y for _, y in self._call(tensors)]

    def results(self, examples: Sequence[Tensor]) -> list[NumpyArray]:
        with self.undone(), as_exported():
            return [y.numpy() for y in self(self._fresh(examples))]

    def members(self) -> dict[str, layer.Layer | Tensor]:
        """The layers and states that it uses, by dotted name."""
        roots = _roots(self.net)
        found: dict[str, layer.Layer | Tensor] = {}
        for name, root in roots.items():
            if isinstance(root, Tensor):
                found[name] = root
            else:
                alone = sum(isinstance(other, layer.Layer) for other in roots.values()) == 1
                found |= {
                    "" if alone else name: root,
                    **dict(root.walk("" if alone else f"{name}.")),
                }
        return found

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards, put back the attributes, states and gradients, and the random stream."""
        members = self.members().values()
        ready = [x for x in members if isinstance(x, layer.Layer) and x._initialized]
        attributes = [(vars(x), dict(vars(x))) for x in ready]
        tensors = [x for x in members if isinstance(x, Tensor)]
        arrays = [(cell, cell.array) for cell in (generator.state, *tensors)]
        gradients = [(x, x.grad) for x in tensors]
        try:
            with switched(layer=None):
                yield
        finally:
            for live, before in attributes:
                live.clear()
                live.update(before)
            for cell, array in arrays:
                cell.array = array
            for x, gradient in gradients:
                x.grad = gradient

    @staticmethod
    def _fresh(examples: Sequence[Tensor]) -> list[Tensor]:
        return [Tensor(x.numpy(), requires_grad=x.requires_grad) for x in examples]

    def _call(self, tensors: Sequence[Tensor]) -> list[tuple[str | None, Tensor]]:
        arguments = trees.rebuild(self._form, iter(tensors))
        result = self.net(**arguments) if isinstance(arguments, Mapping) else self.net(*arguments)
        return [(key, autograd.as_tensor(y)) for key, y in _leaves(result) if y is not None]

    def _survey(self, apply: Apply, op: autograd.Operator, inputs: Inputs) -> Outputs:
        if isinstance(op, autograd.Composite):
            outputs = apply(op, inputs)
        else:
            with switched(exported_shape=None):  # Otherwise the tape would keep every value.
                outputs = apply(op, inputs)
            for call in {y.creator for y in outputs if y.creator}:
                call.register_prehook(lambda _: setattr(self, "differentiates", True))
        if isinstance(op, ImportedGraph):
            self.imported.append(op.runner)
            graph = op.runner.contents.proto.graph
            ports = {value.name: value for value in graph.input}
            pairs = [(x, ports[name]) for x, name in zip(inputs, op.names) if name in ports]
            for x, port in (*pairs, *zip(outputs, graph.output)):
                if not isinstance(x, Tensor):
                    raise ExportError(f"{port.name!r} is no tensor, so its file only saves alone.")
                self._ports.setdefault(id(x.held), port)
                self._seen.append(x.held)
        return outputs

    def _port_name(self, x: Tensor) -> str | None:
        return self._ports[id(x.held)].name if id(x.held) in self._ports else None


def _roots(net: Callable[..., Any]) -> dict[str, layer.Layer | Tensor]:
    """The layer itself, or the layers and tensors that a function refers to by a variable."""
    found: dict[str, Any] = {"net": getattr(net, "__self__", net)}
    if isinstance(net, partial):
        found = _roots(net.func) | {f"argument_{i}": x for i, x in enumerate(net.args)}
        found |= net.keywords
    elif inspect.isfunction(function := inspect.unwrap(net)):
        variables = inspect.getclosurevars(function)
        found = {**variables.globals, **variables.nonlocals}
    return {name: x for name, x in found.items() if isinstance(x, layer.Layer | Tensor)}


def _as_argument(value: Any) -> Any:
    """A list of numbers, a NumPy scalar and a Parameter are inputs, like any array."""
    is_list = isinstance(value, list) and bool(value)
    is_numbers = is_list and all(isinstance(x, int | float) for _, x in _leaves(value))
    return (
        Tensor(value).numpy() if is_numbers or isinstance(value, np.generic | Parameter) else value
    )


def _leaves(tree: Any, key: str | None = None) -> Iterator[tuple[str | None, Any]]:
    """Each leaf, with its key if it is in a dict or a named tuple."""
    tree = tree._asdict() if hasattr(tree, "_asdict") else tree
    if isinstance(tree, Mapping):
        for name, value in tree.items():
            yield from _leaves(value, str(name))
    elif isinstance(tree, tuple | list):
        for value in tree:
            yield from _leaves(value, key)
    else:
        yield key, tree
