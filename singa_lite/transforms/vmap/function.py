"""`vmap` itself: its arguments and its results."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from singa_lite.core import tree
from singa_lite.core.gradient_flow import identity
from singa_lite.core.tensor import FromArray, Tensor, as_tensor
from singa_lite.core.tree import Tree
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.rearranging import moveaxis
from singa_lite.transforms.vmap.mapping import Mapping


def vmap(f: Callable[..., Tree], in_axes: Tree = 0, out_axes: Tree = 0) -> Callable[..., Any]:
    """`f`, which takes one sample, as a function of a batch. Its Python runs once for all of them.

    `in_axes` says which axis of the positional arguments runs over the samples, or None where they
    share the argument. It is one for all, or a tuple with an item for each, which may be nested as
    that argument is. Keyword arguments are mapped over axis 0. `out_axes` likewise says where the
    samples go in the results. Each sample draws its own random numbers.
    """

    @wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Tree:
        given = (args, kwargs)
        leaves, axes = tree.leaves(given), _axes_for(given, (in_axes, 0), "in_axes")
        batches = {
            i: _batch(x, axis)
            for i, (x, axis) in enumerate(zip(leaves, axes))
            if axis is not None and x is not None
        }
        sizes = [x.shape[0] for x in batches.values()]
        if not sizes or any(n != sizes[0] for n in sizes):
            raise ShapeError(f"vmap needs mapped axes of one size, but got the sizes {sizes}.")
        with Mapping(next(iter(batches.values()))) as mapping:
            samples = {i: mapping.argument(x) for i, x in batches.items()}
            args, kwargs = tree.with_leaves(given, (dict(enumerate(leaves)) | samples).values())
            result = f(*args, **kwargs)
            axes = _axes_for(result, out_axes, "out_axes")
            results = [_result(mapping, y, axis) for y, axis in zip(tree.leaves(result), axes)]
        placed = [moveaxis(y, 0, n) if n and y is not None else y for y, n in zip(results, axes)]
        return tree.with_leaves(result, placed)

    return mapped


def _axes_for(values: Tree, axes: Tree, name: str) -> list[int | None]:
    """One for each leaf of `values`. An axis that stands for a container holds for all in it."""
    if (inner_axes := tree.children(axes)) is None:
        if axes is not None and (isinstance(axes, bool) or not isinstance(axes, int | np.integer)):
            raise ArgumentError(f"vmap needs integers or None as {name}, but got {axes!r}.")
        return [axes if axes is None else int(axes)] * len(tree.leaves(values))
    inside = tree.children(values)
    if inside is None or inside.keys() != inner_axes.keys():
        found = f"one {type(values).__name__}" if inside is None else f"the items {[*inside]}"
        raise ArgumentError(f"vmap's {name} has {axes!r} for {found}.")
    return [axis for key, x in inside.items() for axis in _axes_for(x, inner_axes[key], name)]


def _batch(x: object, axis: int) -> Tensor:
    """With the samples along its first axis."""
    if not isinstance(x, Tensor | np.ndarray) or not -x.ndim <= axis < x.ndim:
        found = f"the shape {x.shape}" if isinstance(x, Tensor | np.ndarray) else f"{x!r:.60}"
        raise ShapeError(
            f"vmap needs a Tensor or an array with an axis {axis}, but got {found}. For an "
            "argument that the samples share, give None in in_axes."
        )
    if isinstance(x, np.ndarray):
        return FromArray(np.moveaxis(x, axis, 0))
    if axis % x.ndim == 0:
        return x
    batch = moveaxis(x, axis, 0)
    return FromArray.wrap(batch.array, batch.edge) if type(x) is FromArray else batch


def _result(mapping: Mapping, y: object, axis: int | None) -> Any:
    if y is not None and axis is not None:
        batch = mapping.stacked(as_tensor(y))
        with mapping.outside():
            return identity(batch)  # It may be an argument, or serve for two results.
    if isinstance(y, Tensor) and mapping.maps(y.held):
        raise ArgumentError("vmap's out_axes has None for a result that differs between samples.")
    return y
