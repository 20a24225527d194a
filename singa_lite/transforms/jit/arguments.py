"""The arguments of a compiled function."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import is_not
from typing import Any

import numpy as np

from singa_lite.backend import NumpyArray
from singa_lite.core import tree
from singa_lite.core.tensor import FromArray, Tensor
from singa_lite.ir.trace import key_of

_ARRAYS = (Tensor, np.ndarray)


def are_arrays(args: tuple[Any, ...]) -> bool:
    return all(map(isinstance, args, repeat(_ARRAYS)))


def as_argument(array: NumpyArray) -> Tensor:
    """A copy, since the plan may read it after the caller's code has changed it."""
    return FromArray.wrap(np.array(array)) if array.dtype.isnative else FromArray(array)


def flattened(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[object, Callable[..., Any], list[Any]]:
    """For a pure function: a key for its settings, itself as a function of arrays, and those."""
    paths, leaves = zip(*tree.leaves_with_paths((args, kwargs, None)))
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]

    def of_tensors(*tensors: Tensor) -> Any:
        new = dict(enumerate(leaves)) | dict(zip(positions, tensors))
        positional, named, _ = tree.with_leaves((args, kwargs, None), new.values())
        return function(*positional, **named)

    return (paths, *map(_key_of_argument, leaves)), of_tensors, [leaves[i] for i in positions]


class _Identity(int):
    """Stands for an object in a key. It is the object's id, which it keeps from being reused."""

    thing: object


def _key_of_argument(leaf: object) -> object:
    if isinstance(leaf, _ARRAYS):
        return Tensor
    if leaf is None or isinstance(leaf, int | float | str | bytes | np.generic):
        return key_of(leaf)
    identity = _Identity(id(leaf))
    identity.thing = leaf
    return _Identity, identity


def with_tensors(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """The call, with a Tensor for each array among the arguments."""
    if not kwargs and are_arrays(args):
        return partial(function, *[x if isinstance(x, Tensor) else as_argument(x) for x in args])
    copies: list[tuple[Any, Any, list[Any]]] = []
    originals: dict[int, Any] = {}

    def converted(node: Any) -> Any:
        if isinstance(node, np.ndarray):
            new = as_argument(node)
        elif isinstance(node, tuple | list | dict) and (inside := tree.children(node)):
            items = {key: converted(child) for key, child in inside.items()}
            if not any(map(is_not, items.values(), inside.values())):
                return node
            new = tree.rebuilt(node, items)
            copies.append((node, new, [*items.values()]))
        else:
            return node
        originals[id(new)] = node
        return new

    positional = [x if isinstance(x, Tensor) else converted(x) for x in args]
    named = {name: converted(x) for name, x in kwargs.items()}
    if not copies:
        return partial(function, *positional, **named)

    def call() -> Any:
        """A list or a dict that held arrays is a copy, so what is done to it is passed on."""
        try:
            return function(*positional, **named)
        finally:
            for original, copy, before in copies:
                after = tree.children(copy) or {}
                is_changed = len(after) != len(before) or any(map(is_not, after.values(), before))
                if is_changed or (isinstance(copy, dict) and [*copy] != [*original]):
                    items = {key: originals.get(id(x), x) for key, x in after.items()}
                    original.clear()
                    if isinstance(original, dict):
                        original.update(items)
                    else:
                        original.extend(items.values())

    return call
