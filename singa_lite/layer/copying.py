"""`copy.deepcopy` of a layer.

Python shares functions between a copy and its original, so a closure in the copy would go on
calling the original's layers. Here such a closure is rebuilt around their copies.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

from singa_lite.core import tree
from singa_lite.layer.closures import referred_to
from singa_lite.layer.ownership import attributes_of, layers_in

if TYPE_CHECKING:
    from singa_lite.layer.base import Layer

Memo = dict[int, Any]
"""`deepcopy`'s record of the copy of each object, by the original's id."""


def deep_copy(layer: Layer, memo: Memo) -> Layer:
    _rebuild_closures(layer, memo)
    if id(layer) not in memo:  # A closure may have led back to it.
        # This is what `deepcopy` does for an object that has no `__deepcopy__`.
        copy._reconstruct(layer, memo, *layer.__reduce_ex__(2))  # type: ignore[attr-defined]
    twin: Layer = memo[id(layer)]
    return twin


def _rebuild_closures(layer: Layer, memo: Memo) -> None:
    """Enter each function in `memo` before anything is copied, since the copies will hold them."""
    inside = {id(layer), *[id(member) for _, member in layer.walk()]}
    pending = [value for _, x in layers_in(layer) for _, value in attributes_of(x)]
    unfilled: list[tuple[Callable[[Any], None], object]] = []
    for value in pending:
        if isinstance(value, partial):
            pending += tree.leaves((value.func, value.args, value.keywords))
        elif isinstance(value, FunctionType) and id(value) not in memo:
            memo[id(value)], contents = _with_empty_cells(value, lambda x: id(x) in inside)
            unfilled += contents
            pending += tree.leaves([content for _, content in contents])
        elif not isinstance(value, FunctionType) and callable(value):
            pending += tree.leaves(getattr(value, "__dict__", {}).get("__wrapped__"))
    for fill, content in unfilled:
        fill(copy.deepcopy(content, memo))


def _with_empty_cells(
    function: FunctionType, is_copied: Callable[[object], bool]
) -> tuple[FunctionType, list[tuple[Callable[[Any], None], object]]]:
    """A function like this one, and for each gap in it a setter and the value to copy into it."""
    paths = [path for path, _ in referred_to(function, is_copied)]
    if not paths:
        return function, []
    variables = {path[0] for path in paths if path}
    cells = list(function.__closure__ or ())
    gaps: list[tuple[Callable[[Any], None], object]] = []
    for i, name in enumerate(function.__code__.co_freevars):
        with suppress(ValueError):  # The variable has no value yet.
            content = cells[i].cell_contents
            if name in variables or any(referred_to(content, is_copied)):
                cells[i] = CellType()
                gaps.append((partial(setattr, cells[i], "cell_contents"), content))
    twin = FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
    for name in "__defaults__", "__kwdefaults__", "__dict__":
        gaps.append((partial(setattr, twin, name), getattr(function, name)))
    return twin, gaps
