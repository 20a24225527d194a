"""Reading and writing positions that come from data."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_io.builder import Builder
from onnx_io.errors import ModelError
from onnx_io.table import Node, reads, writes
from singa_lite import Tensor, backend, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.axes import filled, positions, with_size
from singa_lite.ops.rearranging import moveaxis


def _as_rows(x: Tensor, indices: Tensor, batch_rank: int = 0) -> tuple[Tensor, Tensor]:
    """x with its indexed axes merged into one, and the row there that each index tuple names."""
    depth = batch_rank + indices.shape[-1]
    if depth > x.ndim or x.shape[:batch_rank] != indices.shape[:batch_rank]:
        raise ModelError(f"Indices of shape {indices.shape} do not fit data of shape {x.shape}.")
    rows = ag.as_tensor(0).broadcast_to(indices.shape[:-1])
    for axis, n in enumerate(x.shape[:depth]):
        if axis < batch_rank:
            index = positions(n, axis, rows.ndim)
        else:
            within = ag.CheckBounds(-n, n, f"Axis {axis} needs indices")
            index = within(indices[..., axis - batch_rank])
        rows = rows * n + index
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]), rows


@reads("GatherND")
def read_gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return ag.Gather()(*_as_rows(x, indices, node["batch_dims"] or 0))


@reads("ScatterND")
def read_scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    table, rows = _as_rows(x, indices)
    reduction = node["reduction"] or "none"
    if reduction in ("none", "add"):
        return ag.Scatter(add=reduction == "add")(table, rows, updates).reshape(x.shape)
    shape = (rows.size, *table.shape[1:])
    each = rows.reshape(rows.size, *[1] * (table.ndim - 1)).broadcast_to(shape)
    return ag.ScatterElements(0, reduction)(table, each, updates.reshape(shape)).reshape(x.shape)


@writes(ag.Scatter)
def write_scatter(builder: Builder, op: ag.Scatter, x: str, *_: str) -> str:
    """ScatterND would need no broadcast, but onnxruntime's threads race on its repeated indices."""
    target, indices, updates = builder.inputs
    axis = op.axis % target.ndim
    shape = with_size(target.shape, axis, indices.size)
    places = indices.astype(dtypes.int64).reshape(indices.size, *[1] * (target.ndim - 1 - axis))
    operands = map(builder.name_of, (places.broadcast_to(shape), updates.reshape(shape)))
    return builder.node(
        "ScatterElements", x, *operands, axis=axis, reduction="add" if op.add else None
    )


@reads("TensorScatter")
def read_tensor_scatter(
    node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    table, update = moveaxis(cache, node["axis"], 1), moveaxis(update, node["axis"], 1)
    batch, length = table.shape[:2]
    steps = positions(update.shape[1], 1, 2) + (0 if starts is None else starts.reshape(batch, 1))
    if node["mode"] == "circular":
        steps = steps % length
    written = ag.replace_at(table, (positions(batch, 0, 2), steps), update)
    return moveaxis(written, 1, node["axis"])


@reads("ReverseSequence")
def read_reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    by_sample = moveaxis(x, node["batch_axis"], 0)
    batch, longest = by_sample.shape[:2]
    within = ag.CheckBounds(0, longest + 1, "ReverseSequence needs lengths")
    ends = within(lengths.reshape(batch, 1))
    steps = positions(longest, 1, 2)
    y = by_sample[positions(batch, 0, 2), ag.where(steps < ends, ends - 1 - steps, steps)]
    return moveaxis(y, 0, node["batch_axis"])


@reads("Trilu")
def read_trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    above = positions(x.shape[-1], 1, 2) - positions(x.shape[-2], 0, 2)
    diagonal = 0 if k is None else k.reshape(())
    kept = above >= diagonal if node["upper"] else above <= diagonal
    return ag.Where()(kept, x, filled(0, x, ()))


def _along_axis(node: Node, x: Tensor) -> tuple[Tensor, int]:
    """Without an axis, these operators work on the flattened tensor."""
    if node["axis"] is None:
        return x.flatten(), 0
    return x, backend.normalize_axis(node["axis"], x.ndim)


@reads("Compress")
def read_compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    x, axis = _along_axis(node, x)
    return ag.gather(x, axis, ag.NonZero()(condition[: x.shape[axis]])[0])


@reads("Unique")
def read_unique(node: Node, x: Tensor) -> Sequence[Tensor]:
    """The gradient goes to the first of equal values."""
    x, axis = _along_axis(node, x)
    values = x.numpy()
    # Ranks stand in for the values, since NumPy cannot compare slices of every dtype.
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis)
    order = np.arange(len(first)) if node["sorted"] else np.argsort(first)
    found = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return ag.gather(x, axis, found[0]), *[Tensor(array, np.int64) for array in found]
