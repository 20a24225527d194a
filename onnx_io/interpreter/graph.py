"""An ONNX graph, ready to be evaluated on our operators."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnx_io.errors import ModelError
from onnx_io.interpreter.blocks import Block, Observer, Run
from onnx_io.interpreter.linking import Linker, Place, check_defined
from onnx_io.interpreter.quantized import Barrier
from onnx_io.limits import check_size
from onnx_io.protos.graphs import opsets_of
from singa_lite.backend.primitive import checking_results


class Program:
    """The nodes of `model` that its outputs depend on.

    `inputs` names the graph inputs that they read and that have no stored value. `stored` names
    the stored tensors that they read.
    """

    __slots__ = ("_block", "_quantized", "inputs", "outputs", "stored")

    def __init__(self, model: onnx.ModelProto) -> None:
        linker, block = _link(model)
        if linker.unknown:
            raise ModelError(
                f"These operators are not supported: {', '.join(map(repr, sorted(linker.unknown)))}"
                ". You can define them with onnx_io.register_operator."
            )
        check_defined(block, "The graph")
        used = {*block.outputs, *[name for step in block.steps for name in step.last_uses]}
        self.inputs = tuple(name for name in block.inputs if name in used)
        self.outputs, self.stored = block.outputs, linker.stored
        self._block, self._quantized = block, linker.has_quantized

    def run(
        self,
        values: Mapping[str, Any],
        observe: Observer | None = None,
        training: Collection[str] | None = None,
    ) -> tuple[Any, ...]:
        """The outputs, given the inputs and any stored tensors to replace, all by name.

        `training` lists which of "BatchNormalization" and "Dropout" are in training mode. None
        leaves that to the file.
        """
        if missing := [name for name in self.inputs if name not in values]:
            raise ModelError(f"The inputs {missing} are missing.")
        run = Run(values, training, Barrier(values.values()) if self._quantized else None)
        with np.errstate(all="ignore"), checking_results(check_size):
            return self._block.evaluate({name: values[name] for name in self.inputs}, run, observe)


class Survey(NamedTuple):
    unknown: set[str]
    """The operators that keep the model from loading."""
    handed_over: set[str]
    """Those that another runtime evaluates, with no gradient."""
    quantized: bool


def survey(model: onnx.ModelProto) -> Survey:
    linker, _ = _link(model)
    return Survey(linker.unknown, linker.handed_over, linker.has_quantized)


def _link(model: onnx.ModelProto) -> tuple[Linker, Block]:
    opsets, newest = opsets_of(model.opset_import), onnx.defs.onnx_opset_version()
    if opsets.get("", 0) > newest:
        raise ModelError(
            f"The file has opset {opsets['']}, but onnx stops at {newest}. Upgrade it."
        )
    linker = Linker(model)
    return linker, linker.link(model.graph, Place(opsets))
