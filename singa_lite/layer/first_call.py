"""A layer's first call: creating its parameters, and noting the shapes for a checkpoint."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from singa_lite.autograd import Parameter, Tensor
from singa_lite.callers import warn
from singa_lite.core.context import context, switched
from singa_lite.core.tape import Leaf, nodes_behind
from singa_lite.core.tracer import untraced
from singa_lite.errors import GradientError, ShapeError, StateError
from singa_lite.layer.modes import lasting_modes
from singa_lite.layer.named_tensors import give_name
from singa_lite.transforms.jit.recording import Recording
from singa_lite.transforms.jit.run import Run

if TYPE_CHECKING:
    from singa_lite.layer.base import Layer


def initialize(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Run the layer's `initialize`, outside any trace, and take in what it made."""
    method, before = type(layer).initialize, dict(layer.members())
    for name, member in before.items():
        if isinstance(member, Tensor):
            _check_reachable(member, layer._path + name)
    if (journal := context.journal) and journal.commits:  # A failed step forgets what it created.
        attributes = {
            k: copy.copy(v) if type(v) in (list, dict) else v for k, v in vars(layer).items()
        }
        journal.on_undo(id(layer), partial(object.__setattr__, layer, "__dict__", attributes))
    with untraced(), switched(journal=None), lasting_modes():
        getattr(method, "body", method)(layer, *args, **kwargs)
    if method.__module__.startswith("singa_lite."):  # A user's may mean to replace a placeholder.
        _keep_given(layer, before)
    layer._initialized, layer._first_call = True, describe(args, kwargs)
    for name, member in layer.members():
        adopt(member)
        if not isinstance(member, Tensor) and name not in before:
            with lasting_modes():
                member.train(layer._training)
        if isinstance(member, Tensor) or not member._path:
            give_name(member, layer._path + name)


def rehearse(layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A traced call of `forward`, which creates parameters but writes to no tensor."""
    run = Run(Recording())
    run.rehearsing = True
    with untraced(), switched(layer=layer):
        args = layer._adapted(args)

        def forward() -> None:
            layer.forward(*args, **kwargs)

        run.execute(forward, commit=False)


def awaited_in(layer: Layer) -> Iterator[Layer]:
    """The layer and those inside it, as far as they have yet to create their parameters."""
    return (x for x in _with_insides([layer]) if not isinstance(x, Tensor) and x._awaits_first_call)


def adopt(member: object) -> None:
    """Make a Parameter of a leaf that would otherwise get gradients and never train."""
    if type(member) is Tensor and member.requires_grad and member.is_leaf:
        member.__class__ = Parameter


def check_kept(layer: Layer, outer: Layer) -> None:
    """Speak up if `layer`, whose first call this is, has weights that no layer holds."""
    if layer._path:
        return
    stray = _with_own_weights([layer], [x for _, x in outer.walk()])
    if stray is not None and not stray._made_in_forward and context.recording:
        warn(
            f"{type(outer).__name__} calls a {type(stray).__name__} that is not among its "
            "attributes, so checkpoints, get_params and eval() leave that out. Assign it to one, "
            "alone or in a list or a dict, or give it to register_layers."
        )
    elif not context.interpreter.rehearsing:
        _refuse_if_new(stray, outer)


def check_not_remade(old: list[Layer | Tensor], new: list[Layer | Tensor], outer: Layer) -> None:
    """`forward` is about to store `new` in the place of `old`."""
    if any(not isinstance(x, Tensor) and not x._initialized for x in new):
        _refuse_if_new(_with_own_weights(old, _with_insides(new)), outer)


def _refuse_if_new(dropped: Layer | None, outer: Layer) -> None:
    if dropped is not None and dropped._made_in_forward:
        raise StateError(
            f"{type(outer).__name__} creates a new {type(dropped).__name__} on each call, so its "
            "weights would never train. Create it once, in __init__ or initialize."
        )


def _with_own_weights(members: list[Any], kept: list[Any]) -> Layer | None:
    """A layer in or among `members` that has, or will have, weights to train beyond the `kept`."""
    held = {*map(id, kept)}
    for x in _with_insides(members):
        if not isinstance(x, Tensor) and id(x) not in held:
            own = [p for _, p in x.members() if isinstance(p, Parameter) and id(p) not in held]
            if x._awaits_first_call or any(p.requires_grad for p in own):
                return x  # type: ignore[no-any-return]
    return None


def _with_insides(members: list[Any]) -> list[Any]:
    layers = [x for x in members if not isinstance(x, Tensor)]
    return [*members, *[x for layer in layers for _, x in layer.walk()]]


def _check_reachable(member: Tensor, name: str) -> None:
    leaves = [node for node in nodes_behind([member.edge]) if isinstance(node, Leaf)]
    if leaves and all(leaf.tensor() is None for leaf in leaves):
        raise GradientError(
            f"{name} was computed from a parameter that nothing holds, so it would never train. "
            "Write Parameter(x * 0.1) in place of Parameter(x) * 0.1."
        )


def _keep_given(layer: Layer, before: dict[str, Layer | Tensor]) -> None:
    """Weights that were assigned ahead of the first call, tied ones for example, stay."""
    given = {name: x for name, x in before.items() if isinstance(x, Tensor) and name in vars(layer)}
    made = {name: getattr(layer, name) for name in given}
    vars(layer).update(given)
    for name, tensor in given.items():
        if isinstance(made[name], Tensor) and made[name].shape != tensor.shape:
            raise ShapeError(
                f"{type(layer).__name__} needs {name} of shape {made[name].shape} for this input, "
                f"but was given {tensor.shape}."
            )


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The arguments as JSON, with no tensor's values. None if they hold other data or objects."""

    def described(value: Any, alone: bool = False) -> Any:
        if isinstance(value, Tensor):
            return {"shape": value.held.shape, "dtype": value.dtype.name}
        if isinstance(value, list | tuple):
            return [described(item) for item in value]
        if value is None or (alone and isinstance(value, int | float)):
            return value
        raise LookupError

    try:
        named = {name: described(value, alone=True) for name, value in kwargs.items()}
        return json.dumps([[described(value, alone=True) for value in args], named])
    except LookupError:
        return None


def arguments(description: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments like the described ones, with zeros in the tensors."""

    def example(value: Any) -> Any:
        if isinstance(value, dict):
            return Tensor.wrap(np.broadcast_to(np.zeros((), value["dtype"]), value["shape"]))
        return tuple(map(example, value)) if isinstance(value, list) else value

    args, kwargs = json.loads(description)
    return example(args), {name: example(value) for name, value in kwargs.items()}
