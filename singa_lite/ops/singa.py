"""The functions that only SINGA has, and its class for each function that has none here."""

from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar

from singa_lite import dtypes
from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops import activations, logic, resize, selection, tiling, unary
from singa_lite.ops.arithmetic import add, maximum, minimum
from singa_lite.ops.sizes import ShapeOf
from singa_lite.ops.softmax import softmax

__all__ = [
    "AddBias", "And", "ConstantOfShape", "Embedding", "Expand", "Greater", "Max", "Mean", "Min",
    "Not", "Or", "Reciprocal", "Rounde", "SeLU", "Shape", "SoftMax", "SoftPlus", "SoftSign", "Sum",
    "UpSample", "Xor", "_and", "_not", "_or", "_xor", "add_bias", "constant_of_shape", "max",
    "mean", "min", "round", "shape", "sum",
]  # fmt: skip


def add_bias(x: Tensor, b: Tensor, axis: int = 0) -> Tensor:
    """Add b to each row of the matrix x for axis 0, or to each column for axis 1."""
    x, b = as_tensor(x), as_tensor(b)
    if axis not in (0, 1) or x.ndim < 1 + axis or b.size != x.shape[0 if axis else -1]:
        raise ShapeError(f"add_bias cannot add {b.shape} to {x.shape} with axis={axis}.")
    return x + b.reshape(b.size, *[1] * (axis * (x.ndim - 1)))


def _across(name: str, combine: Callable[[Any, Any], Tensor], xs: tuple[Any, ...]) -> Tensor:
    if not xs or any(isinstance(x, int | tuple) or x is None for x in xs):
        raise ArgumentError(f"{name} combines whole tensors. To reduce, use x.{name}(axis=axis).")
    return reduce(combine, map(as_tensor, xs))


def sum(*xs: Any) -> Tensor:
    """The elementwise sum of several tensors."""
    return _across("sum", add, xs)


def mean(*xs: Any) -> Tensor:
    """The elementwise mean of several tensors."""
    return _across("mean", add, xs) / len(xs)


def max(*xs: Any) -> Tensor:
    """The elementwise maximum of several tensors."""
    return _across("max", maximum, xs)


def min(*xs: Any) -> Tensor:
    """The elementwise minimum of several tensors."""
    return _across("min", minimum, xs)


def round(x: Tensor) -> Tensor:
    """The nearest whole number, halves going away from zero. `rounde` takes them to even."""
    x = as_tensor(x)
    whole = unary.floor(abs(x))  # Adding a half first would round 0.49999997 up.
    return unary.sign(x) * (whole + (abs(x) - whole >= 0.5))


def shape(x: Any) -> Tensor:
    """x's shape, as a 1-D int64 tensor."""
    return ShapeOf()(x)


def constant_of_shape(x: Any, value: Any = 0) -> Tensor:
    """A tensor of `value`, whose shape x lists. A Python number gives float32."""
    is_plain = type(value) in (int, float)
    return Tensor(value, dtypes.float32 if is_plain else None).broadcast_to(sizes_of([x]))


class Spelling(Composite):
    """A function as a class: its settings go to the constructor, and its tensors to the call."""

    function: ClassVar[Callable[..., Tensor]]

    def __init__(self, *settings: Any, **named: Any) -> None:
        self.settings, self.named = settings, named

    def forward(self, *xs: Tensor) -> Tensor:
        return type(self).function(*xs, *self.settings, **self.named)


def _as_class(name: str, function: Callable[..., Tensor]) -> type[Spelling]:
    doc = f"`{function.__name__}`, as SINGA's class."
    return type(name, (Spelling,), {"function": function, "__doc__": doc, "__module__": __name__})


_and, _or, _xor, _not = logic.logical_and, logic.logical_or, logic.logical_xor, logic.logical_not

AddBias = _as_class("AddBias", add_bias)
And = _as_class("And", _and)
ConstantOfShape = _as_class("ConstantOfShape", constant_of_shape)
Embedding = _as_class("Embedding", selection.embedding)
Expand = _as_class("Expand", tiling.expand)
Greater = _as_class("Greater", logic.greater)
Max = _as_class("Max", max)
Mean = _as_class("Mean", mean)
Min = _as_class("Min", min)
Not = _as_class("Not", _not)
Or = _as_class("Or", _or)
Reciprocal = _as_class("Reciprocal", unary.reciprocal)
SoftMax = _as_class("SoftMax", softmax)
Sum = _as_class("Sum", sum)
UpSample = _as_class("UpSample", resize.upsample)
Xor = _as_class("Xor", _xor)
Rounde, SeLU, Shape = unary.Round, activations.Selu, ShapeOf
SoftPlus, SoftSign = activations.Softplus, activations.Softsign
