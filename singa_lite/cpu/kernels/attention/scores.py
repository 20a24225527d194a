"""What happens to the scores between the products, a vector of keys at a time."""

import math
import operator
from typing import NamedTuple

import numpy as np

from singa_lite.backend.attention import Operands, Weighting, ZeroRows
from singa_lite.backend.hashing import RANDOM_BITS, offset_and_key, random_bits
from singa_lite.cpu.kernels.products.micro_kernel import Interval
from singa_lite.cpu.language.approximations import polynomial
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.expressions import Expr, across_lanes, fma
from singa_lite.cpu.language.functions import ELEMENTWISE
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.dtypes import bool_, float32, int32, uint32

_ROUNDER = 1.5 * 2**23 + 127
"""Adding this to a float32 rounds it to an integer n, and leaves 2^n's exponent in the low bits."""


def exp(x: Expr) -> Expr:
    """For x up to 0: 2^n * exp(r), where x = n ln 2 + r.

    It takes half the work of the general one, since nothing overflows and tiny results may be 0.
    """
    if x.dtype != float32:
        return ELEMENTWISE["exp"](x)
    x = x.k.where(x < -88, -88, x)  # Here n is -127, whose bits are those of 0.
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    r = fma(rounded - _ROUNDER, -math.log(2), x)
    near_one = fma(polynomial(r, lambda r: math.expm1(r) / r, -0.35, 0.35, 5), r, 1)
    return near_one * (rounded.bits_as(int32) << 23).bits_as(float32)


def reciprocal_of(total: Expr, zero_rows: ZeroRows) -> Expr:
    """1 / total, or 0 for a query that is to give zeros."""
    match zero_rows:
        case "hidden":
            return total.k.where(total.equals(0), 0, 1 / total)
        case "undefined":
            return total.k.where(total > 0, 1 / total, 0)
    return 1 / total


class Query(NamedTuple):
    sample: Expr
    head: Expr
    position: Expr

    def later(self, count: Expr) -> "Query":
        return self._replace(position=self.position + count)


class Scoring:
    """Masks and dropout. `keys` are lanes of key positions, and x's masks have their full shape."""

    def __init__(
        self, k: Kernel, x: Operands[Buffer], weighting: Weighting, in_pairs: bool
    ) -> None:
        self.k, self.x, self.weighting, self.scale = k, x, weighting, x.scale[()]
        self.scale_of_keys = None if in_pairs else self.scale
        """The keys take the scale as they are loaded, unless they would then be rounded again."""
        if x.draw is not None:
            self._offset, self._key = offset_and_key([x.draw[i] for i in range(3)])

    def rows_that_see(self, keys: Interval, first: Query, count: Expr, peaks: Buffer) -> Interval:
        """Of `count` queries from the `first`, those between which any of the `keys` has weight."""
        k = self.k
        start = k.max(keys.start - first.position, 0) if self.weighting.is_causal else k.value(0)
        if (mask := self.x.mask) is None:
            return Interval(start, count)
        top, bottom = k.variable(start), k.variable(count)
        for end, last_row, step in (top, 0, 1), (bottom, -1, -1):
            with k.repeat() as go_on_while:
                go_on_while(top.value < bottom.value)
                row = end.value + last_row
                go_on_while(self._hides(mask.at(*first.later(row)), keys, peaks[row]))
                end.value += step
        return Interval(top.value, bottom.value)

    def _hides(self, mask: Buffer, keys: Interval, peak: Expr) -> Expr:
        """Whether one query's `mask` leaves all the `keys` a weight of 0.

        Exporters hide a key by adding the lowest float. That works only beside a higher score.
        """
        k, lanes = self.k, self.k.target.lanes(peak.dtype)
        lowest, shown = float(np.finfo(peak.dtype).min), k.variable(k.value(False, bool_, lanes))
        for at in k.vectors(*keys, lanes):
            shows = mask[at] if mask.dtype == bool_ else ~(mask[at] <= lowest)
            shown.value |= shows if at.mask is None else shows & at.mask
        is_hidden = ~across_lanes(operator.or_, shown.value)
        return is_hidden if mask.dtype == bool_ else is_hidden & (peak > lowest / 2)

    def score(self, product: Expr, query: Query, keys: Lanes) -> tuple[Expr, Expr]:
        """The score for a `product` of q and the loaded keys, and its slope in q @ k.T."""
        k, x, softcap = self.k, self.x, self.weighting.softcap
        score, slope = product * self.scale if self.scale_of_keys is None else product, self.scale
        if softcap:
            squashed = ELEMENTWISE["tanh"](score / softcap)
            score, slope = squashed * softcap, slope * (1 - squashed * squashed)
        if x.scored is not None:
            scored = x.scored[*query, keys]
            score, slope = k.where(scored, score, 0), k.where(scored, slope, 0)
        if x.mask is not None:
            mask = x.mask[*query, keys]
            score = k.where(mask, score, -math.inf) if mask.dtype == bool_ else score + mask
        if self.weighting.is_causal:
            last_lane = (query.position - keys.start).astype(int32)
            score = k.where(k.lane_numbers(keys.count, int32) <= last_lane, score, -math.inf)
        return score if keys.mask is None else k.where(keys.mask, score, -math.inf), slope

    def dropped(self, query: Query, keys: Lanes, *values: Expr) -> list[Expr]:
        """`values` after dropout, with the mask that `Dropout` would draw for all the weights."""
        k, x = self.k, self.x
        if x.draw is None:
            return [*values]
        _, heads, length, _ = x.q.shape
        row = (query.sample * heads + query.head) * length + query.position
        first = (row * x.k.shape[2] + keys.start).astype(uint32) + self._offset
        bits = random_bits(k.lane_numbers(keys.count, uint32) + first, self._key)
        kept = bits >= math.ceil(float(np.float32(self.weighting.dropout)) * 2**RANDOM_BITS)
        return [k.where(kept, value * self.weighting.kept_scale, 0) for value in values]

    def weight(self, score: Expr, peak: Expr, reciprocal: Expr) -> Expr:
        weight = exp(score - peak) * reciprocal
        if self.weighting.zero_rows == "undefined":
            return self.k.where(reciprocal.equals(0), 0, weight)
        return weight
