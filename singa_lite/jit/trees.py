"""Arguments and results as a flat list of tensors, plus a hashable description of the rest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import is_not
from typing import Any

import numpy as np

from singa_lite.autograd import Parameter, Tensor
from singa_lite.graph.trace import obstruct

PLAIN = (int, bool, str, bytes, type(None), range)
_LEAF = "tensor"


class Same:
    """Stands for an object in a key, and equals only the one made for that very object."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.thing is self.thing


class Number(Same):
    """Equal by type and digits: 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN is NaN."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(repr(self.thing))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and repr(other.thing) == repr(self.thing)


def flatten(tree: Any, leaves: list[Any]) -> Any:
    """Append the tensors and arrays in `tree` to `leaves`, and describe what holds them.

    A Parameter is no leaf: optimizers know it by identity, so it cannot be swapped for another.
    """
    kind = type(tree)
    if isinstance(tree, np.ndarray | Tensor) and kind is not Parameter:
        is_swapped = isinstance(tree, np.ndarray) and not tree.dtype.isnative
        leaves.append(tree.astype(tree.dtype.newbyteorder()) if is_swapped else tree)
        return _LEAF
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return kind, tuple([flatten(part, leaves) for part in tree])
    if kind is dict:
        return kind, tuple([(flatten(k, leaves), flatten(v, leaves)) for k, v in tree.items()])
    if kind in PLAIN:
        return kind, tree
    return Number(tree) if isinstance(tree, float | np.number | np.bool_) else Same(tree)


def rebuild(
    form: Any, leaves: Iterator[Any], on_object: Callable[[Any], None] | None = None
) -> Any:
    """The inverse of `flatten`. `on_object` is shown whatever `form` holds by identity."""
    if form is _LEAF:
        return next(leaves)
    if isinstance(form, Same):
        if on_object and type(form) is Same:
            on_object(form.thing)
        return form.thing
    kind, parts = form
    if kind in PLAIN:
        return parts
    if kind is dict:
        return {rebuild(k, leaves, on_object): rebuild(v, leaves, on_object) for k, v in parts}
    return getattr(kind, "_make", kind)([rebuild(part, leaves, on_object) for part in parts])


class Arguments:
    """One call's arguments: the tensors and arrays among them, and the `form` of the rest."""

    __slots__ = ("form", "given", "leaves")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given = args, kwargs
        self.leaves: list[Any] = []
        self.form = flatten(self.given, self.leaves)

    def call(
        self,
        function: Callable[..., Any],
        leaves: Iterable[Any],
        on_object: Callable[[Any], None] | None = None,
    ) -> Any:
        """`function` of these arguments, with other `leaves` in place of their own."""
        args, kwargs = rebuilt = rebuild(self.form, iter(leaves), on_object)
        with _mirrored(self.given, rebuilt):
            return function(*args, **kwargs)


@contextmanager
def _mirrored(given: Any, rebuilt: Any) -> Iterator[None]:
    """What is done to the lists and dicts in `rebuilt` is then done to those in `given`."""
    originals, snapshots, pending = {}, [], [(given, rebuilt)]
    for original, copy in pending:
        originals[id(copy)] = original
        if copy is not original and isinstance(copy, tuple | list | dict):
            snapshots.append((original, copy, _parts(copy)))
            pending += zip(_parts(original), _parts(copy))
    try:
        yield
    finally:
        for original, copy, before in snapshots:
            if len(after := _parts(copy)) != len(before) or any(map(is_not, after, before)):
                obstruct("changes a list or a dict that it was given")
                parts = [originals.get(id(part), part) for part in after]
                original.clear()
                if isinstance(original, dict):
                    original.update(zip(parts, parts[len(copy) :]))
                else:
                    original += parts


def _parts(container: Any) -> list[Any]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]
