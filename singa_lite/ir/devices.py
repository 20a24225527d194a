"""The seam between graphs and whatever runs them.

A device is an array type that answers the primitives: NumPy's array, or a subclass of
`AbstractArray`. It may also `register` a compiler. Without one, its graphs run a primitive at a
time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import numpy as np

from singa_lite.backend import Array
from singa_lite.backend.sizes import recorded_by
from singa_lite.ir.value import Graph


class State(Protocol):
    """Holds an array that a graph may update. Unless `lent`, it may be overwritten in place."""

    held: Array
    lent: bool


def lent_arrays(state: Sequence[State]) -> list[Array]:
    """What the cells hold now, which no later write will change."""
    for cell in state:
        cell.lent = True
    return [cell.held for cell in state]


class LateInterrupt(KeyboardInterrupt):
    """A Ctrl-C that came too late to stop a run: the state is updated, and it has its `results`."""

    results: Sequence[Array]


Reading = Callable[[Sequence[Array]], Sequence[Array]]


class Executable(Protocol):
    nbytes: int
    """The size of the constants that it holds."""

    def run(self, arguments: Sequence[Array], state: Sequence[State] = (), /) -> Sequence[Array]:
        """The graph's outputs. The state is updated if it succeeds, and left alone otherwise."""

    def reading(self, state: Sequence[State], /) -> Reading:
        """`run` on the state as it is now, for a graph that updates none of it."""


class Compiler(Protocol):
    def __call__(
        self, graph: Graph, examples: Sequence[Array], state_count: int, same_strides: bool
    ) -> Executable: ...


_COMPILERS: dict[type, Compiler] = {}


def register(array_type: type, compiler: Compiler) -> None:
    _COMPILERS[array_type] = compiler


def compile_graph(
    graph: Graph, examples: Sequence[Array], state_count: int = 0, same_strides: bool = False
) -> Executable:
    """`graph` for the device that holds `examples` of its inputs, which end with the state.

    `same_strides` promises that later inputs lie in memory just as the examples do.
    """
    device = next((type(x) for x in examples if not isinstance(x, np.ndarray)), np.ndarray)
    if device not in _COMPILERS or not graph.is_numeric():
        return Interpreted(graph)
    return _COMPILERS[device](graph, examples, state_count, same_strides)


thread_limiters: list[Callable[[int], None]] = []
"""A device that computes on the host's cores adds a function that caps its threads."""


def limit_threads(count: int) -> None:
    """This process shares the host with others, and should use at most `count` cores."""
    for limit in thread_limiters:
        limit(count)


kernel_timer: ContextVar[Callable[[str, float], None] | None] = ContextVar("timer", default=None)
"""While profiling, an executable tells this the name and the seconds of each of its steps."""


@contextmanager
def timing_kernels(timer: Callable[[str, float], None]) -> Iterator[None]:
    token = kernel_timer.set(timer)
    try:
        yield
    finally:
        kernel_timer.reset(token)


class Interpreted:
    """Runs any graph on any device, by calling its primitives in order."""

    nbytes = 0

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, arguments: Sequence[Array], state: Sequence[State] = ()) -> list[Array]:
        graph = self.graph
        with recorded_by(None):
            known = graph.evaluate([*arguments, *[cell.held for cell in state]])
        for cell, old in zip(state, graph.inputs[len(arguments) :]):
            cell.held, cell.lent = known[graph.updates.get(old, old)], True
        return [known[y] for y in graph.outputs]

    def reading(self, state: Sequence[State]) -> Reading:
        arrays = lent_arrays(state)
        return lambda arguments: self.run([*arguments, *arrays])
