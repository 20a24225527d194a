"""What `print(net)` shows: a line for each layer, with the settings that are not the defaults."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING

from singa_lite.autograd import Operator, Tensor
from singa_lite.layer.ownership import is_layer

if TYPE_CHECKING:
    from singa_lite.layer.base import Layer


def lines(layer: Layer, shown: dict[int, str], path: str = "") -> Iterator[str]:
    """`shown` has the dotted name of each layer so far, since a shared one is spelled out once."""
    shown[id(layer)] = path or "the model"
    settings = ", ".join(f"{name}={text}" for name, text in _settings(layer))
    yield f"{type(layer).__name__}({settings})"
    for name, part in layer._printed_parts():
        name = name if name.isprintable() else repr(name)  # A file may have supplied it.
        if id(part) in shown:
            yield f"  {name}: the same as {shown[id(part)]}"
        elif is_layer(part):
            first, *rest = lines(part, shown, f"{path}.{name}" if path else name)
            yield f"  {name}: {first}"
            yield from (f"  {line}" for line in rest)
        else:
            yield f"  {name}: {_text(part) or type(part).__name__}"


def _settings(layer: Layer) -> Iterator[tuple[str, str]]:
    """The constructor's arguments, as far as attributes of the same names keep them."""
    _, *parameters = inspect.signature(type(layer).__init__).parameters.values()
    for parameter in parameters:
        value = layer._printed_settings().get(parameter.name)
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and (text := _text(value)) and text != _text(parameter.default):
            yield parameter.name, text


def _text(value: object) -> str | None:
    """None for what is no setting, such as a layer."""
    if isinstance(value, int | float | str | Operator):
        return repr(value)
    if isinstance(value, tuple | list) and all(isinstance(x, int | float | None) for x in value):
        return repr(value)
    if is_layer(value) or isinstance(value, Tensor | type):
        return None
    return getattr(value, "__name__", None) if callable(value) else None
