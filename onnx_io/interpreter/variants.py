"""Evaluating a file's graph, and the variants of it that calls turn out to need."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from onnx_io.errors import InputError
from onnx_io.files.contents import Contents
from onnx_io.files.conversion import LeftOut, from_outline, left_out_of_outline, outline
from onnx_io.interpreter.graph import Interpreter
from onnx_io.interpreter.inputs import Inputs
from onnx_io.interpreter.linked import Observer
from onnx_io.rewrites.batching import batched_inputs, for_any_batch
from onnx_io.rewrites.cutting import cut
from singa_lite import Tensor, autograd
from singa_lite.backend import NumpyArray
from singa_lite.core.tracer import untraced


class Runner:
    """Its slots keep graph mode from walking all this on every call.

    `model` may lack the values of weights, since every call brings the current ones.
    """

    __slots__ = ("_variants", "inputs", "model", "program")

    def __init__(self, model: ir.Model) -> None:
        self.model, self.program = model, Interpreter(model)
        self.inputs = Inputs(model.graph, self.program.inputs)
        self._variants: dict[object, Runner] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (outline(self.model), left_out_of_outline(self.model))

    def ending_at(self, outputs: Sequence[str]) -> "Runner":
        key = ("cut", *outputs)
        if key not in self._variants:
            cut(model := self.model.clone(), outputs)
            self._variants[key] = Runner(model)
        return self._variants[key]

    def fitting(self, values: Mapping[str, Any], states: Mapping[str, Tensor]) -> "Runner":
        """This runner, or one for any batch if `values` hold more samples than the file takes."""
        batched = batched_inputs(self.inputs, values)
        if not batched:
            return self

        def evaluate(
            contents: Contents, values: Mapping[str, Tensor], observe: Observer | None = None
        ) -> list[NumpyArray]:
            runner = Runner(contents.to_ir())
            outputs = runner.run({**states, **values}, observe=observe)
            return [y.numpy() for y in _only_tensors(outputs)]

        if (key := ("batch", *batched)) not in self._variants:
            _only_tensors(values.values())
            with untraced(), autograd.no_grad():
                contents = for_any_batch(
                    Contents.from_ir(self.model), self.inputs, values, batched, evaluate
                )
            self._variants[key] = Runner(contents.to_ir())
        return self._variants[key]

    def run(
        self,
        values: Mapping[str, Any],
        training: Collection[str] | None = (),
        observe: Observer | None = None,
    ) -> tuple[Any, ...]:
        """The outputs, given the inputs and the weights by name. The rest is as for `program`."""
        converted = {name: self.inputs.converted(name, x) for name, x in values.items()}
        return self.program.run(converted, observe, training)


def _restored(proto: onnx.ModelProto, left_out: LeftOut) -> Runner:
    return Runner(from_outline(proto, left_out))


def _only_tensors(values: Collection[Any]) -> Collection[Tensor]:
    if not all(isinstance(x, Tensor) for x in values):
        raise InputError(
            "The file takes one sample, and has inputs or outputs that are no tensors, so it "
            "cannot be given a batch. Call it on one sample at a time."
        )
    return values


@dataclass(frozen=True, repr=False)
class ImportedGraph(autograd.Composite):
    """A whole file as one operator on the values `names`, so that export can copy its nodes."""

    runner: Runner
    names: tuple[str, ...]

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        return self.runner.run(dict(zip(self.names, values)))
