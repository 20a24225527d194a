"""Turning a quantized graph back into the float graph that it was made from.

Every quantized value gives way to the real one that it stands for. Where a quantizer saturated,
a Clip remains, because quantizing tools drop a ReLU whose work the saturation does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from onnx_io.errors import ModelError
from onnx_io.files.contents import Contents
from onnx_io.interpreter.blocks import describe, distrusting
from onnx_io.protos.attributes import attributes_of
from onnx_io.protos.graphs import (
    all_graphs,
    all_nodes,
    names_in,
    opset_of,
    prune,
    readers_of,
    refill,
)
from singa_lite.backend import NumpyArray

Node = onnx.NodeProto
_PASS_THROUGH = {
    "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "GlobalMaxPool",
    "Identity", "MaxPool", "ReduceMax", "ReduceMin", "Reshape", "Resize", "Slice", "SpaceToDepth",
    "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
"""Operators that quantized graphs run on the integers themselves."""
_SCALE_FREE = {"ArgMax", "ArgMin", "Shape", "Size"}


def dequantized(contents: Contents) -> Contents:
    result = contents.copy()
    model, rewriter = result.proto, _Rewriter(result)
    for graph in reversed(all_graphs(model.graph)):
        refill(graph.node, rewriter.rewrite(list(graph.node)))
        del graph.value_info[:]
    prune(model.graph)
    for value in model.graph.output:
        if value.name in rewriter.real:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    result.arrays = {name: x for name, x in result.stored().items() if name in result.arrays}
    return result


class _Rewriter:
    def __init__(self, contents: Contents) -> None:
        graph = contents.proto.graph
        self.contents, self.stored, self.names = contents, contents.stored(), names_in(graph)
        nodes = all_nodes(graph.node)
        self.makers = {name: node for node in nodes for name in node.output}
        self.readers = readers_of(nodes)
        self.real: dict[str, tuple[str, str]] = {}
        """The values that were integers and now hold floats, with their scales and zero points."""
        self.weights: dict[tuple[str, str], str] = {}
        self.finished: dict[str, str] = {}
        self.nodes: list[Node] = []

    def rewrite(self, nodes: Sequence[Node]) -> list[Node]:
        self.nodes = []
        for node in nodes:
            if source := self.finished.get(next(iter(node.output), "")):
                self.add("Identity", [source], node.output[0])
            else:
                with distrusting(node):
                    _RULES.get(node.op_type, _Rewriter.carry_over)(self, node)
        return self.nodes

    def carry_over(self, node: Node) -> None:
        """Keep a node. If it ran on the integers, it must mean the same on the floats."""
        reals = [name for name in node.input if name in self.real]
        if reals and node.op_type not in _SCALE_FREE:
            scale, zero = self.real[reals[0]]
            if node.op_type == "Concat":
                node.input[:] = [self.operand(node, x, scale, zero, 1) for x in node.input]
            elif node.op_type == "Pad" and len(node.input) > 2 and node.input[2]:
                node.input[2] = self.operand(node, node.input[2], scale, zero, 1)
            elif node.op_type not in _PASS_THROUGH and not _pads_with_copies(node):
                raise ModelError(f"Cannot dequantize {describe(node)}: it computes on integers.")
            outputs = node.output if node.op_type == "Split" else node.output[:1]
            self.real |= dict.fromkeys(outputs, (scale, zero))
        self.nodes.append(node)

    def add(self, op_type: str, inputs: Sequence[str], output: str = "", **attributes: Any) -> str:
        output = output or self.names.claim(f"{inputs[0]}_{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, node: Node, name: str) -> NumpyArray:
        if name not in self.stored:
            raise ModelError(f"Cannot dequantize {describe(node)}: {name!r} is not stored.")
        return self.stored[name]

    def operand(self, node: Node, x: str, scale: str, zero: str, axis: int, block: int = 0) -> str:
        """The name of (x - zero) * scale. A stored x becomes a float weight."""
        if x in self.real:
            return x
        if x in self.stored:
            if (x, scale) not in self.weights:
                offset = self.constant(node, zero) if zero else np.zeros(())
                values = _real(self.stored[x], self.constant(node, scale), offset, axis, block)
                self.weights[x, scale] = self.weight(x, values)
            return self.weights[x, scale]
        maker = self.makers.get(x)
        if maker and maker.op_type in _PASS_THROUGH and self.constant(node, scale).size == 1:
            source = self.operand(node, maker.input[0], scale, zero, axis)
            return self.add(maker.op_type, [source, *maker.input[1:]], **attributes_of(maker))
        return self.add("DequantizeLinear", [x, scale, zero])  # It arrives as integers.

    def operands(self, node: Node, names: Sequence[str]) -> list[str]:
        """`names` holds a value, its scale and its zero point, over and over."""
        return [self.operand(node, *part, 1) for part in zip(names[::3], names[1::3], names[2::3])]

    def weight(self, quantized: str, values: NumpyArray) -> str:
        return self.contents.store(self.names.claim(quantized.removesuffix("_quantized")), values)

    def saturate(self, node: Node, x: str, scale: str, zero: str) -> None:
        """Make the node's output x, within the range that its integers covered."""
        self.real[node.output[0]] = scale, zero
        if scale not in self.stored or self.stored[scale].size != 1 or x in self.stored:
            self.add("Identity", [x], node.output[0])
            return
        step = self.stored[scale].reshape(())
        offset = self.constant(node, zero).reshape(()) if zero else np.zeros((), np.uint8)
        is_integer = "int" in offset.dtype.name
        limits = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(offset.dtype)
        low, high = (_real(np.array(n), step, offset) for n in (limits.min, limits.max))
        if opset_of(self.contents.proto) < 11:
            self.add("Clip", [x], node.output[0], min=float(low), max=float(high))
        else:
            bounds = [self.contents.store(self.names.claim(f"{x}_limit"), n) for n in (low, high)]
            self.add("Clip", [x, *bounds], node.output[0])

    def only_reader(self, node: Node, name: str, op_type: str) -> Node:
        readers = [reader for reader, _ in self.readers[name]]
        if [reader.op_type for reader in readers] != [op_type]:
            raise ModelError(f"Cannot dequantize {describe(node)}: no scale follows it.")
        return readers[0]


def _real(
    x: NumpyArray, scale: NumpyArray, zero: NumpyArray, axis: int = 0, block: int = 0
) -> NumpyArray:
    def aligned(values: NumpyArray) -> NumpyArray:
        if values.size == 1:
            return values.reshape(())
        if block:
            return values.take(np.arange(x.shape[axis]) // block, axis)
        return (
            values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim == 1 else values
        )

    centred = x.astype(np.float32) - aligned(zero).astype(np.float32)
    return np.asarray(centred * aligned(scale), scale.dtype)


def _pads_with_copies(node: Node) -> bool:
    return node.op_type == "Pad" and attributes_of(node).get("mode", "constant") != "constant"


def _padded(node: Node, count: int) -> list[str]:
    return [*node.input, *[""] * count][:count]


def _quantize(self: _Rewriter, node: Node) -> None:
    self.saturate(node, *_padded(node, 3))


def _dequantize(self: _Rewriter, node: Node) -> None:
    x, scale, zero = _padded(node, 3)
    settings = attributes_of(node)
    axis, block = settings.get("axis", 1), settings.get("block_size", 0)
    self.add("Identity", [self.operand(node, x, scale, zero, axis, block)], node.output[0])


def _quantize_dynamically(self: _Rewriter, node: Node) -> None:
    y, scale, zero = node.output
    self.real[self.add("Identity", node.input, y)] = scale, zero


def _integer_product(self: _Rewriter, node: Node) -> None:
    """The pattern Cast(product + bias) * (x_scale * w_scale), whose last node gets the result."""
    x, w, x_zero, w_zero = _padded(node, 4)
    cast = self.only_reader(node, node.output[0], "Cast")
    rescale = self.only_reader(node, cast.output[0], "Mul")
    scales = self.makers.get(rescale.input[rescale.input[0] == cast.output[0]])
    if scales is None or scales.op_type != "Mul":
        raise ModelError(f"Cannot dequantize {describe(node)}: no scale follows it.")
    x_scale, w_scale = scales.input
    if w in self.stored and w_scale not in self.stored:
        x_scale, w_scale = w_scale, x_scale
    op_type, axis = ("Conv", 0) if node.op_type == "ConvInteger" else ("MatMul", -1)
    operands = (
        self.operand(node, x, x_scale, x_zero, -2),
        self.operand(node, w, w_scale, w_zero, axis),
    )
    self.finished[rescale.output[0]] = self.add(op_type, operands, **attributes_of(node))


def _fused_product(self: _Rewriter, node: Node) -> None:
    if node.op_type == "DynamicQuantizeMatMul":
        x, w, scale, zero, bias = _padded(node, 5)
    else:
        x, w, x_scale, scale, x_zero, zero, bias = _padded(node, 7)
        x = self.operand(node, x, x_scale, x_zero, -2)
    y = self.add("MatMul", [x, self.operand(node, w, scale, zero, -1)])
    self.add("Add" if bias else "Identity", [y, bias] if bias else [y], node.output[0])


def _linear_binary(self: _Rewriter, node: Node) -> None:
    """QLinearConv, QLinearMatMul, QGemm and the like: two operands, each with its two settings."""
    x, x_scale, x_zero, w, w_scale, w_zero, *rest = _padded(node, 9)
    op_type = node.op_type.removeprefix("QLinear").removeprefix("Q")
    attributes = attributes_of(node)
    bias, scale, zero = rest if op_type == "Gemm" else (rest[2], *rest[:2])
    axis = 0 if op_type == "Conv" or attributes.get("transB") else -1
    operands = [
        self.operand(node, x, x_scale, x_zero, -2),
        self.operand(node, w, w_scale, w_zero, axis),
    ]
    if bias:
        step = self.constant(node, x_scale) * self.constant(node, w_scale)
        step = step * attributes.get("alpha", 1)
        operands.append(self.weight(bias, _real(self.constant(node, bias), step, np.zeros(()), -1)))
    self.saturate(node, self.add(op_type, operands, **attributes), scale, zero)


def _linear_unary(self: _Rewriter, node: Node) -> None:
    x, x_scale, x_zero, scale, zero = _padded(node, 5)
    attributes = attributes_of(node)
    attributes.pop("opset", None)
    if attributes.pop("channels_last", 0):
        raise ModelError(f"Cannot dequantize {describe(node)}: its channels come last.")
    operand = self.operand(node, x, x_scale, x_zero, 1)
    y = self.add(node.op_type.removeprefix("QLinear"), [operand], **attributes)
    self.saturate(node, y, scale, zero)


def _linear_concat(self: _Rewriter, node: Node) -> None:
    scale, zero, *rest = node.input
    parts = self.operands(node, rest)
    self.saturate(node, self.add("Concat", parts, **attributes_of(node)), scale, zero)


def _unpacked(x: NumpyArray, bits: int) -> NumpyArray:
    """Bytes hold several values along the last axis, lowest bits first."""
    if x.dtype != np.uint8 or bits == 8:
        return x
    fields = x[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape(fields % 2**bits, (*x.shape[:-1], -1))


def _packed_lookup(self: _Rewriter, node: Node) -> None:
    """GatherBlockQuantized: an embedding table in blocks."""
    table, indices, scale, zero = _padded(node, 4)
    settings = {"bits": 4, "block_size": 128, "quantize_axis": 1} | attributes_of(node)
    bits, levels = settings["bits"], self.constant(node, table)
    middle = np.array(2 ** (bits - 1) if levels.dtype == np.uint8 else 0)
    offset = _unpacked(self.constant(node, zero), bits) if zero else middle
    blocks = settings["quantize_axis"], settings["block_size"]
    values = _real(_unpacked(levels, bits), self.constant(node, scale), offset, *blocks)
    inputs = [self.weight(table, values), indices]
    self.add("Gather", inputs, node.output[0], axis=settings.get("gather_axis", 0))


def _packed_product(self: _Rewriter, node: Node) -> None:
    """MatMulNBits: each column's weights lie in blocks."""
    x, w, scale, zero, groups, bias = _padded(node, 6)
    settings = attributes_of(node)
    rows, columns, bits = settings["K"], settings["N"], settings.get("bits", 4)
    if groups:
        raise ModelError(f"Cannot dequantize {describe(node)}: its rows are reordered.")

    def by_column(name: str) -> NumpyArray:
        return _unpacked(self.constant(node, name).reshape(columns, -1), bits)

    offset = by_column(zero) if zero else np.array(2 ** (bits - 1))
    values = _real(by_column(w)[:, :rows], by_column(scale), offset, 1, settings["block_size"])
    y = self.add("MatMul", [x, self.weight(w, np.ascontiguousarray(values.T))])
    self.add("Add" if bias else "Identity", [y, bias] if bias else [y], node.output[0])


def _lstm(self: _Rewriter, node: Node) -> None:
    """Its matrices are LSTM's transposed, with a scale for each direction or each gate's unit."""
    inputs = _padded(node, 12)
    for position, settings in (1, inputs[8:10]), (2, inputs[10:]):
        w = self.constant(node, inputs[position])
        scale, zero = (self.constant(node, name).reshape(len(w), 1, -1) for name in settings)
        values = _real(w, scale, zero)
        inputs[position] = self.weight(inputs[position], values.transpose(0, 2, 1).copy())
    self.nodes.append(helper.make_node("LSTM", inputs[:8], node.output, **attributes_of(node)))


def _attention(self: _Rewriter, node: Node) -> None:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _padded(node, 9)
    x, w = self.operand(node, x, x_scale, x_zero, -2), self.operand(node, w, w_scale, w_zero, -1)
    inputs, settings = [x, w, bias, mask, past], attributes_of(node)
    self.nodes.append(
        helper.make_node("Attention", inputs, node.output, domain=node.domain, **settings)
    )


def _linear_where(self: _Rewriter, node: Node) -> None:
    condition, *rest, scale, zero = node.input
    self.saturate(node, self.add("Where", [condition, *self.operands(node, rest)]), scale, zero)


_UNARY = ["AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"]
_RULES: dict[str, Callable[[_Rewriter, Node], None]] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QLinearConcat": _linear_concat,
    "QLinearWhere": _linear_where,
    "DynamicQuantizeLSTM": _lstm,
    "QAttention": _attention,
    "GatherBlockQuantized": _packed_lookup,
    "MatMulNBits": _packed_product,
    **dict.fromkeys(["MatMulInteger", "ConvInteger"], _integer_product),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat"], _fused_product),
    **dict.fromkeys(
        ["QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul", "QGemm"], _linear_binary
    ),
    **{f"QLinear{op_type}": _linear_unary for op_type in _UNARY},
}
