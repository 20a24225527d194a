"""Resize and Upsample."""

from collections.abc import Sequence
from dataclasses import fields
from typing import TypeVar

import numpy as np

from onnx_io.builder import Builder
from onnx_io.errors import ModelError
from onnx_io.limits import check_size
from onnx_io.table import Node, reads, setting, writes
from singa_lite import Tensor, backend, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.resize import rounded_to

Number = TypeVar("Number", int, float)

_SETTINGS = [
    field.name for field in fields(ag.Resize) if field.name not in ("scales", "sizes", "roi")
]


def _resized(op: ag.Resize, x: Tensor) -> Tensor:
    # Axes change one by one, so one may grow before another shrinks.
    longest = [backend.larger(before, after) for before, after, _ in op.extents(x.shape)]
    check_size(longest, dtypes.int64)
    if dtypes.is_integer(x.dtype) and op.mode == "linear" and not op.antialias:
        # ONNX names no rounding, and onnxruntime drops the fraction. The nudge keeps a whole number
        # from falling to the next one through rounding error.
        return (op(x.astype(dtypes.float64)) * (1 + 1e-12)).astype(x.dtype)
    return op(x)


@reads("Upsample", "Resize")
def read_upsample(node: Node, x: Tensor, scales: Tensor | None = None) -> Tensor:
    """Before opset 11 the first samples are aligned, and shrinking rounds positions up."""
    factors, mode = node["scales"] or setting(scales), node["mode"].removeprefix("bi")
    if mode == "nearest" and min(factors, default=1) < 1:
        x = _resized(
            ag.Resize(tuple(min(s, 1) for s in factors), None, mode, "asymmetric", "ceil"), x
        )
        factors = tuple(max(s, 1) for s in factors)
    return _resized(ag.Resize(factors, None, mode, "asymmetric", "floor"), x)


@reads("Resize", since=11)
def read_resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    axes = [backend.normalize_axis(axis, x.ndim) for axis in node["axes"] or range(x.ndim)]

    def on_all_axes(
        values: Sequence[Number] | None, defaults: Sequence[Number]
    ) -> tuple[Number, ...]:
        if values and len(values) != len(axes):
            raise ModelError(f"Resize needs a value for each of {len(axes)} axes, not {values}.")
        given = dict(zip(axes, values or ()))
        return tuple(given.get(axis, n) for axis, n in enumerate(defaults)) if given else ()

    factors, lengths, region = setting(scales), setting(sizes), None
    if lengths and (policy := node["keep_aspect_ratio_policy"]) not in (None, "stretch"):
        ratios = [n / max(x.shape[axis], 1) for axis, n in zip(axes, lengths)]
        factors = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        lengths = [int(factors[0] * x.shape[axis] + 0.5) for axis in axes]
    if node["coordinate_transformation_mode"] == "tf_crop_and_resize" and (box := setting(roi)):
        region = on_all_axes(box[: len(axes)], [0] * x.ndim)
        region += on_all_axes(box[len(axes) :], [1] * x.ndim)
    settings = {name: node[name] for name in _SETTINGS if node[name] is not None}
    extents = on_all_axes(factors, [1.0] * x.ndim) or None, on_all_axes(lengths, x.shape) or None
    return _resized(ag.Resize(*extents, roi=region, **settings), x)


@writes(ag.Resize, since=13)
def write_resize(builder: Builder, op: ag.Resize, x: str) -> str | None:
    if op.scales and op.sizes:
        return None
    example = builder.inputs[0]
    if op.mode != "nearest" and not dtypes.is_float(example.dtype):  # We round; runtimes may not.
        return builder.name_of(rounded_to(example.dtype, op(example.astype(dtypes.float32))))
    roi, scales = (
        builder.constant(np.array(v, np.float32)) if v else "" for v in (op.roi, op.scales)
    )
    attributes = {name: getattr(op, name) for name in _SETTINGS}
    return builder.node("Resize", x, roi, scales, builder.setting(op.sizes), **attributes)
