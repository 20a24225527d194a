"""Turning a quantized graph back into the float graph that it was made from.

Every quantized value gives way to the real one that it stands for. Where a quantizer saturated,
a Clip remains, because quantizing tools drop a ReLU whose work the saturation does.
"""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnx_io.errors import ModelError
from onnx_io.graphs import blamed_on_node, describe, name_of, names_in, opset_of, prune
from onnx_io.stored import array_of, attributes_of, is_stored, store
from singa_lite.backend import NumpyArray

Input = ir.Value | None
_PASS_THROUGH = {
    "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "GlobalMaxPool",
    "Identity", "MaxPool", "ReduceMax", "ReduceMin", "Reshape", "Resize", "Slice", "SpaceToDepth",
    "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
"""Operators that quantized graphs run on the integers themselves."""
_SCALE_FREE = {"ArgMax", "ArgMin", "Shape", "Size"}


def dequantize(model: ir.Model) -> None:
    """Each rule adds the float nodes before the quantized one, and moves its readers to them."""
    rewriter = _Rewriter(model)
    for node in list(model.graph.all_nodes()):
        with blamed_on_node(node):
            rewriter.node = node
            _RULES.get(node.op_type, _carry_over)(rewriter, node)
    prune(model.graph)
    for y in [y for node in model.graph.all_nodes() for y in node.outputs]:
        if not y.is_graph_output():
            y.type = y.shape = None
        elif y in rewriter.real:
            y.type = ir.TensorType(ir.DataType.FLOAT)


class _Rewriter:
    node: ir.Node
    """The one that is being rewritten."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.names = model, names_in(model.graph)
        self.real: dict[Input, tuple[Input, Input]] = {}
        """The values that were integers and now hold floats, with their scales and zero points."""
        self.weights: dict[tuple[Input, Input], ir.Value] = {}
        """The float weight for each stored tensor of integers and its scale."""

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"Cannot dequantize {describe(self.node)}: {reason}.")

    def add(self, op_type: str, inputs: Sequence[Input], **attributes: ir.Attr | float) -> ir.Value:
        y = ir.val(self.names.claim(f"{name_of(inputs[0])}_{op_type}"))
        self.node.prepend(ir.node(op_type, inputs, attributes, outputs=[y], name=""))
        return y

    def replace(self, old: ir.Value, new: ir.Value) -> ir.Value:
        """`new` takes over the name and the readers of `old`."""
        name = name_of(old)
        old.name = self.names.claim(f"{name}_replaced")
        new.name, new.type, new.shape = name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        return new

    def finish(
        self, op_type: str, inputs: Sequence[Input], **attributes: ir.Attr | float
    ) -> ir.Value:
        """Add the node that makes the result of the one being rewritten."""
        return self.replace(self.node.outputs[0], self.add(op_type, inputs, **attributes))

    def become(self, op_type: str, inputs: Sequence[Input], domain: str = "") -> None:
        """Change the node itself, which keeps its attributes and all its outputs."""
        self.node.op_type, self.node.domain = op_type, domain
        self.node.resize_inputs(len(inputs))
        for position, x in enumerate(inputs):
            self.node.replace_input_with(position, x)

    def constant(self, value: Input) -> NumpyArray:
        if value is None or not is_stored(value):
            raise self.refusal(f"{name_of(value)!r} is not stored")
        return array_of(value)

    def operand(self, x: Input, scale: Input, zero: Input, axis: int, block: int = 0) -> Input:
        """(x - zero) * scale. A stored x becomes a float weight."""
        if x is None or x in self.real:
            return x
        if is_stored(x):
            if (x, scale) not in self.weights:
                offset = self.constant(zero) if zero else np.zeros(())
                values = _real(array_of(x), self.constant(scale), offset, axis, block)
                self.weights[x, scale] = self.weight(x, values)
            return self.weights[x, scale]
        maker = x.producer()
        if maker and maker.op_type in _PASS_THROUGH and self.constant(scale).size == 1:
            source = self.operand(maker.inputs[0], scale, zero, axis)
            return self.add(maker.op_type, [source, *maker.inputs[1:]], **maker.attributes)
        return self.add("DequantizeLinear", [x, scale, zero])  # It arrives as integers.

    def operands(self, inputs: Sequence[Input]) -> list[Input]:
        """`inputs` holds a value, its scale and its zero point, over and over."""
        return [self.operand(*part, 1) for part in zip(inputs[::3], inputs[1::3], inputs[2::3])]

    def weight(self, quantized: Input, values: NumpyArray) -> ir.Value:
        name = self.names.claim(name_of(quantized).removesuffix("_quantized"))
        return store(self.model, name, values)

    def saturate(self, x: Input, scale: Input, zero: Input) -> None:
        """Make the node's result x, within the range that its integers covered."""
        if not is_stored(scale) or self.constant(scale).size != 1 or is_stored(x):
            self.real[self.finish("Identity", [x])] = scale, zero
            return
        step = self.constant(scale).reshape(())
        offset = self.constant(zero).reshape(()) if zero else np.zeros((), np.uint8)
        is_integer = "int" in offset.dtype.name
        limits = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(offset.dtype)
        low, high = (_real(np.array(n), step, offset) for n in (limits.min, limits.max))
        if opset_of(self.model) < 11:
            y = self.finish("Clip", [x], min=float(low), max=float(high))
        else:
            stem = f"{name_of(x)}_limit"
            bounds = [store(self.model, self.names.claim(stem), n) for n in (low, high)]
            y = self.finish("Clip", [x, *bounds])
        self.real[y] = scale, zero

    def only_reader(self, value: ir.Value, op_type: str) -> ir.Node:
        readers = [use.node for use in value.uses()]
        if [reader.op_type for reader in readers] != [op_type]:
            raise self.refusal("no scale follows it")
        return readers[0]

    def finish_with_bias(self, y: ir.Value, bias: Input) -> None:
        if bias:
            self.finish("Add", [y, bias])
        else:
            self.finish("Identity", [y])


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


def _padded(node: ir.Node, count: int) -> list[Input]:
    return [*node.inputs, *[None] * count][:count]


def _carry_over(rewriter: _Rewriter, node: ir.Node) -> None:
    """Keep a node. If it ran on the integers, it must mean the same on the floats."""
    reals = [x for x in node.inputs if x in rewriter.real]
    if not reals or node.op_type in _SCALE_FREE:
        return
    scale, zero = rewriter.real[reals[0]]
    if node.op_type == "Concat":
        rewriter.become("Concat", [rewriter.operand(x, scale, zero, 1) for x in node.inputs])
    elif node.op_type == "Pad" and (filling := _padded(node, 3)[2]):
        node.replace_input_with(2, rewriter.operand(filling, scale, zero, 1))
    elif node.op_type not in _PASS_THROUGH and not _pads_with_copies(node):
        raise rewriter.refusal("it computes on integers")
    outputs = node.outputs if node.op_type == "Split" else node.outputs[:1]
    rewriter.real |= dict.fromkeys(outputs, (scale, zero))


def _pads_with_copies(node: ir.Node) -> bool:
    return node.op_type == "Pad" and node.attributes.get_string("mode", "constant") != "constant"


def _quantize(rewriter: _Rewriter, node: ir.Node) -> None:
    rewriter.saturate(*_padded(node, 3))


def _dequantize(rewriter: _Rewriter, node: ir.Node) -> None:
    x, scale, zero = _padded(node, 3)
    settings = attributes_of(node)
    axis, block = settings.get("axis", 1), settings.get("block_size", 0)
    rewriter.finish("Identity", [rewriter.operand(x, scale, zero, axis, block)])


def _quantize_dynamically(rewriter: _Rewriter, node: ir.Node) -> None:
    _, scale, zero = node.outputs
    rewriter.real[rewriter.finish("Identity", node.inputs)] = scale, zero


def _integer_product(rewriter: _Rewriter, node: ir.Node) -> None:
    """The pattern Cast(product) * (x_scale * w_scale), whose last node gets the result."""
    x, w, x_zero, w_zero = _padded(node, 4)
    (product,) = rewriter.only_reader(node.outputs[0], "Cast").outputs
    rescale = rewriter.only_reader(product, "Mul")
    (factor,) = (value for value in rescale.inputs if value is not product)
    scales = factor.producer() if factor else None
    if scales is None or scales.op_type != "Mul":
        raise rewriter.refusal("no scale follows it")
    x_scale, w_scale = scales.inputs
    if is_stored(w) and not is_stored(w_scale):
        x_scale, w_scale = w_scale, x_scale
    op_type, axis = ("Conv", 0) if node.op_type == "ConvInteger" else ("MatMul", -1)
    operands = rewriter.operand(x, x_scale, x_zero, -2), rewriter.operand(w, w_scale, w_zero, axis)
    y = rewriter.add(op_type, operands, **node.attributes)
    rewriter.replace(rescale.outputs[0], rewriter.add("Identity", [y]))


def _fused_product(rewriter: _Rewriter, node: ir.Node) -> None:
    if node.op_type == "DynamicQuantizeMatMul":
        x, w, scale, zero, bias = _padded(node, 5)
    else:
        x, w, x_scale, scale, x_zero, zero, bias = _padded(node, 7)
        x = rewriter.operand(x, x_scale, x_zero, -2)
    y = rewriter.add("MatMul", [x, rewriter.operand(w, scale, zero, -1)])
    rewriter.finish_with_bias(y, bias)


def _linear_binary(rewriter: _Rewriter, node: ir.Node) -> None:
    """QLinearConv, QLinearMatMul, QGemm and the like: two operands, each with its two settings."""
    x, x_scale, x_zero, w, w_scale, w_zero, *rest = _padded(node, 9)
    op_type = node.op_type.removeprefix("QLinear").removeprefix("Q")
    settings = attributes_of(node)
    bias, scale, zero = rest if op_type == "Gemm" else (rest[2], *rest[:2])
    axis = 0 if op_type == "Conv" or settings.get("transB") else -1
    operands = [
        rewriter.operand(x, x_scale, x_zero, -2),
        rewriter.operand(w, w_scale, w_zero, axis),
    ]
    if bias:
        step = rewriter.constant(x_scale) * rewriter.constant(w_scale) * settings.get("alpha", 1)
        values = _real(rewriter.constant(bias), step, np.zeros(()), -1)
        operands.append(rewriter.weight(bias, values))
    rewriter.saturate(rewriter.add(op_type, operands, **node.attributes), scale, zero)


def _linear_unary(rewriter: _Rewriter, node: ir.Node) -> None:
    x, x_scale, x_zero, scale, zero = _padded(node, 5)
    if node.attributes.get_int("channels_last"):
        raise rewriter.refusal("its channels come last")
    kept = {
        name: a for name, a in node.attributes.items() if name not in ("opset", "channels_last")
    }
    operand = rewriter.operand(x, x_scale, x_zero, 1)
    y = rewriter.add(node.op_type.removeprefix("QLinear"), [operand], **kept)
    rewriter.saturate(y, scale, zero)


def _linear_concat(rewriter: _Rewriter, node: ir.Node) -> None:
    scale, zero, *rest = node.inputs
    y = rewriter.add("Concat", rewriter.operands(rest), **node.attributes)
    rewriter.saturate(y, scale, zero)


def _unpacked(x: NumpyArray, bits: int) -> NumpyArray:
    """Bytes hold several values along the last axis, lowest bits first."""
    if x.dtype != np.uint8 or bits == 8:
        return x
    fields = x[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape(fields % 2**bits, (*x.shape[:-1], -1))


def _packed_lookup(rewriter: _Rewriter, node: ir.Node) -> None:
    """GatherBlockQuantized: an embedding table in blocks."""
    table, indices, scale, zero = _padded(node, 4)
    settings = {"bits": 4, "block_size": 128, "quantize_axis": 1} | attributes_of(node)
    bits, levels = settings["bits"], rewriter.constant(table)
    middle = np.array(2 ** (bits - 1) if levels.dtype == np.uint8 else 0)
    offset = _unpacked(rewriter.constant(zero), bits) if zero else middle
    blocks = settings["quantize_axis"], settings["block_size"]
    values = _real(_unpacked(levels, bits), rewriter.constant(scale), offset, *blocks)
    inputs = [rewriter.weight(table, values), indices]
    rewriter.finish("Gather", inputs, axis=settings.get("gather_axis", 0))


def _packed_product(rewriter: _Rewriter, node: ir.Node) -> None:
    """MatMulNBits: each column's weights lie in blocks."""
    x, w, scale, zero, groups, bias = _padded(node, 6)
    settings = attributes_of(node)
    rows, columns, bits = settings["K"], settings["N"], settings.get("bits", 4)
    if groups:
        raise rewriter.refusal("its rows are reordered")

    def by_column(value: Input) -> NumpyArray:
        return _unpacked(rewriter.constant(value).reshape(columns, -1), bits)

    offset = by_column(zero) if zero else np.array(2 ** (bits - 1))
    values = _real(by_column(w)[:, :rows], by_column(scale), offset, 1, settings["block_size"])
    y = rewriter.add("MatMul", [x, rewriter.weight(w, np.ascontiguousarray(values.T))])
    rewriter.finish_with_bias(y, bias)


def _lstm(rewriter: _Rewriter, node: ir.Node) -> None:
    """Its matrices are LSTM's transposed, with a scale for each direction or each gate's unit."""
    inputs = _padded(node, 12)
    for position, settings in (1, inputs[8:10]), (2, inputs[10:]):
        w = rewriter.constant(inputs[position])
        scale, zero = (rewriter.constant(x).reshape(len(w), 1, -1) for x in settings)
        values = _real(w, scale, zero)
        inputs[position] = rewriter.weight(inputs[position], values.transpose(0, 2, 1).copy())
    rewriter.become("LSTM", inputs[:8])


def _attention(rewriter: _Rewriter, node: ir.Node) -> None:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _padded(node, 9)
    x, w = rewriter.operand(x, x_scale, x_zero, -2), rewriter.operand(w, w_scale, w_zero, -1)
    rewriter.become("Attention", [x, w, bias, mask, past], node.domain)


def _linear_where(rewriter: _Rewriter, node: ir.Node) -> None:
    condition, *rest, scale, zero = node.inputs
    rewriter.saturate(rewriter.add("Where", [condition, *rewriter.operands(rest)]), scale, zero)


_UNARY = ["AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"]
_RULES: dict[str, Callable[[_Rewriter, ir.Node], None]] = {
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
