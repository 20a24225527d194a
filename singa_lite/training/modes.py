"""A model's layers, and their mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from singa_lite.layer import Layer


def layers_of(model: Layer) -> dict[str, Layer]:
    """The model itself, under the empty name, and every layer inside."""
    return {"": model} | {name: x for name, x in model.walk() if isinstance(x, Layer)}


@contextmanager
def in_mode(model: Layer, training: bool) -> Iterator[None]:
    """Train or evaluate for a while. Each layer then goes back to the mode that it had."""
    before = [(layer, layer.training) for layer in layers_of(model).values()]
    model.train(training)
    try:
        yield
    finally:
        for layer, was in before:
            if layer is model:
                model.train(was)  # For the layers that were made meanwhile.
            layer.training = was
