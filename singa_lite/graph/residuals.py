"""What a forward trace hands to its backward one, so that the costly parts are computed once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from singa_lite import backend
from singa_lite.backend import spec_of
from singa_lite.graph.trace import Trace
from singa_lite.graph.value import CONSTANT, INPUT, Value, ancestors

_MOST_GROWTH, _LEAST_SHRINKING = 2, 4
"""A product that outgrows its operands further, as long attention's scores do, is not kept."""


def repays_storing(value: Value) -> bool:
    """For compiled code, in which elementwise work is cheaper to do again than to store."""
    if value.primitive in (backend.matmul, backend.conv):
        return value.size <= _MOST_GROWTH * sum(x.size for x in value.inputs)
    if value.primitive in (backend.top_indices, backend.argmax):
        return True
    is_reduction = isinstance(value.primitive, backend.Reduction)
    return is_reduction and value.size * _LEAST_SHRINKING <= value.inputs[0].size


@dataclass(frozen=True)
class Residuals:
    """Some `values` of a trace whose function was `given` these arguments."""

    given: Sequence[Any] = ()
    values: Sequence[Value] = ()

    @classmethod
    def behind(
        cls, needed: Iterable[Value], given: Sequence[Any], is_worth: Callable[[Value], bool]
    ) -> Self:
        """The values worth keeping that are the nearest to those `needed`."""
        needed = list(needed)
        redone = ancestors(needed, stop=is_worth)
        reached = dict.fromkeys([*needed, *[x for value in redone for x in value.inputs]])
        values = [*filter(is_worth, reached)]
        return cls(given, values) if values else cls()

    def supply(self, trace: Trace, arguments: Sequence[Any]) -> None:
        """Where `trace` would compute the values again, make it take the last of its `arguments`.

        Those before them are the forward function's.
        """
        stored = dict(zip(self.values[::-1], arguments[::-1]))
        start = len(arguments) - len(stored) - len(self.given)
        twins = dict(zip(self.given, arguments[start:]))
        for value in ancestors(self.values):
            if value.primitive is CONSTANT:
                twins[value] = trace.lift(value.settings["array"])
            elif value.primitive is not INPUT:
                call = value.primitive, [twins[x] for x in value.inputs], value.settings
                twins[value] = trace.record(*call, spec_of(value), stored.get(value))
        trace.effects.clear()  # The forward pass has made these checks.
