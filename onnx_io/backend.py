"""ONNX's standard backend interface: NumPy arrays in and out, and every node as the file says."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnx_io.errors import ModelError
from onnx_io.importing.external import ExternalData
from onnx_io.importing.program import Program
from onnx_io.importing.sources import external_tensors
from onnx_io.importing.stored import stored_in
from singa_lite import Tensor, autograd

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    def __init__(self, model: onnx.ModelProto) -> None:
        for tensor in external_tensors(model):
            ExternalData(None).bring_in(tensor)  # Refuses it, as there is no folder to read from.
        self.program = Program(model)
        self.overridable = [value.name for value in model.graph.input]
        stored = stored_in(model.graph)
        self.input_names = [name for name in self.overridable if name not in stored]
        self.outputs: Any = base.namedtupledict("Outputs", self.program.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name. `inputs` is a list, a dict by name, or one array."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = self.overridable if len(listed) == len(self.overridable) else self.input_names
            if len(listed) != len(names):
                raise ModelError(f"The model takes the inputs {names}, but got {len(listed)}.")
            inputs = dict(zip(names, listed))
        if unknown := [name for name in inputs if name not in self.overridable]:
            raise ModelError(f"The model takes the inputs {self.input_names}, not {unknown}.")
        with autograd.no_grad():
            results = self.program.run({name: _as_value(x) for name, x in inputs.items()})
        outputs: tuple[Any, ...] = self.outputs(*map(_as_numpy, results))
        return outputs


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise ModelError(f"The only device is 'CPU', not {device!r}.")
        return PreparedModel(model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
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


def _as_value(value: Any) -> Any:
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, list):
        return list(map(_as_value, value))
    array = np.asarray(value)
    return Tensor(array.astype(object) if array.dtype.kind == "U" else array)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_numpy, value))
    return value.numpy() if isinstance(value, Tensor) else value


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
