"""What a forward trace hands to its backward one, so that the costly parts are computed once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from singa_lite import backend
from singa_lite.backend import Array, Spec, spec_of
from singa_lite.ir.trace import Trace
from singa_lite.ir.value import CONSTANT, INPUT, Value, ancestors

_MOST_GROWTH = 2
"""A product that outgrows its operands further, as long attention's scores do, is not kept."""
_MANY_ALIKE = 8


def repays_storing(value: Value) -> bool:
    """For large values. Elementwise work on those is cheaper to do again than to store."""
    if value.primitive in (backend.matmul, backend.conv):
        return value.size <= _MOST_GROWTH * sum(x.size for x in value.inputs)
    is_reduction = isinstance(value.primitive, backend.Reduction)
    return is_reduction or value.primitive in (backend.top_indices, backend.argmax)


@dataclass(frozen=True)
class Residuals:
    """Some values of a trace whose function was `given` these arguments.

    Each of the `bundles` travels as one array, since an array costs more Python than a time step.
    """

    given: Sequence[Any] = ()
    bundles: Sequence[Sequence[Value]] = ()

    @classmethod
    def behind(
        cls, needed: Iterable[Value], given: Sequence[Any], is_worth: Callable[[Value], bool]
    ) -> Self:
        """The values worth keeping that are the nearest to those `needed`."""
        needed, alike = list(needed), defaultdict[Spec, list[Value]](list)
        redone = ancestors(needed, stop=is_worth)
        reached = {*needed, *[x for value in redone for x in value.inputs]}
        for value in sorted(filter(is_worth, reached), key=lambda value: value.number):
            alike[spec_of(value)].append(value)
        bundles: list[list[Value]] = []
        for (shape, _), values in alike.items():
            bundles += [values] if shape and len(values) >= _MANY_ALIKE else [[x] for x in values]
        return cls(given, bundles) if bundles else cls()

    def arrays(self) -> list[Array]:
        return [backend.concatenate(*xs, axis=0) if len(xs) > 1 else xs[0] for xs in self.bundles]

    def supply(self, trace: Trace, arguments: Sequence[Any]) -> None:
        """Where `trace` would compute the values again, make it read the last of its `arguments`.

        Those before them are the forward function's.
        """
        count, stored = len(self.bundles), dict[Value, Any]()
        for values, array in zip(self.bundles, arguments[-count:]):
            stored |= zip(values, _parts(array, len(values)))
        twins = dict(zip(self.given, arguments[-count - len(self.given) :]))
        for value in ancestors(stored):
            if value.primitive is CONSTANT:
                twins[value] = trace.lift(value.settings["array"])
            elif value.primitive is not INPUT:
                call = value.primitive, [twins[x] for x in value.inputs], value.settings
                twins[value] = trace.record(*call, spec_of(value), stored.get(value))
        trace.effects.clear()  # The forward pass has made these checks.


def _parts(array: Array, count: int) -> list[Array]:
    if count == 1:
        return [array]
    rows, rest = array.shape[0] // count, [*map(range, array.shape[1:])]
    spans = [range(i * rows, (i + 1) * rows) for i in range(count)]
    return [backend.slice(array, region=(span, *rest)) for span in spans]
