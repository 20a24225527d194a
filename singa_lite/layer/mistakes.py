"""Checks for the ways in which a layer would silently misread its input, or lose its weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from singa_lite.autograd import Parameter, Tensor
from singa_lite.callers import warn
from singa_lite.core.context import context
from singa_lite.core.tape import Leaf, nodes_behind
from singa_lite.errors import ArgumentError, GradientError, ShapeError, StateError
from singa_lite.layer.ownership import Member

if TYPE_CHECKING:
    from singa_lite.layer.base import Layer


def check_replacement(layer: Layer, name: str, value: object) -> None:
    """`value` is about to take the place of a Parameter."""
    if isinstance(value, np.ndarray) or (type(value) is Tensor and not value.requires_grad):
        raise ArgumentError(
            f"{layer._path}{name} is a Parameter, and would stop training. Assign a "
            f"Parameter(...), or write the values with `{name}.data = ...`."
        )


def check_rank(layer: Layer, rank: int | None, x: Tensor) -> None:
    """PyTorch reads an input with one axis too few as a single sample, and not as a batch."""
    if rank is not None and x.ndim != rank + 2:
        raise ShapeError(
            f"{type(layer).__name__} needs {rank + 2} axes, (batch, channels, *size), but got "
            f"{x.shape}. For one sample, pass x[None]."
        )


def check_source_is_alive(member: Tensor, name: str) -> None:
    leaves = [node for node in nodes_behind([member.edge]) if isinstance(node, Leaf)]
    if leaves and all(leaf.tensor() is None for leaf in leaves):
        raise GradientError(
            f"{name} was computed from a parameter that nothing holds, so it would never train. "
            "Write Parameter(x * 0.1) in place of Parameter(x) * 0.1."
        )


def check_is_owned(layer: Layer, caller: Layer) -> None:
    """`layer` is in its first call, and is a member of no layer."""
    stray = _with_own_weights([layer], [x for _, x in caller.walk()])
    if stray is None:
        return
    if stray._made_in_forward:
        raise _made_on_each_call(stray, caller)
    if context.recording:
        warn(
            f"{type(caller).__name__} calls a {type(stray).__name__} that neither its attributes "
            "nor its forward lead to, so checkpoints, get_params and eval() leave that out. Assign "
            "it to an attribute, or give it to register_layers."
        )


def check_not_remade(old: list[Member], new: list[Member], owner: Layer) -> None:
    """The owner's `forward` is about to store `new` in the place of `old`."""
    if any(not isinstance(x, Tensor) and not x._initialized for x in new):
        dropped = _with_own_weights(old, _with_insides(new))
        if dropped is not None and dropped._made_in_forward:
            raise _made_on_each_call(dropped, owner)


def _made_on_each_call(layer: Layer, caller: Layer) -> StateError:
    return StateError(
        f"{type(caller).__name__} creates a new {type(layer).__name__} on each call, so its "
        "weights would never train. Create it once, in __init__ or initialize."
    )


def _with_own_weights(members: list[Member], kept: list[Member]) -> Layer | None:
    """A layer in or among `members` that has, or will have, weights to train beyond the `kept`."""
    held = {*map(id, kept)}
    for x in _with_insides(members):
        if not isinstance(x, Tensor) and id(x) not in held:
            own = [p for _, p in x.members() if isinstance(p, Parameter) and id(p) not in held]
            if x._awaits_first_call or any(p.requires_grad for p in own):
                return x
    return None


def _with_insides(members: list[Member]) -> list[Member]:
    layers = [x for x in members if not isinstance(x, Tensor)]
    return [*members, *[x for layer in layers for _, x in layer.walk()]]
