"""The Tensor methods that the library itself does without: more of NumPy's, and SINGA's setters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from singa_lite import autograd

if TYPE_CHECKING:
    from singa_lite.autograd.tensor import Axes, Tensor


class Extras:
    __slots__ = ()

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
        return self.set_value(autograd.randomness.standard_normal(self.shape) * std + mean)

    def uniform(self: Any, low: float, high: float) -> Any:
        """Overwrite the values with draws from a uniform distribution."""
        return self.set_value(autograd.RandomUniform(self.shape)() * (high - low) + low)
