"""Integers carry no gradient, so backward would skip quantized layers in silence. This stops it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from onnx_io.protos.graphs import domain_of
from singa_lite import Parameter, Tensor, autograd, dtypes

_QUANTIZED = re.compile(r"uantize|Integer|NBits|Bnb4|^Q(Linear|Attention|Embed|Gemm|MoE|Ordered)")
_TINY = {n for name, n in onnx.TensorProto.DataType.items() if re.match("FLOAT[468]E", name)}
_ENDS_INTEGERS = re.compile(r"Dequantize|^Cast|^Shape$|^Size$|ToFloat$|NBits")


def quantized_values(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """The outputs of quantized operators, and of the casts that turn their integers into floats."""
    found: set[str] = set()
    integers: set[str] = set()
    for node in nodes:
        is_quantized = _is_quantized(node)
        if not is_quantized and integers.isdisjoint(node.input):
            continue
        if is_quantized or node.op_type.startswith("Cast"):
            found.update(node.output)
        if _narrows(node) or not _ENDS_INTEGERS.search(node.op_type):
            integers.update(filter(None, node.output[:1]))
    return found - {""}


def _is_quantized(node: onnx.NodeProto) -> bool:
    is_users = domain_of(node) not in ("", "com.microsoft")
    return _narrows(node) or bool(not is_users and _QUANTIZED.search(node.op_type))


def _narrows(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(a.name == "to" and a.i in _TINY for a in node.attribute)


class Barrier:
    """Ties the floats that leave quantized nodes to all that has entered one, by a delayed error.

    The quantized weights count as wanting a gradient too, unless the model has been frozen.
    """

    def __init__(self, given: Iterable[Any]) -> None:
        trains = [x.requires_grad for x in given if isinstance(x, Parameter)]
        self.entered = Tensor(np.zeros((), dtypes.float32), requires_grad=any(trains) or not trains)

    def block(self, node: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        error = autograd.DelayedError(
            f"No gradient can pass through {node}, which is quantized. To train the model, use "
            "onnx_io.load(..., dequantize=True). To keep it fixed, call it under no_grad()."
        )
        self.entered = error(self.entered, *[x for x in inputs if isinstance(x, Tensor)])
        return [error(y, self.entered) if _is_float(y) else y for y in outputs]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and dtypes.is_float(value.dtype)
