"""The shapes that a layer first saw, which let a checkpoint create its parameters again."""

import json
from typing import Any

import numpy as np

from singa_lite.autograd import Tensor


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
