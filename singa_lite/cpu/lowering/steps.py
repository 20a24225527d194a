"""From scheduled values to launches of kernels, or where there is none, to steps on the host."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from singa_lite import backend
from singa_lite.backend.sizes import bounds, same
from singa_lite.cpu.kernels import copies, depthwise, loops, products
from singa_lite.cpu.kernels.epilogues import Epilogue
from singa_lite.cpu.kernels.formulas import Formula, Term
from singa_lite.cpu.kernels.products.bfloat16 import numbers_for
from singa_lite.cpu.kernels.products.formats import Format
from singa_lite.cpu.lowering import control
from singa_lite.cpu.lowering.fusion import Fusion, FusionGroup
from singa_lite.cpu.lowering.layout import Layout, unfolded
from singa_lite.cpu.lowering.planners import planned
from singa_lite.cpu.lowering.quantized_planners import QuantizedPlanners
from singa_lite.cpu.runtime.launch import HostStep, Launch, Steps
from singa_lite.cpu.runtime.pool import get_num_threads
from singa_lite.cpu.runtime.prepared import prepared
from singa_lite.cpu.runtime.varying import typical
from singa_lite.cpu.runtime.views import Storage, View
from singa_lite.ir.control import NODES, RESULT
from singa_lite.ir.value import HOST_CALL, HOST_RESULT, Graph, Value

_FURTHEST_EPILOGUE = 8
"""A product waits this many steps at most for its epilogue, since its inputs stay in memory."""


def _through_numpy(value: Value, *arrays: backend.NumpyArray) -> list[backend.NumpyArray]:
    settings = backend.resolved(value.settings)
    with np.errstate(all="ignore"):
        return [np.asarray(value.primitive.numpy(*arrays, **settings), value.dtype)]


def _in_the_place_of(result: View, product: View) -> View:
    """`result`, or if the dtypes differ, a place for the product that has the same strides."""
    if result.dtype == product.dtype:
        return result
    if result.is_whole or not same(result.shape, product.shape):
        return product
    nbytes = result.storage.nbytes // result.dtype.itemsize * product.dtype.itemsize
    return replace(result, storage=Storage(nbytes), dtype=product.dtype)


def _overlapping(patches: View) -> range:
    """The axes that one thread must add along. Each block of channels would be a strided trip
    through the image, so it takes them all if the samples alone can keep the threads busy."""
    takes_channels = patches.order[-1] == 1 and typical(patches.shape[0]) >= 2 * get_num_threads()
    return range(1 if takes_channels else 2, patches.ndim)


class Lowering:
    """`steps` does what the fusion has laid down.

    In a loop's body, `packing` is what can be done once, since it reads only the `invariants`.
    """

    def __init__(self, fusion: Fusion, invariants: Collection[Value] = ()) -> None:
        self.invariants, self.packing = invariants, Steps()
        self.fusion, self.views = fusion, fusion.layout.views
        self.steps: Steps = []
        self._packed: dict[tuple[Value, int, Format], View] = {}
        self._indices_in_range: set[tuple[Value, int]] = set()
        self._quantized = QuantizedPlanners(fusion)
        carried = dict(filter(None, map(self._epilogue_at, range(len(fusion.steps)))))
        waiting = {product for product, _ in carried.values()}
        for step in fusion.steps:
            if isinstance(step, FusionGroup):
                self.steps += self._alone(*carried[step]) if step in carried else self._group(step)
            elif step.primitive is HOST_CALL:
                self.steps.append(self._host_call(step))
            elif step.primitive in NODES:
                self.steps += self._control(step)
            elif step in self._quantized.joined:
                self.steps += self._quantized.launches_for_joined(step)
            elif step.primitive not in (HOST_RESULT, RESULT) and step not in waiting:
                self.steps += self._recurrent(step) if self._recurs(step) else self._alone(step)

    def _formula(self, group: FusionGroup, results: Sequence[Value]) -> tuple[Formula, list[Value]]:
        """The formula for `results`, and the values that it loads."""
        members, terms, leaves = {*group.roots, *group.repeated}, list[Term](), list[Value]()
        numbers: dict[Value, int] = {}

        def number(value: Value) -> int:
            if value not in numbers:
                if value in members or value in self.fusion.inlined:
                    operands = tuple(map(number, value.inputs))
                    terms.append(Term(value.primitive.name, operands, value.dtype))
                else:
                    terms.append(Term("load", (len(leaves),), value.dtype))
                    leaves.append(value)
                numbers[value] = len(terms) - 1
            return numbers[value]

        numbered = tuple(map(number, results))
        return Formula(tuple(terms), numbered), leaves

    def _kept(self, group: FusionGroup) -> list[Value]:
        return [root for root in group.roots if root in self.fusion.stored]

    def _places(self, values: Sequence[Value]) -> list[View]:
        return [self.views[value] for value in values]

    def _group(self, group: FusionGroup) -> Sequence[Launch]:
        if group.roots[0].primitive is backend.fold:
            return self._fold(group)
        formula, leaves = self._formula(group, kept := self._kept(group))
        like, xs, ys = self.views[group.domain], self._places(leaves), self._places(kept)
        inputs, outputs = ([copies.in_the_order_of(v, like) for v in views] for views in (xs, ys))
        return [
            *chain.from_iterable(map(copies.copy, xs, inputs)),
            *loops.loop(formula, inputs, outputs, like, group.axes),
            *chain.from_iterable(map(copies.copy, outputs, ys)),
        ]

    def _fold(self, group: FusionGroup) -> Sequence[Launch]:
        """The patches are stored, or added, through the view that would unfold the result."""
        image, window = self.views[group.roots[0]], group.roots[0].settings["window"]
        formula, leaves = self._formula(group, [group.domain])
        patches = unfolded(image, window)
        overlaps = any(span > stride for span, stride in zip(window.spans, window.strides))
        clearing = copies.fill(image, 0) if overlaps or not same(patches.size, image.size) else []
        formula, shared = replace(formula, adds=overlaps), _overlapping(patches) if overlaps else ()
        return clearing + loops.loop(formula, self._places(leaves), [patches], patches, shared)

    def _epilogue_at(self, position: int) -> tuple[FusionGroup, tuple[Value, Epilogue]] | None:
        """If the step there is the first to read a recent product, that product can carry it."""
        group = self.fusion.steps[position]
        if (
            not isinstance(group, FusionGroup)
            or group.axes
            or group.roots[0].primitive is backend.fold
        ):
            return None
        kept = self._kept(group)
        if any(root in self.fusion.updated for root in kept):
            return None  # A loop of its own can overwrite the state in place.
        for x in self._formula(group, kept)[1]:
            readers = self.fusion.readers[self.views[x].storage]
            near = position - self.fusion.position[x] <= _FURTHEST_EPILOGUE
            if not (near and self._carries(x)) or not same(x.shape, group.domain.shape):
                continue
            formula, leaves = self._formula(group, [x, *kept])
            place, outputs = self.views[x], self._places([x, *kept])
            if readers == {position} and x not in self.fusion.layout.ends:
                # Nothing else reads it, so its partial sums go where the first result will.
                formula, outputs = replace(formula, results=formula.results[1:]), outputs[1:]
                place = _in_the_place_of(outputs[0], place)
            others = self._places(leaves[1:])
            epilogue = Epilogue(formula, [place, *others], outputs, place)
            first = min(readers) == position and all(
                v.storage is not self.views[x].storage for v in others
            )
            if first and place.order == self.views[x].order and epilogue.fits():
                return group, (x, epilogue)
        return None

    def _carries(self, value: Value) -> bool:
        if value.primitive in self._quantized.planners:
            return self._quantized.takes_an_epilogue(value)
        if value.primitive is backend.conv and self.views[value].order[-1] != 1:
            return False  # With one filter, the epilogue would take the image's width for channels.
        is_product = value.primitive in (backend.matmul, backend.conv) and value.dtype.char in "fd"
        groups = value.settings.get("groups", 1)
        is_grouped = groups > 1 and not depthwise.suits(value.inputs[1].shape, groups)
        return is_product and not is_grouped and not self._recurs(value)

    def _recurs(self, value: Value) -> bool:
        """Whether `value` is one of many products with one matrix: in a loop, or in Python's."""
        if value.primitive is not backend.matmul or value.ndim != 2 or value.dtype.char not in "fd":
            return False
        weight = value.inputs[1]
        reused = weight in self.invariants or len(self.fusion.layout.users[weight]) > 3
        return reused and self.views[value].strides[1] == 1 and bounds(weight.size)[0] > 0

    def _recurrent(self, value: Value) -> Sequence[Launch]:
        (x, weight), packing = value.inputs, list[Launch]()
        numbers = numbers_for(value.dtype, value.settings.get("rounded", False))
        width = products.panel_width(y := self.views[value], numbers)
        if (key := (weight, width, numbers)) not in self._packed:
            self._packed[key], packing = prepared(
                products.packed, self.views[weight], width=width, numbers=numbers
            )
        if weight in self.invariants:
            self.packing += [replace(launch, label="matmul") for launch in packing]
            packing = []
        launches = products.matmul_packed(self.views[x], self._packed[key], y, numbers)
        return [replace(launch, label="matmul") for launch in packing + launches]

    def _alone(self, value: Value, then: Epilogue | None = None) -> Sequence[Launch | HostStep]:
        name, xs = value.primitive.name, self._places(value.inputs)
        y, extra = (then.product, {"then": then}) if then else (self.views[value], {})
        on_host = HostStep(partial(_through_numpy, value), xs, [y], f"{name} (NumPy)")
        settings, own = value.settings | extra, self._quantized.planners.get(value.primitive)
        launches = own(y, *xs, **settings) if own else planned(value.primitive, y, xs, settings)
        if launches is None:
            return [on_host]
        explain = replace(on_host, outputs=[]) if self._can_fail(value) else None
        return [
            replace(launch, label=launch.label or name, explain=explain)
            for launch in launches
            if not same(launch.items, 0)
        ]

    def _can_fail(self, value: Value) -> bool:
        """Indices that have passed once pass again, as in the gradient of an embedding.

        That is the last of a backward pass, and no weight could be overwritten before it.
        """
        if value.primitive not in (backend.take, backend.scatter):
            return value.primitive is backend.check
        x, indices = value.inputs[:2]
        use = indices, x.shape[value.settings["axis"]]
        is_new = use not in self._indices_in_range
        self._indices_in_range.add(use)
        return is_new

    def _control(self, node: Value) -> Steps:
        used = {y.settings["position"]: self.views[y] for y in self.fusion.layout.users[node]}
        return control.lowered(node, self._places(node.inputs), used, _lower_body)

    def _host_call(self, call: Value) -> HostStep:
        function, specs = call.settings["function"], call.settings["specs"]
        used = {y.settings["position"]: self.views[y] for y in self.fusion.layout.users[call]}
        inputs, outputs = self._places(call.inputs), [*map(used.get, range(len(specs)))]
        return HostStep(function, inputs, outputs, "host call")


def _lower_body(
    graph: Graph, expected: Sequence[View], invariants: Collection[Value]
) -> control.Lowered:
    layout = Layout(graph, expected, ())
    lowering = Lowering(Fusion(layout, graph.updates), invariants)
    return control.Lowered(layout.views, lowering.packing, lowering.steps)
