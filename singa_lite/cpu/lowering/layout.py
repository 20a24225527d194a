"""Where each value lies in memory. Users see NCHW; images are stored channels-last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import cast

from singa_lite import backend
from singa_lite.backend import Shape, Window
from singa_lite.backend.sizes import Dim, same
from singa_lite.cpu.runtime.varying import typical
from singa_lite.cpu.runtime.views import Axes, View, is_long
from singa_lite.ir.value import CONSTANT, HOST_RESULT, INPUT, Graph, Value, users_of

_IMAGES = (backend.conv, backend.conv_transpose, backend.integer_conv)
_MATRICES = (backend.matmul, backend.integer_matmul)
_DEEPEST_NESTING = 32
_CHEAP_TO_COPY = 1 << 13
_ENOUGH_CHANNELS = 3
"""With this many, vectors along the channels are fuller than vectors along a window's taps."""


def channels_last(rank: int) -> Axes:
    return (0, *range(2, rank), 1)


def filters_last(rank: int) -> Axes:
    return (*range(2, rank), 1, 0)


def unfolded(image: View, window: Window) -> View:
    size, strides = cast(Shape, image.shape[2:]), cast(Shape, image.strides)
    shape = (*image.shape[:2], *window.output_size(size), *window.kernel)
    return image.strided(shape, window.unfolded_strides(strides))


def with_axes(order: Sequence[int], axis: int, count: int) -> list[int]:
    """`order`, after `axis` has been replaced by `count` axes."""
    spans = [range(a, a + count) if a == axis else [a + (count - 1) * (a > axis)] for a in order]
    return [a for span in spans for a in span]


def _samples(value: Value) -> bool:
    """Whether it reads chosen pixels of an image."""
    if value.primitive is backend.take:
        return bool(value.inputs[0].ndim > 3 and value.settings["axis"] > 1)
    if value.primitive in (backend.conv, backend.conv_weight_gradient):  # If it is depthwise.
        return bool(same(value.settings["groups"], value.inputs[0].shape[1]))
    return value.primitive is backend.unfold


def _is_identity(embedding: Value) -> bool:
    steps = [r.step for r in embedding.settings["region"]]
    return same(embedding.shape, embedding.inputs[0].shape) and all(step == 1 for step in steps)


def _corner_in(whole: Value, part: Value) -> list[Dim] | None:
    """Where `part` starts in `whole`, if it lies there once and without gaps."""
    if whole.primitive is backend.embed:
        region: backend.Region = whole.settings["region"]
        return [r.start for r in region] if all(r.step == 1 for r in region) else None
    if whole.primitive is not backend.concatenate or whole.inputs.count(part) > 1:
        return None
    axis = whole.settings["axis"]
    # An axis of size 1 has no place in the order, so it cannot tell where the whole's belongs.
    if axis > 0 and not is_long(part.shape[axis]):
        return None
    start = sum(x.shape[axis] for x in whole.inputs[: whole.inputs.index(part)])
    return [start if a == axis else 0 for a in range(part.ndim)]


def _merged_by(user: Value, value: Value) -> Shape | None:
    if user.primitive is backend.scatter and user.inputs[2] is value:
        axis = user.settings["axis"]
        return (*user.shape[:axis], user.inputs[1].size, *user.shape[axis + 1 :])
    return user.shape if user.primitive is backend.reshape else None


def _reshaped_order(order: Sequence[int], old: Shape, new: Shape, wanted: Shape) -> list[int]:
    """An order for `wanted`, which is either shape of a reshape, given the `order` of the old one.

    The axes that the reshape mixes lie together, where the innermost of them lay.
    """
    cuts = {*accumulate(old, mul)} & {*accumulate(new, mul)}

    def groups(shape: Shape) -> list[Dim]:
        """For each axis, the last cut before it. Axes that share one are mixed."""
        found: list[Dim] = [0]
        for elements in accumulate(shape, mul, initial=1):
            found.append(elements if elements in cuts else found[-1])
        return found[1:]

    old_groups, wanted_groups = groups(old), groups(wanted)
    places = {old_groups[axis]: place for place, axis in enumerate(order) if is_long(old[axis])}
    return sorted(range(len(wanted)), key=lambda axis: places.get(wanted_groups[axis], -1))


def _column_major_gradients(
    updates: Mapping[Value, Value], inputs: Mapping[Value, View]
) -> set[Value]:
    """The matrices that must lie transposed for the weights that they update to stay as they lie.

    Otherwise a table that is tied to a head would turn, and with it all the rows taken from it.
    """
    seen: set[tuple[Value, bool]] = set()
    pending = [(new, inputs[old].order == (1, 0)) for old, new in updates.items() if new.ndim == 2]
    while pending:
        value, is_turned = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        if value.primitive is backend.transpose:
            pending.append((value.inputs[0], is_turned != (value.settings["axes"] == (1, 0))))
        elif isinstance(value.primitive, backend.Elementwise) or value.primitive is backend.scatter:
            pending += [(x, is_turned) for x in value.inputs if same(x.shape, value.shape)]
    return {value for value, is_turned in seen if is_turned}


class Layout:
    """`views` gives every value a place, whether or not fusion leaves it to be stored there.

    Inputs lie as `expected`, except that state and small filters take the order that suits them.
    """

    def __init__(self, graph: Graph, expected: Sequence[View], state: Sequence[Value]) -> None:
        self.values = graph.values()
        self.users, self.ends = users_of(self.values), graph.ends()
        self._inputs = dict(zip(graph.inputs, expected))
        for weight in {*state, *[x for x in graph.inputs if typical(x.size) <= _CHEAP_TO_COPY]}:
            if any(u.primitive in _IMAGES and u.inputs[1] is weight for u in self.users[weight]):
                self._inputs[weight] = View.new(
                    weight.shape, weight.dtype, filters_last(weight.ndim)
                )
        self._column_major = _column_major_gradients(graph.updates, self._inputs)
        self._assign()
        # State that lies as its update does can be overwritten in place.
        self._inputs |= {old: self.views[new].like() for old, new in graph.updates.items()}
        if not all(self._inputs[old].same_places(self.views[old]) for old in graph.updates):
            self._assign()

    def _assign(self) -> None:
        self.views: dict[Value, View] = {}
        self.aliases: set[Value] = set()
        """Values that are another view of their input, and so cost nothing."""
        self._nesting = 0
        self._firm: set[Value] = set()
        """Values whose order a product or a convolution chose. Their users keep that order."""
        for value in self.values:
            if value in self.views:
                continue
            if value.primitive is INPUT:
                self.views[value] = view = self._inputs[value]
                if view.order != View.new(view.shape, view.dtype).order:
                    self._firm.add(value)
            elif value.primitive is CONSTANT:
                self.views[value] = View.constant(value.settings["array"])
            elif value.primitive is backend.check:  # It has a step to run, but stores nothing.
                self.views[value] = self.views[value.inputs[0]]
            elif (alias := self._alias(value)) is not None:
                self.views[value] = alias
                self.aliases.add(value)
                self._follow(value, value.inputs[0])
            else:
                self._place(value, self._ready_to_merge(value, self._order(value)))

    def _alias(self, value: Value) -> View | None:
        if not value.inputs:
            return None
        source = self.views[value.inputs[0]]
        match value.primitive:
            case backend.embed if _is_identity(value):
                return source if source.strides[1:2] == (1,) else None
            case backend.barrier:
                return source
            case backend.reshape:
                return source.reshape(value.shape)
            case backend.transpose:
                return source.transpose(*value.settings["axes"])
            case backend.broadcast_to:
                return source.broadcast_to(value.shape)
            case backend.slice:
                return source.slice(value.settings["region"])
            case backend.unfold:
                return unfolded(source, value.settings["window"].unpadded())
        return None

    def _place(self, value: Value, order: Sequence[int]) -> None:
        """A value that is about to be padded or joined is written straight into the larger one."""
        sampled = value.primitive is backend.embed and any(map(_samples, self.users[value]))
        if (sampled or value.primitive is backend.fold) and typical(
            value.shape[1]
        ) >= _ENOUGH_CHANNELS:
            order = channels_last(value.ndim)
            self._firm.add(value)
        view = View.new(value.shape, value.dtype, order)
        for user in self.users[value] if value not in self.ends else ():
            if (corner := _corner_in(user, value)) is None or self._nesting > _DEEPEST_NESTING:
                continue
            if user not in self.views:
                self._firm.update([user] if value in self._firm else [])
                self._nesting += 1
                self._place(user, order)
                self._nesting -= 1
            inside = self.views[user]
            for axis, (start, length) in enumerate(zip(corner, value.shape)):
                inside = inside.along(axis, start, length)
            if inside.order == view.order:
                view = inside
                break
        self.views[value] = view

    def _ready_to_merge(self, value: Value, order: Sequence[int]) -> Sequence[int]:
        """Axes that a user will merge lie side by side, if the innermost one can stay so."""
        for user in self.users[value] if isinstance(value.primitive, backend.Elementwise) else ():
            if shape := _merged_by(user, value):
                merged = _reshaped_order(order, value.shape, shape, value.shape)
                return merged if merged[-1:] == list(order[-1:]) else order
        return order

    def _follow(self, value: Value, source: Value) -> Axes:
        if source in self._firm:
            self._firm.add(value)
        return self.views[source].order

    def _order(self, value: Value) -> Sequence[int]:
        order: Sequence[int]
        primitive, rank = value.primitive, value.ndim
        if primitive in (*_IMAGES, *_MATRICES, backend.conv_weight_gradient):
            self._firm.add(value)
            if primitive in _MATRICES:
                return (1, 0) if value in self._column_major else self._order_for_reshape(value)
            return channels_last(rank) if primitive in _IMAGES else filters_last(rank)
        if primitive is HOST_RESULT and any(
            user.primitive is backend.transpose for user in self.users[value]
        ):
            self._firm.add(value)  # The host chose this order, as DistOpt does for filters.
        if isinstance(primitive, backend.Elementwise | backend.Reduction):
            return self._order_of_largest(value, value.inputs)
        match primitive:
            case backend.embed | backend.concatenate:
                return self._order_of_largest(value, value.inputs)
            case backend.scatter if not value.settings["add"]:  # So that it can work in place.
                return self._order_of_largest(value, value.inputs[:1])
            case backend.scatter if value.inputs[2] in self._firm and value.inputs[1].ndim > 1:
                axis, added = value.settings["axis"], value.inputs[1].ndim - 1
                order = self._follow(value, value.inputs[2])
                return [a - added * (a > axis) for a in order if not axis < a <= axis + added]
            case backend.scatter:
                return self._order_of_largest(value, value.inputs[::2])
            case backend.reshape if (x := value.inputs[0]) in self._firm:
                source = self.views[x].order
                order = _reshaped_order(source, x.shape, value.shape, value.shape)
                if same(value.shape[order[-1]], x.shape[source[-1]]):  # The copy keeps its vectors.
                    self._firm.add(value)
                    return order
            case backend.fold:
                return [axis for axis in self._follow(value, value.inputs[0]) if axis < rank]
            case backend.take if value.inputs[1].ndim:
                order = self._order_of_largest(value.inputs[0], value.inputs[:1])
                self._follow(value, value.inputs[0])
                return with_axes(order, value.settings["axis"], value.inputs[1].ndim)
        return range(rank)

    def _order_for_reshape(self, product: Value) -> Sequence[int]:
        """Attention heads are transposed and then merged, which is free if they lie so already."""
        perm, value = list(range(product.ndim)), product
        while len(users := self.users[value]) == 1:
            (value,) = users
            if value.primitive is backend.transpose:
                perm = [perm[axis] for axis in value.settings["axes"]]
            elif value.primitive is backend.reshape and perm[-1] >= product.ndim - 2:
                return perm
            elif not isinstance(value.primitive, backend.Elementwise) or value.ndim != len(perm):
                break
        return range(product.ndim)

    def _order_of_largest(self, value: Value, candidates: Sequence[Value]) -> Sequence[int]:
        """Follow the operand that it would cost most to read in another order than its own."""

        def long_axes(x: Value) -> int:
            view = self.views[x]
            return len(
                [n for n, s in zip(view.shape, view.strides) if is_long(n) and not same(s, 0)]
            )

        def gives_order(x: Value) -> bool:
            """A broadcast operand has too few axes to give an order, unless it is an image."""
            whole = long_axes(x) >= len([n for n in value.shape if is_long(n)])
            return x.ndim == value.ndim and (whole or (x in self._firm and long_axes(x) > 2))

        sources = sorted(filter(gives_order, candidates), key=lambda x: x not in self._firm)
        return self._follow(value, sources[0]) if sources else range(value.ndim)
