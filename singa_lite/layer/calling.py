"""Calling a layer with other tensors than its own."""

import copy
import sys
from collections.abc import Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from singa_lite.autograd import Parameter, Tensor, as_tensor
from singa_lite.core import tree
from singa_lite.errors import ShapeError, StateError
from singa_lite.layer.base import Layer
from singa_lite.layer.copying import Memo

__all__ = ["call_with"]

_FUNCTIONS = (FunctionType, MethodType, partial)


def call_with(layer: Layer, tensors: Mapping[str, ArrayLike], /, *args: Any, **kwargs: Any) -> Any:
    """The layer's `forward`, with `tensors` in place of those of the same names in `get_states`.

    Gradients flow to the given tensors, and to the layer's own for the rest. It is a copy of the
    layer that runs, which shares its arrays. So nothing is written to the layer, and threads may
    share it. Running statistics are updated only in tensors that are given for them.
    """
    states = layer.get_states()
    if unknown := [name for name in tensors if name not in states]:
        raise StateError(f"The names {unknown[:5]} are not among {list(states)[:5]}...")
    given = {id(states[name]): _checked(name, states[name], x) for name, x in tensors.items()}
    members = [layer, *[member for _, member in layer.walk()]]
    memo: Memo = {
        id(x): _stand_in(x, given.get(id(x), x)) for x in members if isinstance(x, Tensor)
    }
    must_copy = {id(member): True for member in members}
    for member in members:
        if isinstance(member, Layer):
            _share_attributes(member, memo, must_copy)
    return copy.deepcopy(layer, memo).forward(*args, **kwargs)


def _share_attributes(holder: object, memo: Memo, must_copy: dict[int, bool]) -> bool:
    """Enter in `memo` those that lead to no member, as themselves. It says whether any is left."""
    values = tree.leaves(vars(holder))
    for value in values:
        if id(value) in must_copy:
            continue
        must_copy[id(value)] = False  # For now, in case it leads back to itself.
        # `deepcopy` of a layer sees to functions, and to what they close over.
        is_function = isinstance(value, _FUNCTIONS) or "__wrapped__" in getattr(
            value, "__dict__", ()
        )
        if is_function or (_is_helper(value) and _share_attributes(value, memo, must_copy)):
            must_copy[id(value)] = True
        else:
            memo[id(value)] = value
    return any(must_copy[id(value)] for value in values)


def _is_helper(value: object) -> bool:
    """Whether it is a user's object, which may call a member. An optimizer only refers to them."""
    if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
        return False
    packages = [cls.__module__.partition(".")[0] for cls in type(value).__mro__]
    is_standard = packages[0] in sys.stdlib_module_names and type(value) is not SimpleNamespace
    return not is_standard and "singa_lite" not in packages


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
