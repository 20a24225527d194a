"""Taking back what a failed step or a failed load did to a model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from singa_lite.autograd import Parameter, Tensor
from singa_lite.layer import Layer


def layers_of(model: Layer) -> dict[str, Layer]:
    """The model itself, under the empty name, and every layer inside."""
    return {"": model} | {name: x for name, x in model.walk() if isinstance(x, Layer)}


@contextmanager
def undone_on_error(model: Layer) -> Iterator[None]:
    """On an exception, running statistics go back and new parameters are forgotten.

    Nothing is copied, because a write puts a new array in a Tensor and leaves the old one alone.
    """
    members = [model, *[member for _, member in model.walk()]]
    statistics = {
        x: x.array for x in members if isinstance(x, Tensor) and not isinstance(x, Parameter)
    }
    uncalled = [
        (x, {k: copy.copy(v) if isinstance(v, list | dict) else v for k, v in vars(x).items()})
        for x in members
        if isinstance(x, Layer) and not x._initialized
    ]
    try:
        yield
    except (Exception, KeyboardInterrupt):  # GeneratorExit could come long afterwards.
        for tensor, array in statistics.items():
            tensor.array = array
        for layer, attributes in uncalled:
            layer.__dict__ = attributes
        raise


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
