"""Which layers and tensors belong to a layer.

A layer holds what is in its attributes, alone or in containers. It also owns the layers and
parameters that only its functions lead to, unless another layer holds them:

    norm = BatchNorm()
    self.shortcut = lambda x: norm(x)     # The member "shortcut.norm".
    self.teach = lambda x: other.head(x)  # A member only if no layer holds `other`.

Nothing is recorded on assignment. Each question is answered from the layers as they are now.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType, NoneType
from typing import TYPE_CHECKING, TypeAlias, TypeGuard
from weakref import WeakValueDictionary

from singa_lite.autograd import Parameter, Tensor
from singa_lite.core import tree
from singa_lite.layer import closures

if TYPE_CHECKING:
    from singa_lite.layer.base import Layer

Member: TypeAlias = "Layer | Tensor"
Named: TypeAlias = "tuple[str, Layer | Tensor]"

_SETTINGS = (int, float, str, NoneType)
_BOOKKEEPING = {"_registered", "_ties", "_freezing", "_derived", "_drawn"}

all_layers: WeakValueDictionary[int, Layer] = WeakValueDictionary()
"""Every layer that exists, by id."""


def is_layer(value: object) -> TypeGuard[Layer]:
    return id(value) in all_layers


def is_member(value: object) -> TypeGuard[Member]:
    return isinstance(value, Tensor) or is_layer(value)


def members_in(value: object) -> list[Member]:
    """The value itself, or the layers and tensors in a container."""
    return list(filter(is_member, tree.leaves(value, is_member)))


def members_of(layer: Layer) -> Iterator[Named]:
    attributes = list(attributes_of(layer))
    yield from ((name, value) for name, value in attributes if is_member(value))
    yield from _closure_members(layer, attributes)


def closure_members(layer: Layer) -> list[Named]:
    """What the layer owns though it does not hold it."""
    return _closure_members(layer, list(attributes_of(layer)))


def _closure_members(layer: Layer, attributes: list[tuple[str, object]]) -> list[Named]:
    found: dict[int, Named] = {}
    for name, member in _referred_to_by(layer, attributes):
        found.setdefault(id(member), (name, member))
    for _, value in attributes:
        found.pop(id(value), None)
    if not found:
        return []
    layers = [x for reference in all_layers.valuerefs() if (x := reference()) is not None]
    held = {id(member) for holder in layers for _, member in _held_by(holder)}
    return [(name, x) for name, x in found.values() if id(x) not in held and not _holds(x, layer)]


def has_closure_members(layer: Layer) -> bool:
    """Whether the layer, or one inside it, has `closure_members`."""
    return any(closure_members(x) for _, x in layers_in(layer))


def layers_in(layer: Layer, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """The layer and all those inside it, each after the prefix of its members' names."""
    yield prefix, layer
    yield from ((f"{name}.", x) for name, x in layer.walk(prefix) if not isinstance(x, Tensor))


def attributes_of(layer: Layer) -> Iterator[tuple[str, object]]:
    """The layers, tensors and functions in its attributes, with containers taken apart."""
    for name, held in {**layer._registered, **vars(layer)}.items():
        if isinstance(held, _SETTINGS) or name in _BOOKKEEPING:
            continue
        if is_member(held):
            yield name, held
            continue
        for path, value in tree.leaves_with_paths(held, is_member, (name,)):
            if callable(value) or isinstance(value, Tensor):
                yield ".".join(map(str, path)), value


def _held_by(layer: Layer) -> Iterator[Named]:
    return ((name, value) for name, value in attributes_of(layer) if is_member(value))


def _referred_to_by(layer: Layer, attributes: list[tuple[str, object]]) -> Iterator[Named]:
    def is_wanted(value: object) -> bool:
        return isinstance(value, Parameter) or (is_layer(value) and value is not layer)

    for name, tie in layer._ties.items():
        yield f"{name}.base", tie.parameter
    functions = [(n, x) for n, x in attributes if not is_member(x)]
    if closures.is_users(forward := type(layer).forward):
        functions.append(("forward", MethodType(forward, layer)))
    for name, function in functions:
        for path, value in closures.referred_to(function, is_wanted):
            if is_member(value):
                yield ".".join((name, *path)), value


def _holds(outer: Member, inner: Layer) -> bool:
    """A function in `inner` may well mention the model that `inner` is a part of."""
    pending, seen = [outer], {id(outer)}
    for member in pending:
        if not isinstance(member, Tensor):
            fresh = {id(x): x for _, x in _held_by(member) if id(x) not in seen}
            seen.update(fresh)
            pending += fresh.values()
    return id(inner) in seen
