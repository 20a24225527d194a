"""The Tensor class: an array, its place on the tape, and the ways in and out of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from singa_lite import device as devices
from singa_lite import dtypes
from singa_lite.backend import Array, NumpyArray, Shape, Size, cast, scalar
from singa_lite.core import views
from singa_lite.core.cell import Cell
from singa_lite.core.context import Interpreter, context, no_grad
from singa_lite.core.methods import TensorMethods
from singa_lite.core.tape import Call, Edge, Handle, Leaf, Node
from singa_lite.errors import ArgumentError, DTypeError, GradientError, ShapeError

__all__ = ["Parameter", "Tensor", "as_tensor"]

Axes = int | Sequence[int] | None


class Tensor(Cell, TensorMethods):
    """An n-dimensional array that can record how it was computed.

    `data` is copied. An array keeps its dtype, and Python floats become float32.
    """

    __slots__ = ("_grad", "_requires_grad", "edge", "name", "node", "origin")

    def __init__(
        self,
        data: Any = None,
        dtype: DTypeLike | None = None,
        device: devices.Device | str | None = None,
        requires_grad: bool = False,
        **singas: Any,
    ) -> None:
        if singas or data is None or isinstance(dtype, devices.Device):
            raise ArgumentError(
                "Write Tensor(data, dtype, device, requires_grad), where `data` holds the values. "
                "For SINGA's Tensor(shape), use tensor.zeros(shape). For its stores_grad=True, "
                "use Parameter(data)."
            )
        devices.require(device)
        self._hold(_to_array(data, dtype), None)
        self.requires_grad = requires_grad

    @classmethod
    def wrap(cls, array: Array, edge: Edge | None = None) -> Self:
        """A tensor on `array` itself, which nobody may change afterwards."""
        tensor = cls.__new__(cls)
        tensor._hold(array, edge)
        return tensor

    def _hold(self, array: Array, edge: Edge | None) -> None:
        Cell.__init__(self, array)
        self.edge = edge
        """Where this tensor's gradient goes, if it needs one."""
        self.node: Node | None = edge[0] if edge else None
        """The edge's node, which a frozen leaf keeps for the sake of its hooks."""
        self._requires_grad = edge is not None
        self._grad: Tensor | None = None
        self.name: str | None = None
        self.origin: views.Origin | None = None

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return context.interpreter.shape(self)

    @property
    def dtype(self) -> dtypes.DType:
        """The NumPy dtype of the elements."""
        return self.held.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.held.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def device(self) -> devices.Device:
        """The CPU."""
        return devices.CPU

    def numpy(self) -> NumpyArray:
        """A copy of the values, which later training leaves alone."""
        interpreter = context.interpreter
        interpreter.notice_read(self)
        for observer in context.observers:
            observer.value_read(self)
        # Taking `array` would lend it, and the next compiled step would have to copy it.
        is_plain = type(interpreter) is Interpreter and self.owner is None
        return np.array(self.held if is_plain else self.array, order="C")

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"A Python number needs one element, but the shape is {self.shape}.")
        return self.numpy().item()

    def tolist(self) -> Any:
        """The values as nested lists."""
        return self.numpy().tolist()

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor. It can be set on a leaf."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not dtypes.is_float(self.dtype):
            raise DTypeError(f"Only floats have gradients, but this tensor is {self.dtype}.")
        if not wanted and not self.is_leaf:
            raise GradientError("Only a leaf can be frozen. For a result, use detach().")
        if wanted and self.node is None:
            self.node = Leaf(self)
        self._requires_grad = bool(wanted)
        self.edge = (self.edge or (self.node, 0)) if wanted and self.node else None

    @property
    def creator(self) -> Call | None:
        """The operator call that made this tensor, or None for a leaf."""
        node, position = self.edge or (None, 0)
        return node.maker_of(position) if isinstance(node, Call) else None

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operator made this tensor."""
        return not isinstance(self.node, Call)

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has brought to this leaf."""
        if tracer := context.interpreter.tracer:
            tracer.note_gradient(self)
        return self._grad

    @grad.setter
    def grad(self, gradient: ArrayLike | None) -> None:
        if tracer := context.interpreter.tracer:
            tracer.note_gradient(self)
        if gradient is not None:
            gradient = as_tensor(gradient).astype(self.dtype)
            if gradient.shape != self.shape:
                raise ShapeError(f"The gradient must be {self.shape}, but got {gradient.shape}.")
        self._keep_gradient(gradient)

    def _keep_gradient(self, gradient: Tensor | None) -> None:
        if context.journal is not None and self.owner is None:
            context.journal.on_undo(-id(self), partial(setattr, self, "_grad", self._grad))
        self._grad = gradient

    def detach(self) -> Tensor:
        """The same values, with no gradient."""
        return views.detached(self, lambda x: Tensor.wrap(x.array))

    @property
    def data(self) -> Tensor:
        """`detach()`. Assigning to it overwrites the values."""
        return self.detach()

    @data.setter
    def data(self, value: ArrayLike) -> None:
        with no_grad():
            self._overwrite(as_tensor(value))

    def register_hook(self, function: Callable[[Tensor], Tensor | None]) -> Handle:
        """Call `function(gradient)` on each backward pass. It may return a replacement."""
        node, position = self._hookable()
        return node.add_hook(position, function)

    def register_post_accumulate_grad_hook(self, function: Callable[[Tensor], None]) -> Handle:
        """Call `function(leaf)` once its `.grad` is complete, with recording off."""
        if not self.is_leaf:
            raise GradientError("Only a leaf accumulates a gradient. Use register_hook.")
        return self._hookable()[0].add_hook("accumulated", function)

    def _hookable(self) -> Edge:
        if self.edge is None:
            raise GradientError("This tensor needs no gradient, so none would ever reach it.")
        return self.edge

    def assign(self, value: ArrayLike) -> Self:
        """Overwrite the values in place, keeping the shape and dtype."""
        source = as_tensor(value, like=self.dtype)
        if context.recording and (self._requires_grad or source._requires_grad):
            raise GradientError(
                "An in-place write cannot be recorded for gradients. Write `y = y + ...` to make "
                "a new tensor, or update it under autograd.no_grad()."
            )
        self._overwrite(source)
        return self

    def _overwrite(self, source: Tensor) -> None:
        if source.dtype != self.dtype:
            if dtypes.is_float(source.dtype) and not dtypes.is_float(self.dtype):
                raise DTypeError(f"Cannot write {source.dtype} values into a {self.dtype} tensor.")
            source = source.astype(self.dtype)
        if source.shape != self.shape:
            source = source.broadcast_to(self.shape)
        self.array = source.array
        views.write_back(self)

    __hash__ = Cell.__hash__

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A 0-d tensor has no length.")
        return context.interpreter.length(self)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        return self.numpy().__index__()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self.numpy(), None, None, self._requires_grad)
        return type(self), arguments, (None, {"name": self.name})

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        start = f"{type(self).__name__}("
        values = np.array2string(self.numpy(), separator=", ", prefix=start)
        gradient = ", requires_grad=True" if self._requires_grad else ""
        return f"{start}{values}, dtype={self.dtype}{gradient})"


class Parameter(Tensor):
    """A tensor that optimizers train. Set `requires_grad = False` to freeze it."""

    __slots__ = ()

    def __init__(
        self,
        data: Any = None,
        dtype: DTypeLike | None = None,
        device: devices.Device | str | None = None,
        requires_grad: bool = True,
        **singas: Any,
    ) -> None:
        super().__init__(data, dtype, device, requires_grad, **singas)
        if context.layer is not None and isinstance(self.node, Leaf):
            self.node.maker = type(context.layer).__name__


class FromArray(Tensor):
    """An array that was passed to a compiled function. Layers cast it as they would the array."""

    __slots__ = ()


SCALARS = (int, float, np.number, np.bool_, Size)


def as_tensor(value: Any, like: dtypes.DType | None = None) -> Tensor:
    """`value` as a Tensor. A scalar takes the dtype `like`, as far as its kind allows."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Size):
        return Tensor.wrap(scalar(value, dtypes.promote_scalar(like or dtypes.int64, value)))
    if like is not None and isinstance(value, SCALARS):
        with np.errstate(over="ignore"):
            return Tensor.wrap(np.asarray(value, dtypes.promote_scalar(like, value)))
    return Tensor(list(value) if isinstance(value, tuple) else value)


def sizes_of(arguments: Sequence[Any]) -> Shape:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    if len(arguments) == 1 and not isinstance(arguments[0], SCALARS):
        arguments = arguments[0]
    return tuple(n if isinstance(n, int | Size) else operator.index(n) for n in arguments)


def _to_array(data: Any, dtype: DTypeLike | None) -> Array:
    if isinstance(data, Tensor):
        return data.array if dtype is None else cast(data.array, dtype=np.dtype(dtype))
    if isinstance(data, tuple) and data and all(isinstance(n, int | Size) for n in data):
        raise ShapeError(
            f"Tensor takes values, but {data} looks like a shape. Use tensor.zeros({data}) for "
            f"that shape, or the list {list(data)} for those values."
        )
    array = np.array(data, dtype)
    if dtype is None and isinstance(data, list | tuple | float) and type(data) is not np.float64:
        array = array.astype(dtypes.float32) if array.dtype == dtypes.float64 else array
    if array.dtype.kind in "OUSc" and not isinstance(data, np.ndarray):
        raise DTypeError(f"Tensor needs real numbers, but got {type(data).__name__} {data!r:.60}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
