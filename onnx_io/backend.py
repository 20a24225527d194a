"""ONNX's standard backend interface: NumPy arrays in and out, and every node as the file says."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnx_io.errors import ModelError
from onnx_io.files.reading import read
from onnx_io.graphs import Data
from onnx_io.importing.variants import GraphVariants
from onnx_io.operators.ml import LabelledRows
from singa_lite import Tensor, autograd
from singa_lite.backend import NumpyArray

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Feeds = Mapping[str, object] | Sequence[object] | NumpyArray


class PreparedModel(base.BackendRep):
    def __init__(self, model: onnx.ModelProto) -> None:
        self.runner = GraphVariants(read(model))
        self.outputs: Any = base.namedtupledict("Outputs", self.runner.interpreter.outputs)

    def run(self, inputs: Feeds, **kwargs: object) -> tuple[Any, ...]:
        """The outputs, by position or name. `inputs` is a list, a dict by name, or one array."""
        overridable, free = list(self.runner.inputs.types), self.runner.inputs.names
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = overridable if len(listed) == len(overridable) else free
            if len(listed) != len(names):
                raise ModelError(f"The model takes the inputs {names}, but got {len(listed)}.")
            inputs = dict(zip(names, listed))
        if unknown := [name for name in inputs if name not in overridable]:
            raise ModelError(f"The model takes the inputs {free}, not {unknown}.")
        with autograd.no_grad():
            results = self.runner.run({name: _as_value(x) for name, x in inputs.items()}, None)
        outputs: tuple[Any, ...] = self.outputs(*map(_as_numpy, results))
        return outputs


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: object
    ) -> PreparedModel:
        if not cls.supports_device(device):
            raise ModelError(f"The only device is 'CPU', not {device!r}.")
        return PreparedModel(model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Feeds,
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """The node's outputs, at the newest opset unless `opset_version` is given."""
        inputs_of, outputs_of = (
            [onnx.ValueInfoProto(name=name) for name in names if name]
            for names in (node.input, node.output)
        )
        graph = helper.make_graph([node], "node", inputs_of, outputs_of)
        versions = [s.since_version for s in onnx.defs.get_all_schemas() if s.domain == node.domain]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", max([1, *versions])))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), inputs, device)


def _as_value(value: object) -> Data:
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, list):
        return list(map(_as_value, value))
    array = np.asarray(value)
    return Tensor(array.astype(object) if array.dtype.kind == "U" else array)


def _as_numpy(value: "Data | LabelledRows") -> object:
    if isinstance(value, LabelledRows):
        return list(value)
    if isinstance(value, list):
        return list(map(_as_numpy, value))
    return value.numpy() if isinstance(value, Tensor) else value


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
