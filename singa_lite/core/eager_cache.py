"""What is worked out once for all calls of an operator on inputs of the same form."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from singa_lite import dtypes
from singa_lite.backend import AbstractArray, Array, Spec, Window
from singa_lite.core import eager_replay
from singa_lite.core.context import switched
from singa_lite.core.eager_replay import Function, Replayable
from singa_lite.core.residuals import Residuals
from singa_lite.errors import GradientError
from singa_lite.ir.trace import active

if TYPE_CHECKING:
    from singa_lite.core.operator import Operator


class Unkept(AbstractArray):
    """What `backward` gets for a value that its operator did not ask to keep."""

    __slots__ = ()

    def answer(self, primitive: Any, arrays: Any, settings: Any, spec: Spec) -> NoReturn:
        self.__array__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise GradientError("backward used a value that its operator does not list in `keeps`.")


class Signature:
    """An operator with its settings, and the shapes, strides and dtypes of its inputs."""

    is_traced = is_outlined = False
    forward: Function | None = None
    """The operator's trace, ready to replay, if it has one that holds."""
    residuals = Residuals()
    """What that gives after the operator's own results."""

    def __init__(self) -> None:
        self.rules: dict[Hashable, Function | None] = {}
        """Likewise for its backward rule, by the gradients that arrive and are wanted."""

    def trace(self, op: Any, arrays: Sequence[Array | None], wanted: Sequence[bool]) -> None:
        on_host = all(x is None or isinstance(x, np.ndarray) for x in arrays)
        if arrays and on_host and _has_plain_settings(op):
            function = partial(op.compute_for_backward, wanted) if any(wanted) else op.compute
            with switched(apply=None, exported_shape=None):  # The trace will serve other modes.
                found = replayable(function, arrays)
            # Left as its parts, a composite that only takes views passes writes on to its input.
            if found and (found.computes or not op.has_parts):
                self.forward, self.residuals = found.run, found.residuals
        self.is_traced = True

    def outline(self, op: Operator, xs: Sequence[Array | None], ys: Sequence[Array]) -> None:
        """Note what the tape needs to know of a call that took `xs` and gave `ys`."""
        ys = ys[: len(ys) - len(self.residuals.bundles)]
        self.inputs = [None if x is None else Unkept(x.shape, x.dtype) for x in xs]
        self.outputs: list[Array] = [Unkept(y.shape, y.dtype) for y in ys]
        self.keeps_outputs, *keeps = _kept_parameters(type(op).backward, op.keeps)
        keeps += keeps[-1:] * len(xs) or [False] * len(xs)
        self.dropped = [(i, x) for i, x in enumerate(self.inputs) if x and not keeps[i]]
        self.keeps_any = self.keeps_outputs or len(self.dropped) < sum(map(bool, self.inputs))
        self.carry_gradients = [
            dtypes.is_float(y.dtype) and position not in op.non_differentiable
            for position, y in enumerate(ys[: len(ys) - op.saved_outputs])
        ]
        self.is_outlined = True


_PLAIN = (int, float, str, np.generic, np.dtype, type, Window)
_form = attrgetter("__class__", "shape", "strides", "dtype")


def signature_of(
    op: Operator, arrays: Sequence[Array | None], wanted: tuple[bool, ...] = ()
) -> Signature:
    """A composite says for which inputs a gradient is `wanted`, as it then keeps residuals."""
    if active.trace is not None or not op.cached:
        return Signature()
    # The repr tells apart what `==` would not: 1, 1.0 and True, or 0.0 and -0.0.
    forms = [None if x is None else _form(x) for x in arrays]
    signature = _remembered(type(op), repr(op.__dict__), wanted, *forms)  # type: ignore[arg-type]
    if not signature.is_traced:
        signature.trace(op, arrays, wanted)
    return signature


@lru_cache(maxsize=4096)
def _remembered(*key: Hashable) -> Signature:
    return Signature()


_MOST_BYTES = 1 << 27
_bytes_held = 0


def replayable(
    function: Function, arrays: Sequence[Array | None], earlier: Residuals | None = None
) -> Replayable | None:
    """A trace for a signature to keep. All are forgotten once their constants grow too large."""
    global _bytes_held
    found = eager_replay.traced(function, arrays, earlier)
    if _bytes_held > _MOST_BYTES:
        _bytes_held = 0
        _remembered.cache_clear()
    _bytes_held += found.nbytes if found else 0
    return found


def _has_plain_settings(op: Operator) -> bool:
    """Whether they are a dataclass's fields that their repr describes, as it would not an array."""
    fields = getattr(op, "__dataclass_fields__", ())
    return all(name in fields and _is_plain(value) for name, value in vars(op).items())


def _is_plain(value: Any) -> bool:
    if getattr(value, "cached", False):
        return _has_plain_settings(value)
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, _PLAIN)


@cache
def _kept_parameters(backward: Callable[..., Any], keeps: tuple[str, ...] | None) -> list[bool]:
    """For `y` and each parameter after it, whether it is kept. The last stands for any more."""
    if keeps is None:
        return [True, True]
    names = list(inspect.signature(backward).parameters)[2:] or ["y"]
    if unknown := set(keeps) - set(names):
        raise TypeError(f"`keeps` lists {sorted(unknown)}, which {backward.__qualname__} lacks.")
    return [name in keeps for name in names]
