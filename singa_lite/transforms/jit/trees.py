"""Arguments and results as a flat list of tensors, plus a hashable description of the rest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import is_not
from typing import Any

import numpy as np

from singa_lite.autograd import Parameter, Tensor
from singa_lite.ir.trace import obstruct

PLAIN = (int, bool, str, bytes, type(None), range)
_ARRAYS, _NUMBERS = (np.ndarray, Tensor), (float, np.number, np.bool_)
_LEAF = "tensor"


class Same(int):
    """Stands for an object in a key. It is the object's id, which it keeps from being reused."""

    thing: object


class Number(str):
    """Equal by its repr: 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN is NaN."""

    thing: object


def flatten(tree: Any, leaves: list[Any]) -> Any:
    """Append the tensors and arrays in `tree` to `leaves`, and describe what holds them.

    A Parameter is no leaf: optimizers know it by identity, so it cannot be swapped for another.
    """
    kind = type(tree)
    if isinstance(tree, _ARRAYS) and kind is not Parameter:
        is_swapped = isinstance(tree, np.ndarray) and not tree.dtype.isnative
        leaves.append(tree.astype(tree.dtype.newbyteorder()) if is_swapped else tree)
        return _LEAF
    if kind in PLAIN:
        return kind, tree
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return kind, tuple([flatten(part, leaves) for part in tree])
    if kind is dict:
        return kind, tuple([(flatten(k, leaves), flatten(v, leaves)) for k, v in tree.items()])
    form = Number(repr(tree)) if isinstance(tree, _NUMBERS) else Same(id(tree))
    form.thing = tree
    return form


def rebuild(
    form: Any, leaves: Iterator[Any], on_object: Callable[[Any], None] | None = None
) -> Any:
    """The inverse of `flatten`. `on_object` is shown whatever `form` holds by identity."""
    if form is _LEAF:
        return next(leaves)
    if isinstance(form, Same | Number):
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
        self.form = flatten(self.given if kwargs else args, self.leaves), bool(kwargs)

    def call(
        self,
        function: Callable[..., Any],
        leaves: Iterable[Any],
        on_object: Callable[[Any], None] | None = None,
    ) -> Any:
        """`function` of these arguments, with other `leaves` in place of their own."""
        form, has_keywords = self.form
        parts = rebuild(form, iter(leaves), on_object)
        args, kwargs = parts if has_keywords else (parts, {})
        with _mirrored(self.given, (args, kwargs)):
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
