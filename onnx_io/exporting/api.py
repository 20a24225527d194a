"""`to_onnx` and `save`."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

import onnx_io.operators  # noqa: F401
from onnx_io.errors import ExportError
from onnx_io.exporting.recorder import Recorder
from onnx_io.importing import ImportedModel
from singa_lite import Tensor, layer
from singa_lite.autograd.modes import switched

DEFAULT_OPSET = 22


def to_onnx(
    net: Callable[..., Any], inputs: Sequence[Any] | None = None, opset: int = DEFAULT_OPSET
) -> onnx.ModelProto:
    """A layer or a function of Tensors as an ONNX model, in inference mode.

    `inputs` are examples. The first one's leading axis is the batch, which stays dynamic, as do
    the leading axes of that size in the others. A model that was only imported needs none.
    """
    if isinstance(net, ImportedModel):
        return net.with_current_weights()
    if inputs is None:
        raise ExportError("Exporting needs a list of example inputs, such as [x].")
    examples = [np.asarray(net.adapt(x) if isinstance(net, layer.Layer) else x) for x in inputs]
    with switched(exported_shape=lambda tensor: tensor.held.shape):
        net(*map(Tensor, examples))  # Creates any parameters that are still missing.
    recorder = Recorder(opset, net.get_states() if isinstance(net, layer.Layer) else {})
    batch = next((x.shape[:1] for x in examples if x.ndim), None)
    tensors = [
        recorder.add_input(name, x, ("batch", *x.shape[1:]) if x.shape[:1] == batch else x.shape)
        for name, x in _numbered("input", examples).items()
    ]
    result = recorder.run(net, tensors)
    graph = recorder.graph(_numbered("output", [result] if isinstance(result, Tensor) else result))
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="singa_lite")


def save(
    net: Callable[..., Any],
    path: str | os.PathLike[str],
    inputs: Sequence[Any] | None = None,
    opset: int = DEFAULT_OPSET,
) -> None:
    """Write `to_onnx(net, inputs)` to `path`. A failure leaves an existing file as it was."""
    content, target = to_onnx(net, inputs, opset).SerializeToString(), Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        draft.replace(target)


def _numbered(stem: str, values: Sequence[Any]) -> dict[str, Any]:
    return {stem if len(values) == 1 else f"{stem}_{i}": value for i, value in enumerate(values)}
