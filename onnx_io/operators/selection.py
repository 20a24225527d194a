"""Elementwise gathers and scatters, ranks, running totals, blocks and Einsum."""

from collections.abc import Sequence

from onnx_io.builder import Builder
from onnx_io.limits import check_size
from onnx_io.table import (
    Mapping,
    Node,
    add,
    add_readers,
    add_writers,
    number,
    reads,
    setting,
    writes,
)
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag

add(
    Mapping(ag.GatherElements, "GatherElements", since=11),
    Mapping(ag.DepthToSpace, "DepthToSpace"),
    Mapping(ag.Einsum, "Einsum", since=12),
)
add_readers(
    Mapping(ag.ScatterElements, "ScatterElements", since=11),
    Mapping(ag.SpaceToDepth, "SpaceToDepth"),
)
add_writers(
    Mapping(ag.Tile, "Tile", since=6, as_inputs={"repeats": 1}),
    Mapping(ag.CumSum, "CumSum", since=11, as_inputs={"axis": 1}),
)


@reads("Tile", since=6)
def read_tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    return ag.Tile(setting(repeats.flatten()))(x)


@reads("Scatter")
def read_scatter(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return ag.scatter_elements(x, indices, updates, node["axis"])


@writes(ag.ScatterElements, since=11)
def write_scatter_elements(builder: Builder, op: ag.ScatterElements, *inputs: str) -> str | None:
    if builder.opset < {"max": 18, "min": 18, "mean": 29}.get(op.reduction, 0):
        return None
    x, indices, updates = builder.inputs
    names = inputs[0], _as_int64(builder, indices), builder.name_of(updates.astype(x.dtype))
    reduction = None if op.reduction == "none" else op.reduction
    return builder.node("ScatterElements", *names, axis=op.axis, reduction=reduction)


@writes(ag.ScatterReduce, since=18)
def write_scatter_reduce(builder: Builder, op: ag.ScatterReduce, *inputs: str) -> str:
    rows = _as_int64(builder, builder.inputs[1].unsqueeze(-1))
    return builder.node("ScatterND", inputs[0], rows, inputs[2], reduction=op.reduction)


def _as_int64(builder: Builder, x: Tensor) -> str:
    return builder.name_of(x.astype(dtypes.int64))


@writes(ag.SpaceToDepth)
def write_space_to_depth(builder: Builder, op: ag.SpaceToDepth, x: str) -> str | None:
    if op.mode != "DCR" and builder.opset < 28:
        return None
    mode = None if op.mode == "DCR" else op.mode
    return builder.node("SpaceToDepth", x, blocksize=op.blocksize, mode=mode)


@reads("CumSum", since=11)
def read_cumsum(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    return ag.CumSum(axis.item(), node["exclusive"], node["reverse"])(x)


@reads("TopK")
def read_top_k(node: Node, x: Tensor, k: Tensor | None = None) -> Sequence[Tensor]:
    return ag.topk(x, node["k"] if k is None else number(k), node["axis"], node["largest"] != 0)


@writes(ag.TopK, ag.TopIndices, since=11)
def write_top_k(builder: Builder, op: ag.TopK | ag.TopIndices, x: str) -> Sequence[str]:
    k = builder.setting((op.k,))
    outputs = builder.nodes("TopK", x, k, count=2, axis=op.axis, largest=op.largest)
    return outputs if isinstance(op, ag.TopK) else outputs[1:]


@reads("OneHot")
def read_one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count = int(depth.item())
    check_size((max(indices.size, 1), count), dtypes.int64)
    return ag.onehot(node["axis"], indices, count, values)


@writes(ag.OneHot, since=11)
def write_one_hot(builder: Builder, op: ag.OneHot, indices: str, values: str) -> str | None:
    if builder.dtype(values) not in (dtypes.float32, dtypes.int64):  # onnxruntime has no others.
        return None
    indices = _as_int64(builder, builder.inputs[0])
    return builder.node("OneHot", indices, builder.setting(op.depth), values, axis=op.axis)
