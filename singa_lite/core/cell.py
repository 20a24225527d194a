"""The holder through which every array is read and written."""

import weakref

from singa_lite.backend import Array
from singa_lite.core.context import context


class Cell:
    """Holds an array. Arrays never change: a write puts a new one in the cell.

    The one exception is invisible. A compiled step updates a cell's array in place when `lent` is
    false, which means that nobody else has been given it.

    A cell that is made under a tracer has that as its `owner`, and may hold a traced value.
    """

    __slots__ = ("__weakref__", "held", "lent", "map_number", "owner")

    def __init__(self, array: Array) -> None:
        self.held, self.lent = array, True
        interpreter = context.interpreter
        self.map_number = interpreter.map_number  # So `vmap` can tell what was made inside it.
        self.owner = tracer = interpreter.tracer
        if tracer is not None:
            tracer.cells.append(weakref.ref(self))

    @property
    def array(self) -> Array:
        """The contents. Under a tracer, a value that stands for them."""
        return context.interpreter.read(self)

    @array.setter
    def array(self, array: Array) -> None:
        context.interpreter.write(self, array)
