"""Deciding which elementwise and reduction primitives share a loop, and in what order all run."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from singa_lite import backend
from singa_lite.backend.sizes import same
from singa_lite.cpu.kernels import loops
from singa_lite.cpu.language import functions
from singa_lite.cpu.lowering.layout import Layout
from singa_lite.cpu.lowering.ordering import ordered
from singa_lite.cpu.runtime.varying import typical
from singa_lite.cpu.runtime.views import Axes, Storage, is_long
from singa_lite.dtypes import int8, is_half, uint8
from singa_lite.ir.control import may_raise
from singa_lite.ir.passes.casts import before_widening
from singa_lite.ir.value import CONSTANT, INPUT, Value

_MOST_INLINED, _MOST_PER_GROUP, _MOST_REPEATED = 48, 160, 8
_CACHED_ELEMENTS = 1 << 15


@dataclass(eq=False)
class FusionGroup:
    """One loop over the shape of `domain`. It computes `roots`, reducing along `axes`."""

    domain: Value
    axes: Axes = ()
    roots: list[Value] = field(default_factory=list)
    cost: int = 0
    uses_totals: bool = False
    repeated: list[Value] = field(default_factory=list)
    """Roots of earlier groups that this one computes again, from what it loads anyway."""


def is_reduction(value: Value) -> bool:
    return isinstance(value.primitive, backend.Reduction)


def _fusable(value: Value) -> bool:
    name = "sum" if value.primitive is backend.fold else value.primitive.name
    return functions.implements(name, *[x.dtype for x in (*value.inputs, value)])


def _domain(value: Value) -> Value:
    """The value whose elements the loop for `value` goes through."""
    return value if isinstance(value.primitive, backend.Elementwise) else value.inputs[0]


def _quantizes(value: Value) -> bool:
    is_narrowed = value.primitive is backend.cast and value.inputs[0].dtype.itemsize > 1
    return is_narrowed and value.dtype in (int8, uint8)


def _rounds_a_convolution(value: Value) -> bool:
    """A convolution that carries this writes half as much. It could not carry a reduction too."""
    is_rounding = value.primitive is backend.cast and is_half(value.dtype)
    is_large = typical(value.size) > _CACHED_ELEMENTS
    return is_rounding and is_large and value.inputs[0].primitive is backend.conv


class Fusion:
    """`steps` holds groups, and the values that run alone, in order.

    A value is inlined where it has one user, or is cheaper to compute again than to store. The
    others are roots. A root joins an earlier group if that saves a trip through memory.
    """

    def __init__(self, layout: Layout, updates: Mapping[Value, Value]) -> None:
        self.layout, self.updated = layout, {new: old for old, new in updates.items()}
        self._last_check = -1
        self.steps: list[FusionGroup | Value] = []
        self.inlined: set[Value] = set()
        self.stored = set(layout.ends)
        """Values that something outside their own group reads."""
        self._leaves: dict[Value, list[Value]] = {}
        self._cost: dict[Value, int] = {}
        self.position: dict[Value, int] = {}
        self.readers: dict[Storage, set[int]] = defaultdict(set)
        """The positions of the steps that read each storage."""
        self._last_reader: dict[Storage, int] = {}
        for value in ordered(layout, self.updated, _fusable):
            self._add(value)
        for step in self.steps:
            if isinstance(step, FusionGroup):
                self._repeat_cheap_leaves(step)

    def _repeat_cheap_leaves(self, group: FusionGroup) -> None:
        leaves = dict.fromkeys(leaf for root in group.roots for leaf in self._leaves[root])
        for leaf in leaves:
            if leaf in group.roots or leaf not in self._leaves or _domain(leaf) is not leaf:
                continue
            at_hand = [
                x in leaves or (typical(x.size) < typical(leaf.size) and x in self.stored)
                for x in self._leaves[leaf]
            ]
            large = same(leaf.shape, group.domain.shape) and typical(leaf.size) > _CACHED_ELEMENTS
            if large and all(at_hand) and self._cost[leaf] <= _MOST_REPEATED:
                group.repeated.append(leaf)

    def _add(self, value: Value) -> None:
        if value.primitive in (INPUT, CONSTANT):
            self.position[value] = -1
        elif not _fusable(value):
            self.stored.update(value.inputs)
            if value not in self.layout.aliases:
                for x in value.inputs:
                    self.readers[self.layout.views[x].storage].add(len(self.steps))
                self._last_check = len(self.steps) if may_raise(value) else self._last_check
                self.steps.append(value)
            alias = value in self.layout.aliases
            self.position[value] = self.position[value.inputs[0]] if alias else len(self.steps) - 1
        else:
            inner = [x for x in dict.fromkeys(value.inputs) if x in self.inlined]
            outer = [x for x in value.inputs if x not in self.inlined]
            self._leaves[value] = list(dict.fromkeys(sum((self._leaves[x] for x in inner), outer)))
            is_load = before_widening(value) is not None
            own = 0 if is_load else functions.COSTS.get(value.primitive.name, 1)
            self._cost[value] = own + sum(self._cost[x] for x in inner)
            if self._should_inline(value):
                self.inlined.add(value)
            else:
                self._add_root(value)

    def _should_inline(self, value: Value) -> bool:
        users, cost = self.layout.users[value], self._cost[value]
        if is_half(value.dtype) and not self._is_read_once(value):
            return False
        if _domain(value) is not value or value in self.layout.ends or cost > _MOST_INLINED:
            return False
        # If anything is to be stored, these are the smallest.
        if _quantizes(value) or _rounds_a_convolution(value):
            return False
        if not all(_fusable(user) and same(_domain(user).shape, value.shape) for user in users):
            return False
        streams = len([leaf for leaf in self._leaves[value] if same(leaf.size, value.size)])
        return len(users) == 1 or (streams <= 1 and cost <= _MOST_REPEATED)

    def _is_read_once(self, half: Value) -> bool:
        """If not, it is stored, in place of a float32 value that it comes from or goes to."""
        users = self.layout.users[half]
        return len(users) == 1 and len(self.layout.users[users[0]]) <= 1

    def _add_root(self, root: Value) -> None:
        leaves, domain = self._leaves[root], _domain(root)
        ready = max(self.position[leaf] for leaf in leaves)
        if root in self.updated:  # Ahead of a check or a read, it could not overwrite the state.
            reads = self.readers[self.layout.views[self.updated[root]].storage]
            ready = max(ready, self._last_check, *reads)
        streams = [
            self.layout.views[x].storage
            for x in leaves
            if same(x.size, domain.size) and is_long(x.size)
        ]
        candidates = [ready, *[self._last_reader.get(storage, -1) for storage in streams]]
        position = next((i for i in candidates if i >= max(ready, 0) and self._fits(root, i)), None)
        if position is None:
            position = len(self.steps)
            self.steps.append(FusionGroup(domain))
        group = self.steps[position]
        assert isinstance(group, FusionGroup)
        group.roots.append(root)
        group.cost += self._cost[root]
        group.uses_totals |= self._needs_totals(root, position)
        # The loop follows the order of its domain, and that of a broadcast says little.
        if self._is_broadcast(group.domain) and not group.uses_totals:
            group.domain = domain
        if is_reduction(root):
            group.axes = root.settings["axes"]
        self.position[root] = position
        for leaf in leaves:
            self.readers[self.layout.views[leaf].storage].add(position)
        self._last_reader |= dict.fromkeys(streams, position)
        self.stored.update(leaf for leaf in leaves if self.position[leaf] != position)

    def _fits(self, root: Value, position: int) -> bool:
        group = self.steps[position]
        if not isinstance(group, FusionGroup) or group.cost + self._cost[root] > _MOST_PER_GROUP:
            return False
        if backend.fold in (root.primitive, group.roots[0].primitive):
            return False
        inside = [leaf for leaf in self._leaves[root] if self.position[leaf] == position]
        if not set(inside) <= set(group.roots):
            return False  # A view of a root reads other elements than the loop has at hand.
        if is_reduction(root) and group.axes not in ((), root.settings["axes"]):
            return False
        if is_reduction(root) and _rounds_a_convolution(group.roots[0]):
            return False
        shape, like = group.domain.shape, self.layout.views[group.domain]
        reduced = tuple(1 if axis in group.axes else n for axis, n in enumerate(shape))
        needs_totals = self._needs_totals(root, position)
        if needs_totals and not loops.sweeps_at_once(like, group.axes):
            return False
        on_totals = needs_totals and same(root.shape, reduced) and _domain(root) is root
        return same(_domain(root).shape, shape) or on_totals

    def _needs_totals(self, root: Value, position: int) -> bool:
        """Whether it reads what the group at `position` reduces."""
        group = self.steps[position]
        assert isinstance(group, FusionGroup)
        inside = [leaf for leaf in self._leaves[root] if self.position[leaf] == position]
        return any(not same(leaf.shape, group.domain.shape) for leaf in inside)

    def _is_broadcast(self, value: Value) -> bool:
        view = self.layout.views[value]
        return any(is_long(n) and same(s, 0) for n, s in zip(view.shape, view.strides))
