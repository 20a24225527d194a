"""The nodes of a trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singa_lite.backend import (
    AbstractArray,
    Array,
    NumpyArray,
    Primitive,
    Shape,
    Size,
    Spec,
    pinned,
)

if TYPE_CHECKING:
    from singa_lite.ir.trace import Trace

HostFunction = Callable[..., Sequence[Any]]


def _not_computed(*arrays: Any, **settings: Any) -> Any:
    raise AssertionError("The trace supplies this value.")


INPUT = Primitive("input", _not_computed, _not_computed)
CONSTANT = Primitive("constant", _not_computed, lambda array: array)
HOST_CALL = Primitive("host_call", _not_computed, _not_computed)
"""A call of Python code. Its settings are the `function` and the `specs` of what it returns."""
HOST_CALL.can_fail = True
HOST_RESULT = Primitive("host_result", _not_computed, _not_computed)
"""Result number `position` of the host call that is its input."""


class Value(AbstractArray):
    """The result of one primitive. `number` is its place in the trace."""

    __slots__ = ("inputs", "number", "primitive", "settings", "trace")

    def __init__(
        self,
        trace: Trace,
        primitive: Primitive,
        inputs: tuple[Value, ...],
        settings: dict[str, Any],
        spec: Spec,
    ) -> None:
        self.shape, self.dtype = _plain(spec.shape), spec.dtype
        self.trace, self.primitive, self.inputs, self.settings = trace, primitive, inputs, settings
        self.number = trace.next_number()

    def answer(
        self, primitive: Primitive, arrays: tuple[Array, ...], settings: dict[str, Any], spec: Spec
    ) -> Array:
        return self.trace.record(primitive, arrays, settings, spec)

    def compute(self, arrays: Sequence[NumpyArray]) -> NumpyArray:
        """This value through NumPy, given those of its inputs. It pins the sizes that it uses."""
        with np.errstate(all="ignore"):
            return np.asarray(self.primitive.numpy(*arrays, **pinned(self.settings)), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        return np.array(self.trace.evaluate(self), dtype, copy=copy)

    def __repr__(self) -> str:
        inputs = ", ".join(f"%{x.number}" for x in self.inputs)
        return f"%{self.number}: {self.dtype}{list(self.shape)} = {self.primitive}({inputs})"


def _plain(shape: Shape) -> Shape:
    """NumPy's integers would print, and so make keys, differently."""
    return tuple([n if isinstance(n, Size) else int(n) for n in shape])


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """`values` and all that they depend on, in trace order, short of those where `stop` holds."""
    found: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found and not (stop and stop(value)):
            found.add(value)
            pending.extend(value.inputs)
    return sorted(found, key=lambda value: value.number)


def users_of(values: Iterable[Value]) -> dict[Value, list[Value]]:
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in values:
        for x in dict.fromkeys(value.inputs):
            users[x].append(value)
    return users


class Graph(NamedTuple):
    """A pure function of `inputs`. `updates` gives the next value of those that are state."""

    inputs: list[Value]
    outputs: list[Value]
    updates: dict[Value, Value]
    effects: list[Value]

    def ends(self) -> set[Value]:
        return {*self.outputs, *self.updates.values()}

    def values(self) -> list[Value]:
        return ancestors([*self.inputs, *self.ends(), *self.effects])

    def is_numeric(self) -> bool:
        """Whether kernels can hold every value, as they cannot strings or complex numbers."""
        return not any(value.dtype.kind in "OUSc" for value in self.values())

    def evaluate(self, inputs: Sequence[Array]) -> dict[Value, Array]:
        """Every value, by calling the primitives on `inputs`. Traced ones make it record them."""
        known: dict[Value, Any] = dict(zip(self.inputs, inputs))
        with np.errstate(all="ignore"):
            for value in ancestors([*self.ends(), *self.effects], stop=known.__contains__):
                arrays = [known[x] for x in value.inputs]
                if value.primitive is CONSTANT:
                    known[value] = value.settings["array"]
                elif value.primitive is HOST_CALL:
                    known[value] = value.settings["function"](*map(np.asarray, arrays))
                elif value.primitive is HOST_RESULT:
                    known[value] = arrays[0][value.settings["position"]]
                else:
                    known[value] = value.primitive(*arrays, **value.settings)
        return known
