"""What a NumPy function or ufunc does with a Tensor.

One that has an equivalent among our operators runs as that and gives a Tensor, so it carries
gradients, compiles and exports. Any other works on the values. If its result would then silently
count as a constant, it raises.
"""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from singa_lite.backend import NumpyArray
from singa_lite.callers import warn
from singa_lite.core import tree
from singa_lite.core.context import context
from singa_lite.errors import GradientError

NumpyFunction = Callable[..., Any]

EQUIVALENTS: dict[NumpyFunction, Callable[..., object]] = {}
"""ops/numpy_equivalents.py fills it. Each has NumPy's parameters, or the first few of them."""

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_OF_THE_SHAPE = {np.shape, np.ndim, np.size}
_WITHOUT_GRADIENT = {np.zeros_like, np.ones_like, np.empty_like, np.round, np.around}


class NumPyProtocols:
    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    def numpy(self) -> NumpyArray:
        raise NotImplementedError

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NumpyArray:
        if copy is False:
            raise ValueError("A tensor never shares its memory. Leave out copy=False.")
        # NumPy does not look inside lists when it dispatches, so np.sum([a, b]) arrives only here.
        caller = sys._getframe(1).f_globals.get("__name__", "") if self.requires_grad else ""
        if context.recording and caller.startswith(("numpy._core.", "numpy.lib.", "numpy.linalg.")):
            warn(
                "A NumPy function was given a list of tensors, and drops their gradient. Use "
                "np.stack on the list first, or detach them if only the values matter."
            )
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy is False:
            raise BufferError("A tensor never shares its memory. Leave out copy=False.")
        return self.numpy().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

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
        equivalent = EQUIVALENTS.get(function)
        if equivalent is not None and _accepts(equivalent, args, kwargs):
            return equivalent(*args, **kwargs)
        return self._on_values(function, args, kwargs)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        """`array + tensor` comes here too, as np.add."""
        if ufunc in _COMPARISONS and isinstance(inputs[0], np.ndarray) and not inputs[0].ndim:
            # In `scalar < x` NumPy has made an array of the scalar, which would widen x.
            inputs = (inputs[0][()], *inputs[1:])
        if method == "__call__" and not kwargs and ufunc in EQUIVALENTS:
            return EQUIVALENTS[ufunc](*inputs)
        written = inputs[0] if method == "at" else kwargs.get("out")
        if any(isinstance(x, NumPyProtocols) for x in tree.leaves(written)):
            raise TypeError(f"np.{ufunc.__name__} cannot write to a Tensor. Assign its result.")
        if method == "at" and context.recording and self.requires_grad:
            _refuse(ufunc)
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._on_values(function, inputs, kwargs)

    def _on_values(
        self, function: NumpyFunction, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        tensors = [x for x in tree.leaves((args, kwargs)) if isinstance(x, NumPyProtocols)]
        needs_gradient = context.recording and any(x.requires_grad for x in (self, *tensors))
        if needs_gradient and _has_floats(kwargs.get("out")):  # Before `array += x` has written.
            _refuse(function)
        args, kwargs = tree.map_leaves(_values, (args, kwargs))
        # A container that the walker does not know may still hold tensors, so dispatch no more.
        result = inspect.unwrap(function)(*args, **kwargs)
        if needs_gradient and function not in _WITHOUT_GRADIENT and _has_floats(result):
            _refuse(function)
        return result


def _refuse(function: NumpyFunction) -> NoReturn:
    which = " with these arguments" if function in EQUIVALENTS else ""
    raise GradientError(
        f"NumPy's {function.__name__}{which} would drop this tensor's gradient. Use the functions "
        "in autograd, or pass x.detach() if only the values matter."
    )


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
