"""Checking gradients against finite differences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from singa_lite import dtypes
from singa_lite.backend import NumpyArray
from singa_lite.core.context import enable_grad
from singa_lite.core.tensor import Tensor
from singa_lite.errors import GradientError
from singa_lite.ops.random import generator
from singa_lite.transforms.derivatives import pull_back

__all__ = ["gradcheck"]

Function = Callable[..., Any]


def gradcheck(
    function: Function,
    inputs: Tensor | Sequence[Any],
    *,
    order: int = 1,
    eps: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
    fast_mode: bool = False,
) -> bool:
    """True if the gradients of `function(*inputs)` match central differences; else GradientError.

    It checks the inputs that require a gradient, in float64, for a random weighting of the
    outputs. `order=2` repeats the check on the gradient. Each element is moved in turn or, with
    `fast_mode`, each input along one random direction. Dropout keeps one mask throughout.
    """
    given = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    arguments = [_precise(x) if _is_checked(x) else x for x in given]
    checked = {i: x for i, x in enumerate(arguments) if _is_checked(x)}
    if not checked:
        raise GradientError("gradcheck needs an input with requires_grad=True.")
    state = generator.get_state()

    def outputs(*xs: Any) -> Any:
        generator.set_state(state)
        return function(*xs)

    with enable_grad():
        for level in range(1, order + 1):
            gradients, rng = gradients_of(outputs)(*arguments), np.random.default_rng(2)
            for (i, x), gradient in zip(checked.items(), gradients):
                if level == 1 and x is not given[i] and _bypasses(outputs, arguments, given[i]):
                    raise GradientError(
                        f"The function reaches input {i} other than through its arguments, so "
                        "that input must be a float64 leaf."
                    )
                for where, direction in _directions(x.shape, rng if fast_mode else None):
                    got = float((gradient.numpy() * direction).sum())
                    slope = _slope(outputs, arguments, x, direction, eps)
                    if not abs(got - slope) <= atol + rtol * abs(slope):
                        raise GradientError(
                            f"The derivative of order {level} for input {i} {where} is {got:.7g}, "
                            f"but finite differences give {slope:.7g}."
                        )
            outputs = gradients_of(outputs, create_graph=True)
    return True


def weighted_sum(outputs: Any) -> Tensor:
    """One number that every element of every float output has its own effect on."""
    rng = np.random.default_rng(1)
    listed = outputs if isinstance(outputs, tuple | list) else [outputs]
    floats = [y for y in listed if y is not None and dtypes.is_float(y.dtype)]
    terms = [(y * rng.standard_normal(y.held.shape).astype(y.dtype)).sum() for y in floats]
    return sum(terms[1:], terms[0]) if terms else Tensor(0.0)


def gradients_of(function: Function, create_graph: bool = False) -> Callable[..., list[Tensor]]:
    """The gradients of `weighted_sum(function(...))`, for the arguments that require one."""

    def gradients(*arguments: Any) -> list[Tensor]:
        total = weighted_sum(function(*arguments))
        wanted = [*filter(_is_checked, arguments)]
        return pull_back([total], wanted, [None], create_graph, retain_graph=create_graph)

    return gradients


def _is_checked(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _precise(x: Tensor) -> Tensor:
    """A float64 leaf is moved in place, which also checks a parameter that a layer holds."""
    is_ready = x.dtype == dtypes.float64 and x.is_leaf
    return x if is_ready else Tensor(x, dtypes.float64, requires_grad=True)


def _bypasses(function: Function, arguments: Sequence[Any], original: Tensor) -> bool:
    """Whether the function uses `original`, although it was given a copy in its place."""
    total = weighted_sum(function(*arguments))
    return bool(pull_back([total], [original], [None], False)[0].numpy().any())


def _directions(shape: tuple[int, ...], rng: Any) -> Iterator[tuple[str, NumpyArray]]:
    if rng is not None:
        yield "along a random direction", np.asarray(rng.standard_normal(shape))
        return
    for at in np.ndindex(shape):
        direction = np.zeros(shape)
        direction[at] = 1
        yield f"at {list(at)}", direction


def _slope(
    function: Function, arguments: Sequence[Any], x: Tensor, direction: NumpyArray, eps: float
) -> float:
    start, values = np.asarray(x.array), []
    try:
        for distance in eps, -eps:
            x.array = np.asarray(start + distance * direction)
            values.append(float(weighted_sum(function(*arguments))))
    finally:
        x.array = start
    return (values[0] - values[1]) / (2 * eps)
