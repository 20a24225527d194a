"""A compiled graph: a table of native launches over one arena, with host steps among them.

Sizes that vary stay expressions through all of the planning. A run evaluates them under the
caller's bindings, so one plan serves every size that passes the guards made while it was planned.
"""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from operator import attrgetter, call, is_
from typing import Any, NoReturn

import numpy as np
from numpy.lib.stride_tricks import as_strided

from singa_lite.backend import Array, NumpyArray
from singa_lite.backend.sizes import hint, same
from singa_lite.cpu.kernels.offsets import with_tables_filled
from singa_lite.cpu.lowering import commits
from singa_lite.cpu.lowering.derived import derivation_of, derive, derived_weights
from singa_lite.cpu.lowering.fusion import Fusion
from singa_lite.cpu.lowering.layout import Layout
from singa_lite.cpu.lowering.passes import optimize
from singa_lite.cpu.lowering.steps import Lowering
from singa_lite.cpu.runtime import pool
from singa_lite.cpu.runtime.arena import Arena
from singa_lite.cpu.runtime.launch import HostStep, Launch, Steps
from singa_lite.cpu.runtime.prepared import PreparedWeights, prepared
from singa_lite.cpu.runtime.program import FIRST_EXTERNAL, Instance, Place, Program
from singa_lite.cpu.runtime.recycler import recycler
from singa_lite.cpu.runtime.views import View
from singa_lite.ir.devices import LateInterrupt, Reading, State, kernel_timer, lent_arrays
from singa_lite.ir.extraction import extracted
from singa_lite.ir.value import Graph, Value

_INSTANCES_KEPT = 8

Arrays = tuple[NumpyArray, ...]
_form_of = attrgetter("shape", "strides", "dtype")
_held_by = attrgetter("held")


def exact_view(array: NumpyArray) -> View:
    """A view with the array's own strides."""
    view = View.new(array.shape, array.dtype)
    if any(stride % array.itemsize for stride in array.strides):
        return view
    return view.strided(array.shape, [stride // array.itemsize for stride in array.strides])


def compile_plan(
    graph: Graph, examples: Sequence[Array], state_count: int, same_strides: bool
) -> "Plan":
    def expected(value: Value, array: NumpyArray) -> View:
        if same_strides and same(value.shape, array.shape):
            return exact_view(array)
        # Without gaps or repeats, so that any later array can be copied into it.
        plain = array.flags.c_contiguous or 0 in array.strides
        return View.new(value.shape, array.dtype, None if plain else exact_view(array).order)

    return Plan(graph, [*map(expected, graph.inputs, map(np.asarray, examples))], state_count)


class _Sized:
    """What a run needs to know at certain sizes."""

    def __init__(self, instance: Instance, input_count: int, output_count: int) -> None:
        self.instance = instance
        places = instance.first_places(input_count + output_count)
        self.inputs, outputs = places[:input_count], places[input_count:]
        self.forms = [*map(_form_of, self.inputs)]
        self.results = [place[:5] for place in outputs]
        self.output_bytes = list({place.slot: place.nbytes for place in outputs}.values())


class Plan:
    """Runs a graph whose inputs are some arguments, then the contents of `state_count` cells.

    `expected` says how each input lies in memory. One that arrives otherwise is copied.
    """

    def __init__(self, graph: Graph, expected: Sequence[View], state_count: int = 0) -> None:
        graph = optimize(graph)
        self._first_state = len(graph.inputs) - state_count
        state = graph.inputs[self._first_state :]
        self._written = [i for i, value in enumerate(state) if value in graph.updates]
        self._fitting_state: Sequence[Callable[[], NumpyArray | None]] = [lambda: None]
        """Weak references to the state's arrays, when they were last found to lie as planned."""
        graph, layout = _laid_out(graph, expected, self._first_state)
        steps = with_tables_filled(Lowering(Fusion(layout, graph.updates)).steps)
        inputs = [layout.views[value] for value in graph.inputs[: len(expected)]]
        outputs = commits.output_views(graph, layout.views, steps)
        merged, restores, progress = commits.commit_state(graph, layout.views, steps, outputs)

        external = dict.fromkeys(view.storage for view in (*inputs, *outputs, progress))
        read = (view.storage for step in steps for view in step.views())
        self._weights = PreparedWeights(read, [x.storage for x in inputs[self._first_state :]])
        external |= dict.fromkeys(self._weights.storages)
        slots = {storage: slot for slot, storage in enumerate(external, FIRST_EXTERNAL)}
        slots |= {new: slots[old] for new, old in merged.items()}
        exposed = [*inputs, *outputs, *_views_for_host(steps)]
        self._exposed = {view: number for number, view in enumerate(exposed)}
        program = Program([*steps, *chain.from_iterable(restores)], slots, exposed)
        self._symbols, self.constants = program.symbols, program.constants
        self.nbytes = self.constants.nbytes
        self.steps, self._rows = steps, program.steps
        starts = [*accumulate(map(len, restores), initial=len(steps))]
        self._restores = [*pairwise(starts)]
        """The rows that undo each early write."""

        @lru_cache(maxsize=_INSTANCES_KEPT)
        def sized(*symbol_values: int) -> _Sized:
            return _Sized(program.instantiate(*symbol_values), len(inputs), len(outputs))

        self._sized = sized
        self._fixed = None if self._symbols else sized()

    def run(self, arguments: Sequence[Any], cells: Sequence[State] = ()) -> list[NumpyArray]:
        """The outputs. The cells are updated if it succeeds, and left alone if it raises."""
        sized = self._at_these_sizes()
        inputs = self._bind(sized, arguments, cells)
        return self._run(
            sized, inputs, self._weights.arrays(cells) if self._weights.storages else ()
        )

    def reading(self, cells: Sequence[State]) -> Reading:
        state = _as_planned(lent_arrays(cells), self._at_these_sizes().inputs[self._first_state :])
        weights = self._weights.arrays(cells)

        def run(arguments: Sequence[Any]) -> list[NumpyArray]:
            sized = self._at_these_sizes()
            return self._run(sized, _as_planned(arguments, sized.inputs) + state, weights)

        return run

    def _at_these_sizes(self) -> _Sized:
        return self._fixed or self._sized(*map(hint, self._symbols))

    def _run(
        self, sized: _Sized, inputs: Sequence[Any], weights: Sequence[NumpyArray]
    ) -> list[NumpyArray]:
        instance, outputs = sized.instance, [*map(recycler.allocate, sized.output_bytes)]
        progress = np.zeros((), np.int64)
        arena = Arena.borrow(instance.arena_bytes, may_grow=self._fixed is None)
        arrays = (arena.memory, self.constants, *inputs, *outputs, progress, *weights)
        results = [
            np.ndarray(shape, dtype, arrays[slot], offset, strides)
            for shape, dtype, slot, offset, strides in sized.results
        ]
        try:
            self._run_rows(0, len(self.steps), instance, arrays, arena)
        except BaseException as error:
            if progress != commits.COMMITTED:
                for rows in reversed(self._restores[: int(progress)]):
                    self._run_rows(*rows, instance, arrays, arena)
            elif isinstance(error, KeyboardInterrupt):  # Python raises it once native code returns.
                (late := LateInterrupt()).results = results
                raise late from None
            raise
        finally:
            Arena.idle.append(arena)
        return results

    def _bind(
        self, sized: _Sized, arguments: Sequence[NumpyArray], cells: Sequence[State]
    ) -> list[NumpyArray]:
        """The inputs, each laid out as planned, and none that gets written shared with anyone."""
        first_state = self._first_state
        for i in self._written:
            if (cell := cells[i]).lent:
                if recycler.is_sole_user(cell):
                    # The memory is reused, but whoever knows the array by identity sees it end.
                    cell.held = np.asarray(cell.held).view()
                else:
                    cell.held = _copy_as(cell.held, sized.inputs[first_state + i])
                cell.lent = False
        state = [*map(_held_by, cells)]
        arrays = [*arguments, *state]
        # Looking at the forms of hundreds of weights again would add a tenth to a short call.
        is_known = all(map(is_, map(call, self._fitting_state), state))
        forms = [*map(_form_of, arguments if is_known else arrays)]
        if forms != sized.forms[: len(forms)]:
            for i, (form, place) in enumerate(zip(forms, sized.inputs)):
                if form == sized.forms[i]:
                    continue
                if not _lies_as(arrays[i], place):
                    arrays[i] = _copy_as(arrays[i], place)
                    if i >= first_state:
                        cells[i - first_state].held, cells[i - first_state].lent = arrays[i], False
                sized.forms[i] = _form_of(arrays[i])  # An axis of size 1 may have any stride.
        if not is_known:
            self._fitting_state = [*map(weakref.ref, arrays[first_state:])]
        return arrays

    def _run_rows(
        self, row: int, end: int, instance: Instance, arrays: Arrays, arena: Arena
    ) -> None:
        """The native loop comes back for a host step, and now and then during a long loop."""
        is_timed, scratch = kernel_timer.get() is not None, arena.scratch_address
        while row < end:
            if isinstance(step := self._rows[row], HostStep):
                self._run_on_host(step, instance, arrays)
                row += 1
                continue
            table = instance.address + row * 8 * pool.ROW_WORDS
            if not is_timed:
                result = pool.run(table, end - row, arrays, scratch, instance.parallel)
            elif instance.table[row * pool.ROW_WORDS + pool.ITEMS]:
                with _timed(step.label or step.kernel.__name__):
                    result = pool.run(table, 1, arrays, scratch, instance.parallel)
            else:
                result = 2
            row += result // 2
            if result % 2:
                self._explain(self._rows[row], instance, arrays)

    def _explain(self, failed: Launch | HostStep, instance: Instance, arrays: Arrays) -> NoReturn:
        assert isinstance(failed, Launch) and failed.explain is not None
        self._run_on_host(failed.explain, instance, arrays)
        raise AssertionError(f"A kernel refused what {failed.explain.label} accepts.")

    def _run_on_host(self, step: HostStep, instance: Instance, arrays: Arrays) -> None:
        def as_array(view: View) -> NumpyArray:
            place = instance.place(self._exposed[view])
            if view.storage.pointer is None:
                return _array_at(place, arrays)
            start = int(as_array(view.storage.pointer)) - arrays[place.slot].ctypes.data
            return _reached_from(arrays[place.slot], place._replace(offset=start + place.offset))

        with _timed(step.label):
            results = step.function(*map(as_array, step.inputs))
        for view, result in zip(step.outputs, results):
            if view is not None:
                as_array(view)[...] = result


def _laid_out(graph: Graph, expected: Sequence[View], first_state: int) -> tuple[Graph, Layout]:
    """The graph is left with the work of each run. Its derived weights follow its other inputs."""
    read_only = [x for x in graph.inputs[first_state:] if x not in graph.updates]
    derived, whole = derived_weights(graph, read_only), graph
    if derived:
        graph = extracted(graph._replace(inputs=[*graph.inputs, *derived]))
    expected = [*expected, *[View.new(weight.shape, weight.dtype) for weight in derived]]
    layout = Layout(graph, expected, graph.inputs[first_state:])
    views = dict(zip([*whole.inputs, *derived], map(layout.views.__getitem__, graph.inputs)))
    for value in read_only:
        views[value].storage.is_read_only_state = True
        views[value].storage.spares_memory = bool(graph.updates)
    for weight in derived:
        (derivation, sources), place = derivation_of(weight), views[weight]
        made, _ = prepared(
            derive, *map(views.__getitem__, sources), derivation=derivation, strides=place.strides
        )
        place.storage.preparation = made.storage.preparation
    return graph, layout


def _views_for_host(steps: Steps) -> Iterator[View]:
    for step in steps:
        on_host = step if isinstance(step, HostStep) else step.explain
        for view in on_host.views() if on_host else []:
            yield from filter(None, (view, view.storage.pointer))


@contextmanager
def _timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if timer := kernel_timer.get():
        timer(name, time.perf_counter() - start)


def _array_at(place: Place, arrays: Arrays) -> NumpyArray:
    whole = arrays[place.slot]
    if 0 in place.shape:
        return np.empty(place.shape, place.dtype)
    if whole.flags.c_contiguous:
        return np.ndarray(place.shape, place.dtype, whole, place.offset, place.strides)
    return _reached_from(whole, place)  # An input that has gaps, or runs backwards, is no buffer.


def _reached_from(whole: NumpyArray, place: Place) -> NumpyArray:
    """Strides reach any address, whether or not `whole` covers it."""
    first_bytes = whole[(*[slice(1)] * whole.ndim, None)].view(np.uint8)
    start = as_strided(first_bytes, (2, place.dtype.itemsize), (place.offset, 1))[1]
    elements = as_strided(start, (*place.shape, place.dtype.itemsize), (*place.strides, 1))
    return elements.view(place.dtype)[..., 0]


def _lies_as(array: NumpyArray, place: Place) -> bool:
    assert (array.shape, array.dtype) == (place.shape, place.dtype)
    return all(a == b for n, a, b in zip(place.shape, array.strides, place.strides) if n > 1)


def _as_planned(arrays: Sequence[Any], places: Sequence[Place]) -> list[NumpyArray]:
    return [x if _lies_as(x, place) else _copy_as(x, place) for x, place in zip(arrays, places)]


def _copy_as(array: Array, place: Place) -> NumpyArray:
    copy = np.ndarray(place.shape, place.dtype, recycler.allocate(place.nbytes), 0, place.strides)
    copy[...] = array
    return copy
