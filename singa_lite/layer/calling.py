"""Calling a layer with other tensors than its own."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from singa_lite.autograd import Parameter, Tensor, as_tensor
from singa_lite.core import tree
from singa_lite.errors import ShapeError, StateError
from singa_lite.layer.base import Layer
from singa_lite.layer.copying import Memo

__all__ = ["call_with"]


def call_with(layer: Layer, tensors: Mapping[str, ArrayLike], /, *args: Any, **kwargs: Any) -> Any:
    """`layer(*args, **kwargs)`, with `tensors` in place of those of the same names in `get_states`.

    Gradients flow to the given tensors, and to the layer's own for the rest. It is a copy of the
    layer that runs, which shares its arrays. So nothing is written to the layer, and threads may
    share it. Running statistics are updated only in tensors that are given for them.
    """
    states = layer.get_states()
    if unknown := [name for name in tensors if name not in states]:
        raise StateError(f"The names {unknown[:5]} are not among {list(states)[:5]}...")
    given = {id(states[name]): _checked(name, states[name], x) for name, x in tensors.items()}
    memo: Memo = {}
    for member in layer, *[member for _, member in layer.walk()]:
        if isinstance(member, Tensor):
            memo[id(member)] = _stand_in(member, given.get(id(member), member))
            continue
        for value in tree.leaves(vars(member)):
            if not callable(value):  # Such as a model's optimizer, which is costly to copy.
                memo.setdefault(id(value), value)
    return copy.deepcopy(layer, memo)(*args, **kwargs)


def _checked(name: str, own: Tensor, given: ArrayLike) -> Tensor:
    x = Tensor(given, own.dtype) if isinstance(given, np.ndarray) else as_tensor(given)
    if x.shape != own.shape:
        raise ShapeError(f"{name} has shape {own.shape}, but got {x.shape}.")
    return x


def _stand_in(own: Tensor, used: Tensor) -> Tensor:
    """What the copy holds for `own`. Layers tell their parameters by class."""
    if used is not own and (isinstance(used, Parameter) or not isinstance(own, Parameter)):
        return used
    x = (Parameter if isinstance(own, Parameter) else Tensor).wrap(used.array, used.edge)
    x.name = own.name
    return x
