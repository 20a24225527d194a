"""Random numbers as a hash of a generator's state and of each element's position.

The state is three uint32 words: two of key, and the number of draws so far. No element depends on
another, so a kernel can make any part of a draw when it needs it, and make it again later.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from singa_lite.backend.array import Array
from singa_lite.backend.counting import iota
from singa_lite.backend.elementwise import add, cast, multiply
from singa_lite.backend.layout import Span, broadcast_to, reshape, slice
from singa_lite.backend.primitive import Shape
from singa_lite.dtypes import float32, int32, uint32

Words = TypeVar("Words", bound=Any)
"""uint32 numbers that have Python's operators: arrays, or the expressions of a kernel."""
RANDOM_BITS = 24
"""As many as a float32 holds exactly."""


def _mix(x: Words) -> Words:
    """A bijection on 32 bits, with the multipliers of Chris Wellons's lowbias32."""
    for shift, multiplier in (16, 0x7FEB352D), (15, 0x846CA68B):
        x = (x ^ (x >> shift)) * multiplier
    x = x ^ (x >> 16)
    return x


def offset_and_key(state: Sequence[Words]) -> tuple[Words, Words]:
    """What all the elements of one draw share."""
    first, second, draw = state
    offset = _mix(_mix(draw) + first)
    return offset, _mix(offset ^ second)


def random_bits(shifted_position: Words, key: Words) -> Words:
    """A number below 2**RANDOM_BITS, given the offset plus an element's row-major position."""
    bits: Words = _mix(_mix(shifted_position) ^ key) >> (32 - RANDOM_BITS)
    return bits


def uniform(state: Array, shape: Shape) -> Array:
    """The draw that `state` stands for, as float32 in [0, 1)."""
    offset, key = offset_and_key([slice(state, region=(Span(i, 1),)) for i in range(3)])
    position = broadcast_to(reshape(offset, shape=()), shape=shape)
    for axis, n in enumerate(shape):
        later = shape[axis + 1 :]
        steps = iota(length=n, dtype=uint32)
        steps = multiply(steps, math.prod(later) % 2**32) if later else steps
        position = add(position, reshape(steps, shape=(n, *[1] * len(later))))
    bits = random_bits(position, reshape(key, shape=()))
    return multiply(cast(cast(bits, dtype=int32), dtype=float32), 2.0**-RANDOM_BITS)
