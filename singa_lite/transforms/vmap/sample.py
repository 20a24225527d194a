"""The array that a tensor holds while `vmap` maps it."""

from typing import Any, NoReturn

from singa_lite.backend import AbstractArray, Array, Primitive, Shape, Spec
from singa_lite.core.context import context
from singa_lite.core.operator import wrapped
from singa_lite.core.tensor import Tensor
from singa_lite.errors import StateError
from singa_lite.transforms.vmap.operators import OnePrimitive


class MappedValueError(StateError):
    """Python asked for the value of a tensor that has one for each sample."""


class Sample(AbstractArray):
    """Any one row of `batch`."""

    __slots__ = ("batch", "map_number")

    def __init__(self, batch: Tensor, shape: Shape, map_number: int) -> None:
        super().__init__(shape, batch.dtype)
        self.batch, self.map_number = batch, map_number

    def answer(
        self, primitive: Primitive, arrays: tuple[Array, ...], settings: dict[str, Any], spec: Spec
    ) -> Array:
        if context.interpreter.map_number < self.map_number:
            self.refuse()
        op = OnePrimitive(primitive.name, (*settings.items(),))
        return context.interpreter.apply(op, wrapped(arrays))[0].array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise MappedValueError(
            "This tensor was mapped by vmap, and has another value for each sample. Python cannot "
            "read it, nor use it after vmap. Return it from the function, and choose by its value "
            "with autograd.where or autograd.cond."
        )
