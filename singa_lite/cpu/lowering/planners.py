"""The primitives that have kernels of their own, and how each is planned."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from singa_lite import backend, dtypes
from singa_lite.backend import Primitive, Shape
from singa_lite.backend.attention import attention, attention_gradient
from singa_lite.backend.cached_attention import cached_attention
from singa_lite.backend.sizes import Dim, same
from singa_lite.cpu.kernels import attention as attention_kernels
from singa_lite.cpu.kernels import cached_attention as cached_attention_kernels
from singa_lite.cpu.kernels import (
    convolution,
    copies,
    depthwise,
    indexing,
    offsets,
    products,
    scans,
    winograd,
)
from singa_lite.cpu.kernels.epilogues import Epilogue
from singa_lite.cpu.kernels.products import words
from singa_lite.cpu.kernels.products.bfloat16 import numbers_for
from singa_lite.cpu.kernels.products.formats import Format
from singa_lite.cpu.language.expressions import supports
from singa_lite.cpu.lowering.layout import channels_last, filters_last, unfolded, with_axes
from singa_lite.cpu.lowering.passes.convolutions import FEW_CHANNELS, winograd_flag
from singa_lite.cpu.runtime.launch import Launch, Undo, either
from singa_lite.cpu.runtime.views import View, evenly_spaced
from singa_lite.dtypes import DType, is_half

Planned = list[Launch] | None
"""None if only NumPy will do."""
Planner = Callable[..., Planned]
PlannerT = TypeVar("PlannerT", bound=Planner)
_PLANNERS: dict[Primitive, tuple[Callable[[DType], bool], Planner]] = {}


def _plans(
    primitive: Primitive, accepts: Callable[[DType], bool] = lambda dtype: True
) -> Callable[[PlannerT], PlannerT]:
    def register(planner: PlannerT) -> PlannerT:
        _PLANNERS[primitive] = accepts, planner
        return planner

    return register


def planned(primitive: Primitive, y: View, xs: Sequence[View], settings: dict[str, Any]) -> Planned:
    accepts, planner = _PLANNERS.get(primitive, (_is_real, None))
    return planner(y, *xs, **settings) if planner and accepts(y.dtype) else None


def _is_real(dtype: DType) -> bool:
    return dtype.char in "fd"


def _is_number(dtype: DType) -> bool:
    return supports(dtype) and dtype.kind != "b"


def _fits_an_integer(dtype: DType) -> bool:
    return dtype.itemsize <= 8


def _reshaped(x: View, shape: Sequence[Dim], launches: list[Launch]) -> View:
    """x as `shape`, by way of a copy if it has to be."""
    view = x.reshape(shape)
    if view is None:
        view = View.new(shape, x.dtype)
        launches += _reshape(view, x)
    return view


@_plans(backend.reshape)
def _plan_reshape(y: View, x: View, shape: Shape) -> list[Launch]:
    return _reshape(y, x)


def _reshape(y: View, x: View) -> list[Launch]:
    if (target := y.reshape(x.shape)) is not None:
        return copies.copy(x, target)
    between = View.new(y.shape, y.dtype)
    return _reshape(between, x) + copies.copy(between, y)


@_plans(backend.concatenate)
def _plan_concatenate(y: View, *xs: View, axis: int) -> list[Launch]:
    launches: list[Launch] = []
    start: Dim = 0
    for run in evenly_spaced([x for x in xs if not x.is_empty]):
        count, length = run.shape[0], run.shape[1 + axis]
        parts = y.along(axis, start, count * length).split(axis, count, length)
        start += count * length
        others = [a for a in range(parts.ndim) if a != axis]
        launches += copies.copy(run, parts.transpose(axis, *others))
    return launches


@_plans(backend.embed)
def _plan_embed(
    y: View, x: View, shape: Shape, region: backend.Region, fill: float
) -> list[Launch]:
    inside = y.slice(region)
    copying = copies.copy(x, inside)
    if any(r.step != 1 for r in region):
        return copies.fill(y, fill) + copying
    for axis in y.order:
        start, stop = region[axis].start, region[axis].start + x.shape[axis]
        copying += copies.fill(y.along(axis, 0, start), fill)
        copying += copies.fill(y.along(axis, stop, y.shape[axis] - stop), fill)
        y = y.along(axis, start, x.shape[axis])
    return copying


@_plans(backend.iota, supports)
def _plan_iota(y: View, length: Dim, dtype: DType) -> list[Launch]:
    return offsets.ramp(y, 0, (1,))


@_plans(backend.size_value, supports)
def _plan_size_value(y: View, size: Dim, dtype: DType) -> list[Launch]:
    return offsets.ramp(y.strided([1], [1]), size, (0,))


@_plans(backend.check)
def _plan_check(y: View, x: View, holds: View, *details: View, **settings: Any) -> list[Launch]:
    launches: list[Launch] = []
    flat = _reshaped(holds, [holds.size], launches)
    return launches + indexing.check(flat)


def _three_axes(
    x: View, order: Sequence[int], axis: int, count: int, launches: list[Launch]
) -> View:
    """x as (before, along, after), where `along` is the `count` axes that replace `axis`."""
    x = x.transpose(*with_axes(order, axis, count))
    start = list(order).index(axis)
    spans = x.shape[:start], x.shape[start : start + count], x.shape[start + count :]
    return _reshaped(x, [*map(math.prod, spans)], launches)


@_plans(backend.take, _fits_an_integer)
def _plan_take(y: View, x: View, indices: View, axis: int) -> list[Launch]:
    x, y = copies.as_bits(x), copies.as_bits(y)
    launches: list[Launch] = []
    source = _three_axes(x, x.order, axis, 1, launches)
    flat = _reshaped(indices, [indices.size], launches)
    target = y.transpose(*with_axes(x.order, axis, indices.ndim))
    shape = (source.shape[0], indices.size, source.shape[2])
    return launches + _into(target, shape, lambda out: indexing.take(source, flat, out))


@_plans(backend.scatter, _fits_an_integer)
def _plan_scatter(y: View, x: View, indices: View, updates: View, axis: int, add: bool) -> Planned:
    if not add:
        x, y, updates = map(copies.as_bits, (x, y, updates))
    if not _is_number(y.dtype):
        return None
    launches: list[Launch] = []
    source = _three_axes(updates, y.order, axis, indices.ndim, launches)
    flat = _reshaped(indices, [indices.size], launches)

    def write(out: View) -> list[Launch]:
        writing = indexing.scatter(out, flat, source, add)
        if not (x.is_whole and y.is_whole and x.same_places(y)):
            return _reshape(out, x.transpose(*y.order)) + writing
        old = View.new(source.shape, y.dtype)
        undo = Undo(indexing.take(out, flat, old), indexing.scatter(out, flat, old, add=False))
        return [replace(copies.clone(x, y), undo=undo), *writing]

    shape = (source.shape[0], y.shape[axis], source.shape[2])
    return launches + _into(y.transpose(*y.order), shape, write)


def _into(y: View, shape: Sequence[Dim], write: Callable[[View], list[Launch]]) -> list[Launch]:
    """`write` y as `shape`, by way of a copy if it has to be."""
    if (target := y.reshape(shape)) is not None:
        return write(target)
    between = View.new(shape, y.dtype)
    return write(between) + _reshape(y, between)


def _scan(y: View, x: View, axis: int, walk: Callable[[View, View], list[Launch]]) -> list[Launch]:
    launches: list[Launch] = []
    source = _three_axes(x, y.order, axis, 1, launches)
    shape = (source.shape[0], y.shape[axis], source.shape[2])
    return launches + _into(y.transpose(*y.order), shape, partial(walk, source))


@_plans(backend.cumsum, _is_number)
def _plan_cumsum(y: View, x: View, axis: int) -> list[Launch]:
    return _scan(y, x, axis, scans.cumsum)


@_plans(backend.top_indices)
def _plan_top_indices(y: View, x: View, axis: int, count: int, largest: bool) -> Planned:
    if count > scans.MOST_RANKED or not _is_number(x.dtype):
        return None
    return _scan(y, x, axis, partial(scans.top_indices, largest=largest))


@_plans(backend.matmul, _is_real)
def _plan_matmul(
    y: View, a: View, b: View, then: Epilogue | None = None, rounded: bool = False
) -> list[Launch]:
    return products.matmul(a, b, y, then, numbers_for(y.dtype, rounded))


_plans(attention, _is_real)(attention_kernels.forward)
_plans(attention_gradient, _is_real)(attention_kernels.gradient)
_plans(cached_attention, _is_real)(cached_attention_kernels.plan)


@_plans(backend.conv, _is_real)
def _plan_conv(
    y: View,
    x: View,
    w: View,
    window: backend.Window,
    groups: int,
    then: Epilogue | None = None,
    rounded: bool = False,
) -> list[Launch]:
    if depthwise.suits(w.shape, groups):
        return _depthwise(y, x, w, window, then, rounded)

    def directly() -> list[Launch]:
        patches, padding = _patches(x, window)
        return padding + convolution.forward(patches, w, y, then, numbers_for(y.dtype, rounded))

    def by_winograd() -> list[Launch]:
        launches: list[Launch] = []
        image = copies.contiguous_along(x, channels_last(4), launches)
        filters = copies.contiguous_along(w, filters_last(4), launches)
        top, left = window.pads[:2]
        return launches + winograd.convolve(image, filters, y, top, left, then, rounded)

    return either(winograd_flag(x.dtype, w, y, window, groups), by_winograd, directly)


def _depthwise(
    y: View, x: View, w: View, window: backend.Window, then: Epilogue | None, rounded: bool
) -> list[Launch]:
    launches: list[Launch] = []
    if rounded and not is_half(w.dtype):
        exact, w = w, View.new(w.shape, dtypes.bfloat16, w.order)
        launches += words.converting_copy(exact, w)
    patches = unfolded(copies.contiguous_along(x, channels_last(x.ndim), launches), window)
    w = copies.contiguous_along(w, filters_last(w.ndim), launches)
    return launches + depthwise.convolve(patches, w, y, window, Format.plain(y.dtype), then)


def _patches(x: View, window: backend.Window) -> tuple[View, list[Launch]]:
    """x arrives padded, unless it is meant for Winograd's method at other sizes."""
    if all(same(pad, 0) for pad in window.pads):
        return unfolded(x, window), []
    size = cast(Shape, x.shape)
    shape = (*size[:2], *window.padded_size(size[2:]))
    padded = View.new(shape, x.dtype, channels_last(x.ndim))
    region = tuple(map(backend.Span, window.array_pads, size))
    return unfolded(padded, window.unpadded()), _plan_embed(padded, x, shape, region, 0)


@_plans(backend.conv_transpose, _is_real)
def _plan_conv_transpose(
    x: View,
    y: View,
    w: View,
    window: backend.Window,
    groups: int,
    size: Shape,
    rounded: bool = False,
) -> list[Launch]:
    launches, dense = copies.fill(x, 0), View.new(w.shape, w.dtype, filters_last(w.ndim))
    if w.shape[1] < FEW_CHANNELS and not w.same_places(dense):  # So that taps can join them.
        launches, w = launches + copies.copy(w, dense), dense
    overlap = (window.spans[0] - 1) // window.strides[0]
    numbers = numbers_for(x.dtype, rounded)
    return launches + convolution.input_gradient(unfolded(x, window), w, y, overlap, numbers)


@_plans(backend.conv_weight_gradient, _is_real)
def _plan_weight_gradient(
    w: View, x: View, y: View, window: backend.Window, groups: int, rounded: bool = False
) -> list[Launch]:
    if depthwise.suits(w.shape, groups):
        launches: list[Launch] = []
        x, y = (copies.contiguous_along(v, channels_last(v.ndim), launches) for v in (x, y))
        return launches + depthwise.weight_gradient(unfolded(x, window), w, y, window)

    def directly() -> list[Launch]:
        patches, padding = _patches(x, window)
        return padding + convolution.weight_gradient(patches, w, y, numbers_for(w.dtype, rounded))

    def by_winograd() -> list[Launch]:
        launches: list[Launch] = []
        image, gradient = (copies.contiguous_along(v, channels_last(4), launches) for v in (x, y))
        return launches + winograd.weight_gradient(image, w, gradient, *window.pads[:2])

    return either(winograd_flag(x.dtype, w, y, window, groups), by_winograd, directly)
