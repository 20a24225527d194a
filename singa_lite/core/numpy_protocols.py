"""What a NumPy function does with a Tensor.

With no gradient at stake, it works on the values. Otherwise it runs as its equivalent among our
operators, and gives a Tensor. One that has no equivalent raises, since its result would silently
count as a constant.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from singa_lite.backend import NumpyArray
from singa_lite.core import tree
from singa_lite.core.context import context
from singa_lite.errors import GradientError

NumpyFunction = Callable[..., Any]

EQUIVALENTS: dict[NumpyFunction, Callable[..., object]] = {}
"""ops/numpy_equivalents.py fills it. Each has NumPy's parameters, or the first few of them."""

_VIEWS = {np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.flip, np.split, np.array_split}
"""These give Tensors even without a gradient, as the methods of the same names do."""

_OF_THE_SHAPE = {np.shape, np.ndim, np.size}
_WITHOUT_GRADIENT = {np.zeros_like, np.ones_like, np.empty_like, np.round, np.around}


class NumPyProtocols:
    __slots__ = ()
    __array_ufunc__ = None  # Makes `array + tensor` reach `__radd__`.

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    def numpy(self) -> NumpyArray:
        raise NotImplementedError

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NumpyArray:
        if copy is False:
            raise ValueError("A tensor never shares its memory. Leave out copy=False.")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("A tensor never shares its memory. Leave out copy=False.")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __array_function__(
        self,
        function: NumpyFunction,
        types: Collection[type],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        if function in _OF_THE_SHAPE:  # NumPy's own code reads an attribute, and no values.
            return inspect.unwrap(function)(*args, **kwargs)
        tensors = [x for x in tree.leaves((args, kwargs)) if isinstance(x, NumPyProtocols)]
        needs_gradient = context.recording and any(x.requires_grad for x in (self, *tensors))
        equivalent = EQUIVALENTS.get(function) if needs_gradient or function in _VIEWS else None
        if equivalent is not None and _accepts(equivalent, args, kwargs):
            return equivalent(*args, **kwargs)
        args, kwargs = tree.map_leaves(_values, (args, kwargs))
        # A container that the walker does not know may still hold tensors, so dispatch no more.
        result = inspect.unwrap(function)(*args, **kwargs)
        if needs_gradient and function not in _WITHOUT_GRADIENT and _has_floats(result):
            which = "" if equivalent is None else " with these arguments"
            raise GradientError(
                f"np.{function.__name__}{which} would drop this tensor's gradient. Use the "
                "functions in autograd, or pass x.detach() if only the values matter."
            )
        return result


def _accepts(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _values(x: object) -> object:
    return x.numpy() if isinstance(x, NumPyProtocols) else x


def _has_floats(result: object) -> bool:
    numbers = [x for x in tree.leaves(result) if isinstance(x, np.ndarray | np.generic | float)]
    return any(np.asarray(x).dtype.kind not in "biuSU" for x in numbers)
