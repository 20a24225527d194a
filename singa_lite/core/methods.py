"""The methods of Tensor that only call operators: NumPy's, Python's arithmetic, and SINGA's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from singa_lite import autograd
from singa_lite.core import views
from singa_lite.core.cell import Cell

if TYPE_CHECKING:
    from singa_lite.core.tensor import Axes, Tensor


def _shorthand(name: str, swapped: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Any, **options: Any) -> Tensor:
        function: Callable[..., Tensor] = getattr(autograd, name)
        return function(*(reversed(operands) if swapped else operands), **options)

    method.__doc__ = f"`autograd.{name}` of this tensor."
    return method


def _in_place(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        return self.assign(getattr(autograd, name)(views.refreshed(self), other))

    return method


_COMPARABLE = (Cell, np.ndarray, list, tuple, int, float, np.number, np.bool_)


class TensorMethods:
    __slots__ = ()

    def backward(
        self: Any,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> None:
        """Add this tensor's gradient to the `.grad` of every leaf that it depends on."""
        autograd.accumulate_gradients([self], [gradient], retain_graph, create_graph)

    def retain_grad(self: Any) -> None:
        """Fill `.grad` although this tensor is not a leaf."""
        edge = self._hookable()
        if not self.is_leaf:
            autograd.retain(self, edge)

    def __getitem__(self: Any, index: Any) -> Tensor:
        if not autograd.is_basic(index):
            return autograd.subscript(self, index)
        return views.view(
            self, lambda x: autograd.subscript(x, index), lambda x, part: x.__setitem__(index, part)
        )

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        self.assign(autograd.replace_at(views.refreshed(self), index, value))

    def astype(self: Any, dtype: DTypeLike) -> Tensor:
        """The values in another dtype."""
        return self if self.held.dtype == dtype else autograd.Cast(np.dtype(dtype))(self)

    def __eq__(self: Any, other: object) -> Any:
        return autograd.equal(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self: Any, other: object) -> Any:
        return ~autograd.equal(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def reshape(self: Any, *shape: Any) -> Tensor:
        """The same elements in `shape`, where -1 infers one size."""
        op = autograd.Reshape(autograd.sizes_of(shape), allowzero=True)
        return views.reshaped(self, op)

    def transpose(self: Any, *axes: Any) -> Tensor:
        """With its axes in the given order, or else reversed."""
        op = autograd.Transpose(autograd.sizes_of(axes) or None)
        return views.view(self, op, lambda x, view: x.assign(op.inverse()(view)))

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return self.transpose()

    def swapaxes(self: Any, first: int, second: int) -> Tensor:
        """With two axes exchanged."""
        return TensorMethods.transpose(self, autograd.swapped_axes(self.ndim, first, second))

    def flatten(self: Any) -> Tensor:
        """All elements along one axis."""
        return autograd.Reshape((-1,))(self)

    def squeeze(self: Any, axis: Axes = None) -> Tensor:
        """Without `axis`, which has size 1, or for None without all such axes."""
        return views.reshaped(self, lambda x: autograd.squeeze(x, axis))

    def unsqueeze(self: Any, axis: int | Sequence[int]) -> Tensor:
        """With an axis of size 1 at each position `axis` of the result."""
        return views.reshaped(self, lambda x: autograd.unsqueeze(x, axis))

    def broadcast_to(self: Any, *shape: Any) -> Tensor:
        """Stretched to `shape`, by NumPy's rule."""
        return autograd.BroadcastTo(autograd.sizes_of(shape))(self)

    def split(self: Any, parts: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
        """Cut along `axis` into `parts` equal pieces, or into pieces of the listed sizes."""
        return autograd.split(self, axis, parts)

    def sum(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The sum along `axis`, or of all for None."""
        return autograd.reduce_sum(self, axis, keepdims)

    def mean(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The mean along `axis`, or of all for None."""
        return autograd.reduce_mean(self, axis, keepdims)

    def prod(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The product along `axis`, or of all for None."""
        return autograd.reduce_prod(self, axis, keepdims)

    def max(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The largest along `axis`, or of all for None."""
        return autograd.reduce_max(self, axis, keepdims)

    def min(self: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The smallest along `axis`, or of all for None."""
        return autograd.reduce_min(self, axis, keepdims)

    exp, log, sqrt, tanh = map(_shorthand, ("exp", "log", "sqrt", "tanh"))
    sin, cos, sigmoid, relu = map(_shorthand, ("sin", "cos", "sigmoid", "relu"))
    argmax, argmin, argsort = map(_shorthand, ("argmax", "argmin", "argsort"))
    var, std, cumsum, repeat = map(_shorthand, ("var", "std", "cumsum", "repeat"))
    clip, round = map(_shorthand, ("clip", "rounde"))
    abs = __abs__ = _shorthand("abs")
    __neg__, __invert__ = _shorthand("negative"), _shorthand("invert")
    __add__, __radd__ = _shorthand("add"), _shorthand("add", swapped=True)
    __sub__, __rsub__ = _shorthand("sub"), _shorthand("sub", swapped=True)
    __mul__, __rmul__ = _shorthand("mul"), _shorthand("mul", swapped=True)
    __truediv__, __rtruediv__ = _shorthand("div"), _shorthand("div", swapped=True)
    __floordiv__, __rfloordiv__ = _shorthand("floor_div"), _shorthand("floor_div", swapped=True)
    __mod__, __rmod__ = _shorthand("mod"), _shorthand("mod", swapped=True)
    __pow__, __rpow__ = _shorthand("pow"), _shorthand("pow", swapped=True)
    __matmul__, __rmatmul__ = _shorthand("matmul"), _shorthand("matmul", swapped=True)
    __and__ = __rand__ = _shorthand("bitwise_and")
    __or__ = __ror__ = _shorthand("bitwise_or")
    __xor__ = __rxor__ = _shorthand("bitwise_xor")
    __lt__, __le__ = _shorthand("less"), _shorthand("less_equal")
    __gt__, __ge__ = _shorthand("greater"), _shorthand("greater_equal")
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "sub", "mul", "div"))
    __pos__ = _shorthand("identity")

    @property
    def mT(self: Any) -> Any:
        """The last two axes swapped."""
        return self.swapaxes(-1, -2)

    @property
    def itemsize(self: Any) -> Any:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self: Any) -> Any:
        """The bytes of all elements."""
        return self.size * self.itemsize

    def ravel(self: Any) -> Any:
        """All elements along one axis."""
        return self.reshape(-1)

    def copy(self) -> Tensor:
        """An equal tensor that can be written to on its own. Gradients pass through it."""
        return autograd.identity(self)

    def take(self: Any, indices: Any, axis: int | None = None) -> Tensor:
        """The elements at `indices` along `axis`, or in the flattened tensor for None."""
        return autograd.gather(self.flatten() if axis is None else self, axis or 0, indices)

    def any(self: Any, axis: Axes = None, keepdims: bool = False) -> Any:
        """Whether an element along `axis` is not zero."""
        return (self != 0).sum(axis, keepdims) > 0

    def all(self: Any, axis: Axes = None, keepdims: bool = False) -> Any:
        """Whether no element along `axis` is zero."""
        return (self == 0).sum(axis, keepdims) == 0

    def nonzero(self) -> tuple[Tensor, ...]:
        """For each axis, the positions of the elements that are not zero."""
        return tuple(autograd.nonzero(self))

    def topk(self, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, ...]:
        """The k largest or smallest values along `axis`, in order, and their positions."""
        return autograd.topk(self, k, axis, largest)

    def softmax(self, axis: int = -1) -> Tensor:
        """exp(x) / sum(exp(x)) along `axis`."""
        return autograd.softmax(self, axis)

    def as_type(self: Any, dtype: DTypeLike) -> Any:
        """SINGA's spelling of `astype`."""
        return self.astype(dtype)

    def set_value(self: Any, value: Any) -> Any:
        """Overwrite the values, outside the tape. `value` broadcasts."""
        with autograd.no_grad():
            return self.assign(value)

    def copy_from(self: Any, values: Any) -> Any:
        """Overwrite the values with those of a Tensor or an array of the same size."""
        return self.set_value(autograd.as_tensor(values).astype(self.dtype).reshape(self.shape))

    copy_from_numpy = copy_from

    def gaussian(self: Any, mean: float, std: float) -> Any:
        """Overwrite the values with draws from a normal distribution."""
        return self.set_value(autograd.standard_normal(self.shape) * std + mean)

    def uniform(self: Any, low: float, high: float) -> Any:
        """Overwrite the values with draws from a uniform distribution."""
        return self.set_value(autograd.RandomUniform(self.shape)() * (high - low) + low)
