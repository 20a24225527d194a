"""What is worked out once for all calls of an operator on inputs of the same form."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from singa_lite import dtypes
from singa_lite.backend import AbstractArray, Array, Primitive, Spec
from singa_lite.errors import GradientError

if TYPE_CHECKING:
    from singa_lite.core.eager_replay import Function
    from singa_lite.core.operator import Operator
    from singa_lite.core.traced import Traced


class Unkept(AbstractArray):
    """What `backward` gets for a value that its operator did not ask to keep."""

    __slots__ = ()

    def answer(
        self, primitive: Primitive, arrays: object, settings: object, spec: Spec
    ) -> NoReturn:
        self.refuse()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise GradientError("backward used a value that its operator does not list in `keeps`.")


class Signature:
    """An operator with its settings, and the shapes, strides and dtypes of its inputs."""

    is_traced = is_outlined = False
    forward: Function | None = None
    """The operator's trace, ready to replay, if it has one that holds."""
    traced: Traced
    """For a composite, the `Traced` function that `forward` computes."""

    def __init__(self) -> None:
        self.rules: dict[Hashable, Function | None] = {}
        """Likewise for its backward rule, by the gradients that arrive and are wanted."""

    def outline(self, op: Operator, xs: Sequence[Array | None], ys: Sequence[Array]) -> None:
        """Note what the tape needs to know of a call that took `xs` and gave `ys`."""
        self.inputs = [None if x is None else Unkept(x.shape, x.dtype) for x in xs]
        self.outputs: list[Array] = [Unkept(y.shape, y.dtype) for y in ys]
        self.keeps_outputs, *keeps = _kept_parameters(type(op).backward, op.keeps)
        keeps += keeps[-1:] * len(xs) or [False] * len(xs)
        self.dropped = [(i, x) for i, x in enumerate(self.inputs) if x and not keeps[i]]
        self.keeps_any = self.keeps_outputs or len(self.dropped) < sum(map(bool, self.inputs))
        self.carry_gradients = [
            dtypes.is_inexact(y.dtype) and position not in op.non_differentiable
            for position, y in enumerate(ys[: len(ys) - op.saved_outputs])
        ]
        self.is_outlined = True


@cache
def _kept_parameters(backward: Callable[..., Any], keeps: tuple[str, ...] | None) -> list[bool]:
    """For `y` and each parameter after it, whether it is kept. The last stands for any more."""
    if keeps is None:
        return [True, True]
    names = list(inspect.signature(backward).parameters)[2:] or ["y"]
    if unknown := set(keeps) - set(names):
        raise TypeError(f"`keeps` lists {sorted(unknown)}, which {backward.__qualname__} lacks.")
    return [name in keeps for name in names]
