"""Initial weights. Each function fills a tensor in place and returns it; given a shape, a new one.

Fans read a matrix as (in, out) and anything larger as (out, in, *kernel).
"""

import math
from collections.abc import Callable
from typing import Any

from singa_lite import tensor
from singa_lite.autograd import Tensor, no_grad
from singa_lite.autograd.randomness import generator
from singa_lite.backend import Shape

Target = Tensor | Shape


def _fill(target: Target, draw: Callable[[Shape], Any]) -> Tensor:
    filled = target if isinstance(target, Tensor) else tensor.zeros(target)
    with no_grad():
        return filled.assign(draw(filled.held.shape))


def fans(target: Target) -> tuple[int, int]:
    """How many inputs feed one output, and how many outputs one input feeds."""
    shape = target.shape if isinstance(target, Tensor) else target
    if len(shape) < 3:
        return max(shape[0], 1), max(shape[-1], 1)
    taps = math.prod(shape[2:])
    return max(shape[1] * taps, 1), max(shape[0] * taps, 1)


def normal(target: Target, std: float = 1.0, mean: float = 0.0) -> Tensor:
    return _fill(target, lambda shape: generator.numpy.standard_normal(shape, "f") * std + mean)


def glorot_normal(target: Target) -> Tensor:
    return normal(target, math.sqrt(2 / sum(fans(target))))
