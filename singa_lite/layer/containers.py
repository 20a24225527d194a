"""Layers made of other layers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from singa_lite.autograd import Tensor
from singa_lite.core.revision import revision
from singa_lite.errors import ArgumentError
from singa_lite.layer.base import Layer

__all__ = ["Sequential"]


class Sequential(Layer):
    """Each layer, or function, applied to the result of the one before. They are named 0, 1, ..."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self.layers = list(layers)
        for layer in layers:
            if not callable(layer):
                kind = type(layer).__name__
                raise ArgumentError(f"Sequential takes layers one by one, not a {kind}. Use *.")
            if isinstance(layer, type) and issubclass(layer, Layer):
                raise ArgumentError(f"Sequential takes layer objects. Write {layer.__name__}(...).")

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def members(self) -> Iterator[tuple[str, Layer | Tensor]]:
        return ((name.removeprefix("layers."), member) for name, member in super().members())

    def _printed_parts(self) -> Iterable[tuple[str, object]]:
        parts: dict[str, object] = {str(i): layer for i, layer in enumerate(self.layers)}
        return (parts | dict(super()._printed_parts())).items()

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        self.layers[index] = layer
        if isinstance(layer, Layer):
            self._welcome(layer, str(index % len(self)))
        revision.advance()

    def append(self, layer: Callable[..., Any]) -> None:
        """Add a layer at the end."""
        self.layers.append(layer)
        self[-1] = layer

    def __len__(self) -> int:
        return len(self.layers)
