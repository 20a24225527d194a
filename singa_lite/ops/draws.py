"""Random integers, orders and choices, all made from RandomUniform.

So they are fresh on every call of a compiled step, and alike in eager and graph mode.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike, DTypeLike

from singa_lite import dtypes
from singa_lite.backend import Shape
from singa_lite.backend.hashing import RANDOM_BITS
from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.arithmetic import minimum
from singa_lite.ops.checks import Check
from singa_lite.ops.logic import where
from singa_lite.ops.random import RandomUniform, standard_normal
from singa_lite.ops.selection import GatherElements, TopIndices, argsort

__all__ = ["multinomial", "rand_like", "randint", "randint_like", "randn_like", "randperm"]

_FINE_BITS = 2 * RANDOM_BITS
"""One float32 draw is too coarse: a few thousand of them already hold two that are equal."""


def _random_bits(shape: Shape, count: int) -> Tensor:
    """int64 draws below 2**count, each put together from several uniform ones."""
    widths = [min(RANDOM_BITS, count - start) for start in range(0, count, RANDOM_BITS)]
    uniform, bits = RandomUniform((len(widths), *shape))(), as_tensor(0)
    for i, width in enumerate(widths):
        bits = bits * 2**width + (uniform[i] * 2.0**width).astype(dtypes.int64)
    return bits


def _fine_uniform(shape: Shape) -> Tensor:
    """float64 draws strictly between 0 and 1."""
    return (_random_bits(shape, _FINE_BITS).astype(dtypes.float64) + 0.5) * 2.0**-_FINE_BITS


def randint(
    low: int,
    high: int | Sequence[int] | None = None,
    shape: int | Sequence[int] | None = None,
    dtype: DTypeLike = dtypes.int64,
) -> Tensor:
    """Integers from `low` to below `high`. `randint(high, shape)` starts at 0."""
    if isinstance(high, Sequence):
        if shape is not None:
            raise ArgumentError(f"randint needs a number for high, but got {high}.")
        high, shape = None, high
    if shape is None:
        raise ArgumentError("Write randint(low, high, shape) or randint(high, shape), as (3,).")
    low, high = sizes_of([0, low] if high is None else [low, high])
    if not 0 < high - low < 2**63:
        raise ArgumentError(f"randint needs low < high < low + 2**63, but got {low} and {high}.")
    if dtypes.is_integer(wanted := Tensor(0, dtype).dtype):
        least, most = dtypes.extremes(wanted)
        if low < least or high - 1 > most:
            raise ArgumentError(f"{wanted} cannot hold all integers from {low} to below {high}.")
    # With far more bits than the range has, the remainder favours no value noticeably.
    bits = _random_bits(sizes_of([shape]), _FINE_BITS if high - low <= 2**16 else 63)
    return (bits % (high - low) + low).astype(wanted)


def randperm(n: int, dtype: DTypeLike = dtypes.int64) -> Tensor:
    """0, 1, ..., n - 1 in a random order."""
    return argsort(_random_bits(sizes_of([n]), _FINE_BITS)).astype(dtype)


def rand_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Draws from [0, 1) with the shape of x, and by default its dtype."""
    wanted, draws = _float_dtype(x, dtype), RandomUniform(x.shape)()
    if dtypes.is_half(wanted):  # Rounding would turn the largest draws into 1.
        steps = 2**11 if wanted == dtypes.float16 else 2**8
        draws = (draws * steps).astype(dtypes.int32) / steps
    return draws.astype(wanted)


def randn_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Draws from the standard normal with the shape of x, and by default its dtype."""
    return standard_normal(x.shape).astype(_float_dtype(x, dtype))


def randint_like(
    x: Tensor, low: int, high: int | None = None, dtype: DTypeLike | None = None
) -> Tensor:
    """`randint` with the shape of x, and by default its dtype. With one bound, it starts at 0."""
    return randint(low, high, x.shape, x.dtype if dtype is None else dtype)


def _float_dtype(x: Tensor, dtype: DTypeLike | None) -> dtypes.DType:
    wanted = x.dtype if dtype is None else Tensor(0, dtype).dtype
    if not dtypes.is_float(wanted):
        raise ArgumentError(f"These draws are floats, not {wanted}. Give dtype=tensor.float32.")
    return wanted


@dataclass(frozen=True)
class Multinomial(Composite, cached=True):
    """See `multinomial`."""

    num_samples: int
    replacement: bool
    size_fields = ("num_samples",)

    def forward(self, weights: Tensor) -> Tensor:
        if not weights.ndim or not weights.shape[-1]:
            raise ShapeError(f"needs weights (..., classes), but got {weights.shape}.")
        if self.num_samples < 1:
            raise ArgumentError("needs at least one sample.")
        weights = weights.astype(dtypes.float64)
        weights = Check(ArgumentError, _BAD_WEIGHT)(weights, (weights >= 0) & (weights < _INFINITY))
        needed = 1 if self.replacement else self.num_samples
        has_enough = (weights > 0).sum(-1, keepdims=True) >= needed
        weights = Check(ArgumentError, _TOO_FEW)(weights, has_enough.broadcast_to(weights.shape))
        if self.replacement or self.num_samples == 1:
            return self._with_replacement(weights)
        # Of exponential clocks that run at these rates, the first ones to ring are such a sample.
        return TopIndices(self.num_samples)(weights / -_fine_uniform(weights.shape).log())

    def _with_replacement(self, weights: Tensor) -> Tensor:
        """A binary search in the running sums, so memory does not grow as samples * classes."""
        sums, classes = weights.cumsum(-1), weights.shape[-1]
        targets = _fine_uniform((*weights.shape[:-1], self.num_samples)) * sums[..., -1:]
        step = 1
        while 2 * step < classes:
            step *= 2
        passed = as_tensor(0).broadcast_to(targets.shape)  # How many sums are below the target.
        while step:
            further = minimum(passed + step, classes)
            passed = where(GatherElements(-1)(sums, further - 1) < targets, further, passed)
            step //= 2
        return passed


_INFINITY = float("inf")
_BAD_WEIGHT = "multinomial needs finite weights of at least 0, but got {}. For logits, use softmax."
_TOO_FEW = "multinomial needs a weight above 0 in each row; without replacement, one per sample."


def multinomial(weights: ArrayLike, num_samples: int, replacement: bool = False) -> Tensor:
    """Positions (..., num_samples) along the last axis, drawn in proportion to `weights`.

    The weights need not add up to 1. Without `replacement`, no position comes twice.
    """
    return Multinomial(sizes_of([num_samples])[0], replacement)(as_tensor(weights).detach())
