"""Views. Arrays never change, so a view is a tensor that passes its writes on to its base."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from singa_lite.core.context import context, no_grad
from singa_lite.errors import GradientError

if TYPE_CHECKING:
    from singa_lite.core.tensor import Tensor

    Read = Callable[[Tensor], Tensor]
    Write = Callable[[Tensor, Tensor], object]


class Origin(NamedTuple):
    """`read(base)` gives the view's values, and `write(base, view)` puts them back."""

    base: Callable[[], Tensor | None]
    read: Read
    write: Write

    @property
    def detaches(self) -> bool:
        return self.write is _overwrite


def view(base: Tensor, read: Read, write: Write, weakly: bool = False) -> Tensor:
    """`read(base)`. As in NumPy, writing to that changes `base` too."""
    result = read(base)
    if result is not base:
        result.origin = Origin(weakref.ref(base) if weakly else lambda: base, read, write)
    return result


def reshaped(base: Tensor, read: Read) -> Tensor:
    return view(base, read, lambda x, view: x._update(view.reshape(x.shape)))


def detached(base: Tensor, untaped: Read) -> Tensor:
    """`untaped(base)`, as a view. It refers to a base that is on the tape only weakly, or else
    keeping a detached loss would keep every value that the tape has saved."""
    root = base
    while not root.is_leaf and root.origin and (parent := root.origin.base()) is not None:
        root = parent
    return view(base, untaped, _overwrite, weakly=not root.is_leaf)


def _overwrite(x: Tensor, values: Tensor) -> None:
    x.set_value(values)


def refreshed(x: Tensor) -> Tensor:
    """x with what its base holds now, so that updating x undoes no later write to the base."""
    if not x.origin or (base := x.origin.base()) is None:
        return x
    if x.origin.detaches or _writes_to_trained_leaf(x) or not context.recording:
        with no_grad():
            x.array = x.origin.read(refreshed(base)).array
    else:
        fresh = x.origin.read(refreshed(base))
        x.array = fresh.array
        x._take_place_on_tape(fresh.edge)
    return x


def _with_bases(x: Tensor) -> Iterator[Tensor]:
    """x, and each tensor that a write to x would pass its gradient to."""
    yield x
    while x.origin and not x.origin.detaches and (base := x.origin.base()) is not None:
        yield (x := base)


def _writes_to_trained_leaf(x: Tensor) -> bool:
    return any(y.is_leaf and y.requires_grad for y in _with_bases(x))


def check_recordable(x: Tensor, source: Tensor) -> None:
    """Raise if writing `source` to x would turn a leaf that has to stay one into a result."""
    if x.origin is None and x.edge is None and source.edge is None:
        return
    is_parameter = any(y._is_parameter for y in _with_bases(x))
    if _writes_to_trained_leaf(x) or (is_parameter and source.requires_grad):
        raise GradientError(
            "An in-place write to a Parameter, or to a leaf that needs a gradient, cannot be "
            "recorded. Write `y = y + ...` to make a new tensor, or update it under "
            "autograd.no_grad()."
        )


def write_back(x: Tensor) -> None:
    if x.origin and (base := x.origin.base()) is not None:
        x.origin.write(base, x)
