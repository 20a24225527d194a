"""A network as a plain list of operator calls, which a peer runs with its own operators.

That gives every contender the same architecture and the same weights. It needs only NumPy, so a
peer's process holds nothing of singa_lite.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

SGD = {"lr": 1e-4, "momentum": 0.9}
ADAMW = {"lr": 1e-4, "weight_decay": 0.01}


class Call(NamedTuple):
    name: str
    settings: dict[str, Any]
    inputs: list[int | None]
    outputs: list[int]


@dataclass
class Program:
    """Values go by number: 0 is the batch, 1 its labels, and the last call gives the loss."""

    optimizer: str
    batches: list[np.ndarray]
    calls: list[Call] = field(default_factory=list)
    parameters: dict[int, np.ndarray] = field(default_factory=dict)
    constants: dict[int, np.ndarray] = field(default_factory=dict)

    def run(self, operators: Mapping[str, Callable[..., Any]], values: dict[int, Any]) -> Any:
        """Values are dropped after their last use, as a model's local variables would be."""
        last_uses = {i: position for position, call in enumerate(self.calls) for i in call.inputs}
        for position, (name, settings, inputs, outputs) in enumerate(self.calls):
            result = operators[name](
                *[None if i is None else values[i] for i in inputs], **settings
            )
            for i, y in zip(outputs, result if isinstance(result, tuple) else (result,)):
                values[i] = y
            for i in set(inputs):
                if i is not None and last_uses[i] == position:
                    del values[i]
        return result
