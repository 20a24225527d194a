"""A compiled graph: native segments over one arena, with host steps between them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, groupby
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from singa_lite.backend import Array, NumpyArray, Shape
from singa_lite.cpu.lowering import commits
from singa_lite.cpu.lowering.fusion import Schedule
from singa_lite.cpu.lowering.layout import Layout
from singa_lite.cpu.lowering.passes import optimize
from singa_lite.cpu.lowering.steps import HostStep, Lowering, Steps
from singa_lite.cpu.runtime import pool
from singa_lite.cpu.runtime.arena import Arena, padded, plan_offsets
from singa_lite.cpu.runtime.launch import Launch, Locate
from singa_lite.cpu.runtime.recycler import recycler
from singa_lite.cpu.runtime.views import Block, View, aligned_bytes
from singa_lite.dtypes import int64
from singa_lite.ir.devices import State, kernel_timer
from singa_lite.ir.value import Graph

_ARENA, _CONSTANTS, _FIRST_INPUT = range(3)
"""The slots of the tuple of arrays that a run works on. The outputs follow the inputs."""

_form_of = attrgetter("shape", "strides", "dtype")
_held_by, _is_lent = attrgetter("held"), attrgetter("lent")


def exact_view(array: NumpyArray) -> View:
    """A view with the array's own strides."""
    view = View.new(array.shape, array.dtype)
    if any(stride % array.itemsize for stride in array.strides):
        return view
    return view.strided(array.shape, [stride // array.itemsize for stride in array.strides])


def dense_view(array: NumpyArray) -> View:
    """A view without gaps or repeats, which later arrays of this shape can be copied into."""
    plain = array.flags.c_contiguous or 0 in array.strides
    return View.new(array.shape, array.dtype) if plain else exact_view(array).like()


def compile_plan(
    graph: Graph, examples: Sequence[Any], state_count: int, same_strides: bool
) -> "Plan":
    view_of = exact_view if same_strides else dense_view
    return Plan(graph, [*map(view_of, examples)], state_count)


class Segment:
    """Consecutive launches, run by one native call."""

    def __init__(self, launches: list[Launch], locate: Locate) -> None:
        self.launches = launches
        self._code = [launch.code() for launch in launches]
        words = [launch.words(locate) for launch in launches]
        self._words = np.array([word for row in words for word in row], int64)
        starts = self._words.ctypes.data + 8 * np.cumsum([0, *map(len, words)])
        self._table = np.array([*map(pool.table_row, launches, self._code, starts)], int64)
        self.address = self._table.ctypes.data
        self.parallel = bool(self._table[:, pool.MOST_CHUNKS].max() > 1)

    def run(self, arrays: tuple[NumpyArray, ...], arena: Arena) -> Any:
        """If a launch fails, the host step that will say why."""
        if kernel_timer.get() is None:
            return self._run(0, len(self.launches), arrays, arena)
        for number, launch in enumerate(self.launches):
            with _timed(launch.label or launch.kernel.__name__):
                if explain := self._run(number, 1, arrays, arena):
                    return explain
        return None

    def _run(self, first: int, count: int, arrays: tuple[Any, ...], arena: Arena) -> Any:
        table = self.address + first * 8 * pool.ROW_WORDS
        failed = pool.run(table, count, arrays, arena.scratch_address, self.parallel)
        return self.launches[first + failed - 1].explain if failed else None


@contextmanager
def _timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if timer := kernel_timer.get():
        timer(name, time.perf_counter() - start)


class Plan:
    """Runs a graph whose inputs are some arguments, then the contents of `state_count` cells.

    `expected` says how each input lies in memory. One that arrives otherwise is copied.
    """

    def __init__(self, graph: Graph, expected: Sequence[View], state_count: int = 0) -> None:
        graph = optimize(graph)
        self._first_state = len(graph.inputs) - state_count
        state = graph.inputs[self._first_state :]
        layout = Layout(graph, expected, state)
        steps = Lowering(Schedule(layout, graph.updates)).steps
        self._outputs = commits.output_views(graph, layout.views, steps)
        merged = commits.commit_state(graph, layout.views, steps, self._outputs)

        self._inputs = [layout.views[value] for value in graph.inputs]
        self._forms = [(view.shape, _byte_strides(view), view.dtype) for view in self._inputs]
        self._written = [value in graph.updates for value in state]
        self._output_blocks = list(dict.fromkeys(view.block for view in self._outputs))
        external = [view.block for view in self._inputs] + self._output_blocks
        self._places = {block: (slot, 0) for slot, block in enumerate(external, _FIRST_INPUT)}
        self._places |= {block: self._places[state] for block, state in merged.items()}
        self._place_the_rest(steps)
        self._results = [self._describe(view) for view in self._outputs]

        self.steps: list[Segment | HostStep] = []
        for native, run in groupby(steps, lambda step: isinstance(step, Launch)):
            same: list[Any] = list(run)
            self.steps += [Segment(same, self._places.__getitem__)] if native else same

    def _place_the_rest(self, steps: Steps) -> None:
        def blocks(step: Launch | HostStep) -> list[Block]:
            explain = step.explain if isinstance(step, Launch) else None
            views = [*step.views(), *(explain.inputs if explain else ())]
            return [view.block for view in views if view.block not in self._places]

        uses = [*map(blocks, steps)]
        offsets, self.arena_bytes = plan_offsets(
            [[b for b in u if b.contents is None] for u in uses],
            [step.overwrites() for step in steps],
        )
        self._places |= {block: (_ARENA, offset) for block, offset in offsets.items()}
        constants = {b: b.contents for u in uses for b in u if b.contents is not None}
        starts = np.cumsum([0, *[padded(block.nbytes) for block in constants]]).tolist()
        self.constants, self.nbytes = aligned_bytes(starts[-1]), starts[-1]
        for (block, contents), start in zip(constants.items(), starts):
            self.constants[start : start + block.nbytes] = contents.reshape(-1).view(np.uint8)
            self._places[block] = (_CONSTANTS, start)

    def _describe(self, view: View) -> tuple[Any, ...]:
        slot, start = self._places[view.block]
        offset = start + view.offset * view.dtype.itemsize if view.size else 0
        return view.shape, view.dtype, slot, offset, _byte_strides(view)

    def run(self, arguments: Sequence[Any], cells: Sequence[State] = ()) -> list[NumpyArray]:
        """The outputs. The cells are updated if it succeeds, and left alone if it raises."""
        outputs = [recycler.allocate(block.nbytes) for block in self._output_blocks]
        arena = Arena.borrow(self.arena_bytes)
        try:
            inputs = self._bind(arguments, cells)
            arrays = (arena.memory, self.constants, *inputs, *outputs)
            for step in self.steps:
                if isinstance(step, Segment):
                    if explain := step.run(arrays, arena):
                        self._run_on_host(explain, arrays)
                        raise AssertionError(f"A kernel refused what {explain.label} accepts.")
                    continue
                self._run_on_host(step, arrays)
        finally:
            Arena.idle.append(arena)
        return [
            np.ndarray(shape, dtype, arrays[slot], offset, strides)
            for shape, dtype, slot, offset, strides in self._results
        ]

    def _bind(self, arguments: Sequence[NumpyArray], cells: Sequence[State]) -> list[NumpyArray]:
        """The inputs, each laid out as planned, and none that gets written shared with anyone."""
        if any(map(_is_lent, compress(cells, self._written))):
            views = self._inputs[self._first_state :]
            for cell, view in compress(zip(cells, views), self._written):
                if cell.lent and not recycler.is_sole_user(cell):
                    cell.held = _copy_as(cell.held, view)
                cell.lent = False
        arrays = [*arguments, *map(_held_by, cells)]
        if [*map(_form_of, arrays)] != self._forms:
            for i, view in enumerate(self._inputs):
                if not _lies_as(arrays[i], view):
                    arrays[i] = _copy_as(arrays[i], view)
                    if (j := i - self._first_state) >= 0:
                        cells[j].held, cells[j].lent = arrays[i], False
                self._forms[i] = _form_of(arrays[i])  # An axis of size 1 may have any stride.
        return arrays

    def _run_on_host(self, step: HostStep, arrays: tuple[NumpyArray, ...]) -> None:
        def as_array(view: View) -> NumpyArray:
            shape, dtype, slot, offset, strides = self._describe(view)
            start = (arrays[slot].ctypes.data + offset, False)
            layout = {"data": start, "shape": shape, "strides": strides, "version": 3}
            bits = SimpleNamespace(__array_interface__={**layout, "typestr": f"V{dtype.itemsize}"})
            array: NumpyArray = np.asarray(bits).view(dtype)
            return array

        with _timed(step.label):
            results = step.function(*map(as_array, step.inputs))
        for view, result in zip(step.outputs, results):
            if view is not None:
                as_array(view)[...] = result


def _byte_strides(view: View) -> Shape:
    return tuple(stride * view.dtype.itemsize for stride in view.strides)


def _lies_as(array: NumpyArray, view: View) -> bool:
    assert (array.shape, array.dtype) == (view.shape, view.dtype)
    return all(a == b for n, a, b in zip(view.shape, array.strides, _byte_strides(view)) if n > 1)


def _copy_as(array: Array, view: View) -> NumpyArray:
    memory = recycler.allocate(view.block.nbytes)
    copy = np.ndarray(view.shape, view.dtype, memory, 0, _byte_strides(view))
    copy[...] = array
    return copy
