"""From scheduled values to launches of kernels, or where there is none, to steps on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from singa_lite import backend
from singa_lite.backend import NumpyArray, Primitive
from singa_lite.graph.fusion import Group, Schedule
from singa_lite.graph.layout import Layout, channels_last, filters_last, unfolded, with_axes
from singa_lite.graph.passes.convolutions import suits_winograd
from singa_lite.graph.value import HOST_CALL, HOST_RESULT, Value
from singa_lite.native import convolution, copies, indexing, loops, products, winograd
from singa_lite.native.launch import Launch
from singa_lite.native.loops import Formula, Step
from singa_lite.native.values import supports
from singa_lite.native.views import View


@dataclass
class HostStep:
    """Python in the middle of a plan: `outputs = function(*inputs)`. None discards a result."""

    function: Callable[..., Sequence[Any]]
    inputs: list[View]
    outputs: list[View | None]
    label: str
    users_code: bool = False

    def views(self) -> list[View]:
        return [view for view in (*self.inputs, *self.outputs) if view is not None]


class StalePlan(Exception):
    """Users' code returned other shapes than it did when it was traced."""


def lower(schedule: Schedule) -> list[Launch | HostStep]:
    views = schedule.layout.views
    steps: list[Launch | HostStep] = []
    packed: dict[Value, View] = {}
    for step in schedule.steps:
        if isinstance(step, Group):
            steps += _lower_group(step, schedule)
        elif step.primitive is HOST_CALL:
            steps.append(_lower_host_call(step, schedule))
        elif step.primitive is not HOST_RESULT:
            inputs = [views[x] for x in step.inputs]
            if _is_reused_weight(step, schedule.layout) and products.can_pack(inputs[1]):
                if step.inputs[1] not in packed:
                    packed[step.inputs[1]], packing = products.packed(inputs[1])
                    steps += packing
                steps += products.matmul_packed(inputs[0], packed[step.inputs[1]], views[step])
            else:
                steps += _lower_alone(step, views[step], inputs)
    return steps


def _is_reused_weight(value: Value, layout: Layout) -> bool:
    """Whether `value` is one of many products with the same matrix, as in a recurrent layer."""
    if value.primitive is not backend.matmul or value.ndim != 2 or not _is_real(value.dtype):
        return False
    return len(layout.users[value.inputs[1]]) > 3 and layout.views[value].strides[1] == 1


def _lower_group(group: Group, schedule: Schedule) -> list[Launch]:
    views, members = schedule.layout.views, set(group.roots)
    steps: list[Step] = []
    inputs: list[View] = []
    numbers: dict[Value, int] = {}

    def number(value: Value) -> int:
        if value not in numbers:
            if value in members or value in schedule.inlined:
                steps.append(
                    Step(value.primitive.name, tuple(map(number, value.inputs)), value.dtype)
                )
            else:
                steps.append(Step("load", (len(inputs),), value.dtype))
                inputs.append(views[value])
            numbers[value] = len(steps) - 1
        return numbers[value]

    if (folded := group.roots[0]).primitive is backend.fold:
        patches, window = number(group.domain), folded.settings["window"]
        target = unfolded(views[folded], window)
        overlaps = any(span > stride for span, stride in zip(window.spans, window.strides))
        formula = Formula(tuple(steps), (patches,), adds=overlaps)
        shared = range(2, target.ndim) if overlaps else ()
        clearing = copies.fill(views[folded], 0) if overlaps or target.size < folded.size else []
        return clearing + loops.loop(formula, inputs, [target], target, shared)
    kept = [root for root in group.roots if root in schedule.stored]
    results = tuple(map(number, kept))
    outputs = [views[root] for root in kept]
    return loops.loop(
        Formula(tuple(steps), results), inputs, outputs, views[group.domain], group.axes
    )


def _lower_host_call(call: Value, schedule: Schedule) -> HostStep:
    views, specs = schedule.layout.views, call.settings["specs"]
    used = {result.settings["position"]: views[result] for result in schedule.layout.users[call]}

    def checked(*arrays: NumpyArray) -> Sequence[Any]:
        # The arena is reused, and users' code may keep what it is given.
        results: Sequence[Any] = call.settings["function"](*[array.copy() for array in arrays])
        if tuple(None if x is None else backend.spec_of(x) for x in results) != specs:
            raise StalePlan
        return results

    inputs, outputs = [views[x] for x in call.inputs], [*map(used.get, range(len(specs)))]
    if call.settings["declared"]:
        return HostStep(call.settings["function"], inputs, outputs, "host call")
    return HostStep(checked, inputs, outputs, "host call", users_code=True)


def _lower_alone(value: Value, y: View, xs: list[View]) -> Sequence[Launch | HostStep]:
    name = value.primitive.name
    on_host = HostStep(lambda *arrays: [value.compute(arrays)], xs, [y], f"{name} (NumPy)")
    if value.primitive not in _KERNELS or not _KERNELS[value.primitive][0](y.dtype):
        return [on_host]
    launches = _KERNELS[value.primitive][1](y, *xs, **value.settings)
    can_fail = value.primitive in (backend.check_bounds, backend.take, backend.scatter)
    return [
        replace(launch, label=launch.label or name, explain=on_host if can_fail else None)
        for launch in launches
        if math.prod(launch.grid)
    ]


Planner = Callable[..., list[Launch]]
_KERNELS: dict[Primitive, tuple[Callable[[Any], bool], Planner]] = {}


def _lowers(
    primitive: Primitive, accepts: Callable[[Any], bool] = lambda dtype: True
) -> Callable[[Planner], Planner]:
    return lambda planner: _KERNELS.setdefault(primitive, (accepts, planner))[1]


def _is_real(dtype: Any) -> bool:
    return dtype.char in "fd"


def _reshaped(x: View, shape: Sequence[int], launches: list[Launch]) -> View:
    """x as `shape`, by way of a copy if it has to be."""
    view = x.reshape(shape)
    if view is None:
        view = View.new(shape, x.dtype)
        launches += _reshape(view, x)
    return view


@_lowers(backend.reshape)
def _lower_reshape(y: View, x: View, shape: Any) -> list[Launch]:
    return _reshape(y, x)


def _reshape(y: View, x: View) -> list[Launch]:
    if (target := y.reshape(x.shape)) is not None:
        return copies.copy(x, target)
    between = View.new(y.shape, y.dtype)
    return _reshape(between, x) + copies.copy(between, y)


@_lowers(backend.concatenate)
def _lower_concatenate(y: View, *xs: View, axis: int) -> list[Launch]:
    launches, start = [], 0
    for x in xs:
        part = y.along(axis, range(start, start := start + x.shape[axis]))
        launches += copies.copy(x, part)
    return launches


@_lowers(backend.embed)
def _lower_embed(y: View, x: View, shape: Any, region: backend.Region, fill: float) -> list[Launch]:
    inside = y.slice(region)
    copying = copies.copy(x, inside)
    if any(r.step != 1 for r in region):
        return copies.fill(y, fill) + copying
    for axis in y.order:
        for border in range(region[axis].start), range(region[axis].stop, y.shape[axis]):
            copying += copies.fill(y.along(axis, border), fill)
        y = y.along(axis, region[axis])
    return copying


@_lowers(backend.check_bounds)
def _lower_check_bounds(y: View, x: View, low: int, high: int, subject: str) -> list[Launch]:
    launches: list[Launch] = []
    flat = _reshaped(x, [x.size], launches)
    return launches + _into(y, [y.size], lambda out: indexing.check_bounds(flat, out, low, high))


def _three_axes(
    x: View, order: Sequence[int], axis: int, count: int, launches: list[Launch]
) -> View:
    """x as (before, along, after), where `along` is the `count` axes that replace `axis`."""
    x = x.transpose(*with_axes(order, axis, count))
    start = list(order).index(axis)
    spans = x.shape[:start], x.shape[start : start + count], x.shape[start + count :]
    return _reshaped(x, [*map(math.prod, spans)], launches)


@_lowers(backend.take, supports)
def _lower_take(y: View, x: View, indices: View, axis: int) -> list[Launch]:
    launches: list[Launch] = []
    source = _three_axes(x, x.order, axis, 1, launches)
    flat = _reshaped(indices, [indices.size], launches)
    target = y.transpose(*with_axes(x.order, axis, indices.ndim))
    shape = (source.shape[0], indices.size, source.shape[2])
    return launches + _into(target, shape, lambda out: indexing.take(source, flat, out))


@_lowers(backend.scatter, lambda dtype: supports(dtype) and dtype.kind != "b")
def _lower_scatter(
    y: View, x: View, indices: View, updates: View, axis: int, add: bool
) -> list[Launch]:
    launches: list[Launch] = []
    source = _three_axes(updates, y.order, axis, indices.ndim, launches)
    flat = _reshaped(indices, [indices.size], launches)

    def write(out: View) -> list[Launch]:
        return _reshape(out, x.transpose(*y.order)) + indexing.scatter(out, flat, source, add)

    shape = (source.shape[0], y.shape[axis], source.shape[2])
    return launches + _into(y.transpose(*y.order), shape, write)


def _into(y: View, shape: Sequence[int], write: Callable[[View], list[Launch]]) -> list[Launch]:
    """`write` y as `shape`, by way of a copy if it has to be."""
    if (target := y.reshape(shape)) is not None:
        return write(target)
    between = View.new(shape, y.dtype)
    return write(between) + _reshape(y, between)


@_lowers(backend.matmul, _is_real)
def _lower_matmul(y: View, a: View, b: View) -> list[Launch]:
    return products.matmul(a, b, y)


@_lowers(backend.conv, _is_real)
def _lower_conv(y: View, x: View, w: View, window: backend.Window, groups: int) -> list[Launch]:
    if not suits_winograd(w, y, window, groups):
        return convolution.forward(unfolded(x, window), w, y)
    return _by_winograd(x, w, y, *window.pads[:2])


@_lowers(backend.conv_transpose, _is_real)
def _lower_conv_transpose(
    x: View, y: View, w: View, window: backend.Window, groups: int, size: Any
) -> list[Launch]:
    if not suits_winograd(w, y, window, groups):
        return copies.fill(x, 0) + convolution.input_gradient(unfolded(x, window), w, y)
    flipped = w.transpose(1, 0, 2, 3).along(2, range(2, -1, -1)).along(3, range(2, -1, -1))
    return _by_winograd(y, flipped, x, 2 - window.pads[0], 2 - window.pads[1])


def _by_winograd(x: View, w: View, y: View, top: int, left: int) -> list[Launch]:
    launches: list[Launch] = []
    x = copies.contiguous_along(x, channels_last(4), launches)
    w = copies.contiguous_along(w, filters_last(4), launches)
    return launches + winograd.convolve(x, w, y, top, left)


@_lowers(backend.conv_weight_gradient, _is_real)
def _lower_weight_gradient(
    w: View, x: View, y: View, window: backend.Window, groups: int
) -> list[Launch]:
    if not suits_winograd(w, y, window, groups):
        return convolution.weight_gradient(unfolded(x, window), w, y)
    launches: list[Launch] = []
    x, y = (copies.contiguous_along(image, channels_last(4), launches) for image in (x, y))
    return launches + winograd.weight_gradient(x, w, y, *window.pads[:2])
