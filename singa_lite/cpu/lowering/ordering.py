"""The order in which values are scheduled: that of the trace, with two kinds brought forward."""

from bisect import bisect_left
from collections.abc import Callable, Mapping

from singa_lite import backend
from singa_lite.backend.sizes import same
from singa_lite.cpu.lowering.layout import Layout
from singa_lite.cpu.runtime.varying import typical
from singa_lite.ir.control import may_raise
from singa_lite.ir.value import Value

_LARGE = 1 << 15


def ordered(
    layout: Layout, updated: Mapping[Value, Value], fusable: Callable[[Value], bool]
) -> list[Value]:
    """`updated` gives the state that each new value replaces.

    Arithmetic on scalars, such as a learning rate, goes first, or it would come between loops that
    could be one. A large weight is updated as early as is safe, while its gradient is in the cache.
    """
    values, views, updating = layout.values, layout.views, _only_for_state(layout, updated)
    last_check = max((value.number for value in values if may_raise(value)), default=-1)
    last_read = {views[x].storage: y.number for y in values if y not in updating for x in y.inputs}
    # A product that reads the weight may run as late as its epilogue. So an update goes only just
    # before a value that has a kernel of its own, where no product is still waiting.
    pauses = [
        y.number - 1 for y in values if y.inputs and not fusable(y) and y not in layout.aliases
    ]
    pauses += [value.number for value in values[-1:]]
    turn: dict[Value, int] = {}
    for value in values:
        soonest = max((turn[x] for x in value.inputs), default=-1)
        if value in updating and value in updated:
            soonest = max(soonest, last_check, last_read.get(views[updated[value]].storage, -1))
            soonest = pauses[bisect_left(pauses, soonest)]
        is_scalar = same(value.size, 1) and soonest < 0 and fusable(value)
        is_source = not value.inputs and not value.primitive.can_fail  # Effects keep their order.
        moves = value in updating or is_scalar or is_source
        turn[value] = min(soonest, value.number) if moves else value.number
    return sorted(values, key=turn.__getitem__)


def _only_for_state(layout: Layout, updated: Mapping[Value, Value]) -> set[Value]:
    """The large elementwise values that nothing but new state depends on."""
    found: set[Value] = set()
    for value in reversed(layout.values):
        large = typical(value.size) > _LARGE and isinstance(value.primitive, backend.Elementwise)
        is_result = value in layout.ends and value not in updated
        if large and not is_result and found.issuperset(layout.users[value]):
            found.add(value)
    return found
