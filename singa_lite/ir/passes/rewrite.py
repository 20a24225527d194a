"""What a rule may ask about the graph."""

import numpy as np

from singa_lite.backend import Array, broadcast_to, varies
from singa_lite.ir.value import Graph, Value, users_of


def empty_like(value: Value) -> Array:
    """A value with no elements, made of nothing. Its other sizes may vary."""
    if not varies(value.shape):
        return np.empty(value.shape, value.dtype)
    return broadcast_to(np.zeros((), value.dtype), shape=value.shape)


class Rewrite:
    """Rules look at the old graph's values, and build on `new`, which holds their replacements."""

    def __init__(self, graph: Graph) -> None:
        self.values = graph.values()
        self.new: dict[Value, Array] = {}
        self._users, self._ends = users_of(self.values), graph.ends()

    def inputs(self, value: Value) -> list[Array]:
        """An empty one is a constant, which pins its sizes: no kernel takes empty inputs."""
        return [self.new[x] if x.size else np.empty(x.shape, x.dtype) for x in value.inputs]

    def only_users(self, value: Value) -> list[Value]:
        """The values that read it; or none, if it is also one of the graph's results."""
        return [] if value in self._ends else self._users[value]
