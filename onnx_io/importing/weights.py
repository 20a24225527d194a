"""Telling a file's weights from its other floats, which ONNX stores alike."""

import math
import re
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from onnx_io.files.contents import Contents
from onnx_io.protos.flow import INITIAL_STATES, Flow, Use, is_setting
from onnx_io.protos.graphs import all_graphs, all_nodes, keep_only, names_in, readers_of
from singa_lite.backend import NumpyArray
from singa_lite.dtypes import is_float


class Role(Enum):
    WEIGHT = "weight"
    STATISTIC = "statistic"
    CONSTANT = "constant"


PRODUCTS = {"MatMul", "Gemm", "FusedMatMul", "FusedGemm"}
_LINEAR = PRODUCTS | {"Conv", "ConvTranspose", "Einsum"}
_LAYERS = _LINEAR | {
    "BatchNormalization", "BiasGelu", "DeformConv", "EmbedLayerNormalization", "FastGelu",
    "FusedConv", "GroupNormalization", "GRU", "InstanceNormalization", "LayerNormalization", "LSTM",
    "PRelu", "RMSNormalization", "RNN", "SimplifiedLayerNormalization", "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
}  # fmt: skip
"""Whatever these read from the file is a weight, save for statistics and initial states."""
_ATTENTION_WEIGHTS = {
    ("Attention", 1), ("Attention", 2), ("GroupQueryAttention", 11), ("MultiHeadAttention", 3),
}  # fmt: skip
_STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}

_PARAMETER_NAME = re.compile(r"\.(weight|bias)$")
_FROM_FORWARD = re.compile(r"^/(.*/)?Constant(_\d+)?_output_0$")
"""What PyTorch's older exporter calls a tensor that no module holds."""
_COMPUTED = re.compile(r"^val_\d+$")
"""What its newer one calls those, and also weights that it has transposed or split."""
_WEIGHT_WORDS = re.compile(r"gamma|beta|lambda|layer_?scale|token|embed|weight|bias", re.IGNORECASE)
_CONSTANT_WORDS = re.compile(r"(^|[._/])(mean|std|var|variance|mask|eps|epsilon|inv_freq)$")


@np.errstate(all="ignore")
def roles_of(flow: Flow, stored: Mapping[str, NumpyArray]) -> dict[str, Role]:
    """The role of each stored float tensor."""
    return {name: _role(name, x, flow) for name, x in stored.items() if is_float(x.dtype)}


def _role(name: str, values: NumpyArray, flow: Flow) -> Role:
    uses = flow.uses(name)
    if any(use.slot in _STATISTICS for use in uses):
        return Role.STATISTIC
    uses = [use for use in uses if not is_setting(*use)]
    if _is_frequencies(name, values, uses, flow) or _is_filler(name, values, uses):
        return Role.CONSTANT
    if values.size and values.ndim and any(_feeds_layer(use, values, flow) for use in uses):
        return Role.WEIGHT
    # A few floats that reach no output's gradient are most likely sizes or Resize factors.
    matters = name in flow.influential or (bool(uses) and values.size > 8)
    return Role.WEIGHT if matters and _looks_learned(name, values, uses, flow) else Role.CONSTANT


def _is_filler(name: str, values: NumpyArray, uses: list[Use]) -> bool:
    """Whether an exporter made it up, such as the scale and shift of a norm that has none."""
    in_norm = any(use.node.op_type.endswith("Normalization") for use in uses)
    is_unowned = _FROM_FORWARD.search(name) or (in_norm and _COMPUTED.search(name))
    return bool(is_unowned) and is_uniform(values)


def _is_frequencies(name: str, values: NumpyArray, uses: list[Use], flow: Flow) -> bool:
    """Whether it is a rotary embedding's angles, or the vector that turns positions into those."""
    products = [use.node for use in uses if use.node.op_type in ("MatMul", "Mul", "Einsum")]
    angles = [y for node in products for y in node.output] if values.squeeze().ndim == 1 else []
    return any(map(flow.is_angle, [name, *angles]))


def _feeds_layer(use: Use, values: NumpyArray, flow: Flow) -> bool:
    node = use.node
    if node.op_type == "Add":
        products = [maker for maker in flow.partner_makers(use) if maker.op_type in _LINEAR]
        is_bias = any(not flow.varying.issuperset(product.input[:2]) for product in products)
        return is_bias and max(values.shape) == values.size and not _has_huge(values)
    if node.op_type == "InstanceNormalization" and "Reshape" in flow.made_by(node.input[0]):
        return not is_uniform(values)  # PyTorch spells GroupNorm so, with the real weights later.
    if node.domain == "com.microsoft" and use.slot in _ATTENTION_WEIGHTS:
        return True
    return node.op_type in _LAYERS and use.slot not in INITIAL_STATES


def _looks_learned(name: str, values: NumpyArray, uses: list[Use], flow: Flow) -> bool:
    """For a tensor in plain arithmetic, where weights, masks, scales and tables all turn up."""
    if not values.size or _is_mask(values):
        return False
    if _PARAMETER_NAME.search(name):
        return True
    if values.size == 1 or _CONSTANT_WORDS.search(name) or _is_grid(values) or _is_slopes(values):
        return False
    if any(use.node.op_type == "Mul" for use in uses) and (
        _is_sinusoid(values) or _is_tiled(values)
    ):
        return False  # A rotary table, or anchors. What is added is a position embedding.
    if uses and all(_normalises(use, flow) for use in uses):
        return False
    if is_uniform(values) and not _WEIGHT_WORDS.search(name):
        return any(_starts_neutral(use, values.flat[0], flow) for use in uses)
    return True


def _normalises(use: Use, flow: Flow) -> bool:
    """Whether it is the mean or the deviation in (x - mean) / deviation, or a quantizer's scale.

    TensorFlow's converter multiplies by 1 / deviation. If a shift follows, that is a gain instead.
    """

    def is_followed_by(*op_types: str) -> bool:
        later = [u for u in flow.next_uses(use.node) if u.node.op_type in op_types]
        return any(flow.varying.isdisjoint(u.partners) for u in later)

    if use.slot == ("Sub", 1):
        return is_followed_by("Div", "Mul")
    makers = flow.partner_makers(use)
    centred = any(n.op_type == "Sub" and flow.varying.isdisjoint(n.input[1:]) for n in makers)
    if use.node.op_type == "Mul" and centred:
        return not is_followed_by("Add")
    return use.slot == ("Div", 1) or any(n.op_type == "DynamicQuantizeLinear" for n in makers)


def _starts_neutral(use: Use, value: float, flow: Flow) -> bool:
    """Whether it is an untrained gain or shift. Zeros before a softmax are an empty mask."""
    if use.node.op_type == "Add" or use.slot == ("Sub", 0):
        return value == 0 and all(u.node.op_type != "Softmax" for u in flow.next_uses(use.node))
    return value == 1 and use.node.op_type == "Mul"


def _everywhere(values: NumpyArray, holds: Callable[[NumpyArray], Any]) -> bool:
    """A piece at a time, which takes no memory and mostly ends at the first."""
    flat, piece = values.ravel(), 1 << 16
    return all(holds(flat[start : start + piece]).all() for start in range(0, flat.size, piece))


def is_uniform(values: NumpyArray) -> bool:
    return bool(values.size) and _everywhere(values, lambda x: x == values.flat[0])


def _has_huge(values: NumpyArray) -> bool:
    return bool(values.min() <= -1e4)


def _is_mask(values: NumpyArray) -> bool:
    low, high = values.min(), values.max()
    on_and_off = (low == 0 and high == 1) or (low <= -100 and high == 0)
    is_binary = bool(on_and_off) and _everywhere(values, lambda x: (x == low) | (x == high))
    return is_binary or _has_huge(values)


def _is_grid(values: NumpyArray) -> bool:
    """Whether it is coordinates, like a detector's anchors. No training ends on round numbers."""
    is_round = values.size > 32 and _everywhere(values, lambda x: x * 2 % 1 == 0)
    return is_round and not is_uniform(values)


def _is_slopes(values: NumpyArray) -> bool:
    """Whether it is ALiBi's, one for each head: powers of two, or of a root of two, below 1."""
    if not 4 <= values.size <= 256 or is_uniform(values) or values.max() >= 1:
        return False
    exponents = np.log2(values.astype(float)) * 16
    return bool(np.allclose(exponents, exponents.round(), rtol=0, atol=1e-3))


def _is_tiled(values: NumpyArray) -> bool:
    """Whether a few values are repeated over an image, as a detector's anchor sizes are."""
    repeats = [n > 1 and not np.ptp(values, axis).any() for axis, n in enumerate(values.shape)]
    return sum(repeats) >= 2 and not is_uniform(values)


def _is_sinusoid(values: NumpyArray) -> bool:
    """Whether it is a table of sines or cosines with a row for each position, counted from 0."""
    table = values.squeeze()
    if table.ndim != 2:
        return False
    waves = [[wave(position) for position in range(len(table))] for wave in (math.sin, math.cos)]
    return any(np.allclose(table[:, 0].astype(float), wave, atol=5e-3) for wave in waves)


def separate_equal_weights(contents: Contents) -> None:
    """Undo exporters' merging of unrelated tensors that are filled with the same one value.

    Untrained scales, shifts and statistics are such. PyTorch's older exporter leaves an Identity
    node with the lost name, and its newer one has all the readers share one initializer, as does
    an optimizer that removes Identity nodes.
    """
    graph, stored = contents.proto.graph, contents.stored()
    uniform = {name: x for name, x in stored.items() if x.ndim and is_uniform(x)}
    if not uniform:
        return
    roles = roles_of(Flow(contents.proto), uniform)
    merged = {name: uniform[name] for name, role in roles.items() if role is not Role.CONSTANT}
    results = {value.name for inner in all_graphs(graph) for value in inner.output}
    aliases = set()
    for node in all_nodes(graph.node):
        if node.op_type == "Identity" and len(node.input) == len(node.output) == 1:
            source, alias = node.input[0], node.output[0]
            if source in merged and alias not in results:
                merged[alias] = merged[source]
                aliases.add(contents.store(alias, merged[source]))
    for inner in reversed(all_graphs(graph)):
        keep_only(inner.node, lambda node: aliases.isdisjoint(node.output))

    names, readers = names_in(graph), readers_of(all_nodes(graph.node))
    is_pytorchs = contents.proto.producer_name == "pytorch"
    for name, values in merged.items():
        uses = [Use(*use) for use in readers[name]]
        if not any(use.slot in _STATISTICS for use in uses):
            # Several slices are the parts of one weight, such as a packed projection's bias.
            uses = [u for u in uses if is_pytorchs and not is_setting(*u) and u.slot[0] != "Slice"]
        for node, position in uses[1:]:
            if not _is_later_call(node.name, uses[0].node.name):
                node.input[position] = contents.store(names.claim(name), values)


def _is_later_call(name: str, first: str) -> bool:
    """The older exporter names the calls of one module /norm/Mul, /norm_1/Mul and so on."""
    parts, first_parts = name.split("/"), first.split("/")
    is_alike = all(a in (b, re.sub(r"_\d+$", "", b)) for a, b in zip(first_parts, parts))
    return len(parts) == len(first_parts) > 2 and parts[:-1] != first_parts[:-1] and is_alike
