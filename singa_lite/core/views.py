"""Views. Arrays never change, so a view is a tensor that passes its writes on to its base."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from singa_lite.core.context import no_grad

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
    return view(base, read, lambda x, view: x.assign(view.reshape(x.shape)))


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
    if x.origin and (base := x.origin.base()) is not None:
        with no_grad():
            x.array = x.origin.read(refreshed(base)).array
    return x


def write_back(x: Tensor) -> None:
    if x.origin and (base := x.origin.base()) is not None:
        x.origin.write(base, x)
