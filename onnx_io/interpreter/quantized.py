"""Integers carry no gradient, so backward would skip quantized layers in silence. This stops it."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeGuard

import numpy as np
import onnx
import onnx_ir as ir

from onnx_io.graphs import Data
from singa_lite import Parameter, Tensor, autograd, dtypes

_QUANTIZED = re.compile(r"uantize|Integer|NBits|Bnb4|^Q(Linear|Attention|Embed|Gemm|MoE|Ordered)")
_TINY = {n for name, n in onnx.TensorProto.DataType.items() if re.match("FLOAT[468]E", name)}
_ENDS_INTEGERS = re.compile(r"Dequantize|^Cast|^Shape$|^Size$|ToFloat$|NBits")


def quantized_nodes(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """The quantized operators, and the casts that turn their integers into floats."""
    found: set[ir.Node] = set()
    integers: set[ir.Value] = set()
    for node in nodes:
        is_quantized = _is_quantized(node)
        if not is_quantized and integers.isdisjoint(node.inputs):
            continue
        if is_quantized or node.op_type.startswith("Cast"):
            found.add(node)
        if _narrows(node) or not _ENDS_INTEGERS.search(node.op_type):
            integers.update(node.outputs[:1])
    return found


def _is_quantized(node: ir.Node) -> bool:
    is_users = node.domain not in ("", "com.microsoft")
    return _narrows(node) or bool(not is_users and _QUANTIZED.search(node.op_type))


def _narrows(node: ir.Node) -> bool:
    """Whether it casts to a float of 8 bits or fewer."""
    to = node.attributes.get("to") if node.op_type == "Cast" else None
    return to is not None and to.type == ir.AttributeType.INT and to.value in _TINY


class Barrier:
    """Makes backward raise an error at a quantized node, if anything before it wants a gradient.

    The integers between quantized nodes are not on the tape. So `entered` is made to depend on the
    inputs of each such node, and the node's float outputs are made to depend on `entered`.
    The quantized weights count as wanting a gradient too, unless the model has been frozen.
    """

    def __init__(self, given: Iterable[Data]) -> None:
        trains = [x.requires_grad for x in given if isinstance(x, Parameter)]
        self.entered = Tensor(np.zeros((), dtypes.float32), requires_grad=any(trains) or not trains)

    def guard(self, node: str, inputs: Sequence[Data], outputs: Sequence[Data]) -> list[Data]:
        error = autograd.DelayedError(
            f"No gradient can pass through {node}, which is quantized. To train the model, use "
            "onnx_io.load(..., dequantize=True). To keep it fixed, call it under no_grad()."
        )
        self.entered = error(self.entered, *[x for x in inputs if isinstance(x, Tensor)])
        return [error(y, self.entered) if _is_float(y) else y for y in outputs]


def _is_float(value: Data) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and dtypes.is_float(value.dtype)
