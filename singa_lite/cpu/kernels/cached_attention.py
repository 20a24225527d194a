"""One new token's attention over a key-value cache. `backend.cached_attention` has the formula.

Its time goes to reading the cache, so each key and value comes from memory once, for all the heads
that share it. A small model has few such heads, so the filled slots are cut into parts as well.
The first launch takes a softmax over each part alone. The second puts the parts and the new token
on one scale, by the highest score among them, and adds them up.
"""

import operator
from typing import Generic, NamedTuple

import numpy as np

from singa_lite.backend.attention import ZeroRows
from singa_lite.backend.cached_attention import ArrayT, CachedOperands
from singa_lite.cpu.kernels.attention.scores import exp, reciprocal_of
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.expressions import Expr, across_lanes, fma
from singa_lite.cpu.language.functions import maximum, sum_of_each
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.views import View

_PARTS = 4
"""Fixed, so that the number of threads has no say in the order of the additions."""
_VECTORS_AT_ONCE = 8
_CACHE_LINE = 64


class Parts(NamedTuple, Generic[ArrayT]):
    """Each is (N, heads, parts, ...)."""

    peaks: ArrayT
    totals: ArrayT
    """The sum of exp(score - peak)."""
    sums: ArrayT
    """That sum again, with each term times its value."""


class Variant(NamedTuple):
    """What is compiled in."""

    group: int
    """How many heads share their keys."""
    key_size: int
    value_size: int
    scale: float
    lanes: int
    zero_rows: ZeroRows


def plan(y: View, *xs: View, scale: float, zero_rows: ZeroRows = "none") -> list[Launch]:
    x = CachedOperands(*xs)
    (batch, heads, _, value_size), (_, kv_heads, capacity, key_size) = y.shape, x.keys.shape
    lanes = targets.current().lanes(y.dtype)
    sizes = int(heads // kv_heads), int(key_size), int(value_size)
    variant = Variant(*sizes, scale, lanes, zero_rows)
    per_part, settings = (batch, heads, _PARTS), {"variant": variant}
    parts = Parts(*[View.new(s, y.dtype) for s in (per_part, per_part, (*per_part, value_size))])
    scores = View.new((batch, heads, capacity + lanes), y.dtype)
    reading = batch * kv_heads * capacity * (key_size + value_size) // 4
    return [
        Launch(_attend_to_parts, (batch, kv_heads, _PARTS), [x, scores, parts], settings, reading),
        Launch(_join_parts, (batch, heads), [x, parts, y], settings, batch * heads * 100),
    ]


def _features(k: Kernel, size: int, lanes: int) -> list[Lanes]:
    """The vectors that make up a head."""
    whole = [Lanes(start, lanes) for start in range(0, size - size % lanes, lanes)]
    rest = [k.first_lanes(size - size % lanes, lanes, k.value(size % lanes))]
    return whole + rest if size % lanes else whole


def _new_slot(k: Kernel, x: CachedOperands[Buffer]) -> Expr:
    return k.min(k.max(x.end[()], 0), x.keys.shape[2])


def _products(q: Buffer, key: Buffer, features: list[Lanes], lanes: int) -> Expr:
    """A vector whose lanes add up to q . key."""
    total = q.k.value(0, q.dtype, lanes)
    for at in features:
        total = fma(q[at], key[at], total)
    return total


def _prefetch(row: Buffer, size: int) -> None:
    for column in range(0, size, _CACHE_LINE // row.dtype.itemsize):
        row.shifted(column).prefetch()


def _attend_to_parts(
    k: Kernel, x: CachedOperands[Buffer], scores: Buffer, parts: Parts[Buffer], *, variant: Variant
) -> None:
    group, key_size, value_size, scale, lanes, _ = variant
    end = _new_slot(k, x)
    key_features, value_features = (_features(k, size, lanes) for size in (key_size, value_size))

    def score(sample: Expr, kv_head: Expr, first: Expr, stop: Expr) -> None:
        """A vector of slots at a time. Lanes past `stop` get -inf."""
        keys, values = x.keys.at(sample, kv_head), x.values.at(sample, kv_head)
        for slot in k.range(first, stop, lanes):
            at = k.first_lanes(slot, lanes, k.min(stop - slot, lanes))
            assert at.mask is not None
            for turn in k.range(group):
                head, products = kv_head * group + turn, []
                q = x.q.at(sample, head, 0)
                # Each head fetches its share of these values and the next keys, a little at a time.
                ahead = [(keys.at(slot + lanes), key_size), (values.at(slot), value_size)]
                for i in range(lanes):
                    if i % group == 0:
                        for rows, size in ahead:
                            _prefetch(rows.shifted((i + turn) * size), size)
                    key = keys.at(k.min(slot + i, stop - 1))
                    products.append(_products(q, key, key_features, lanes))
                block = sum_of_each(products) * scale
                if x.bias is not None:
                    block += x.bias[sample, head, 0, at]
                scores[sample, head, Lanes(slot, lanes)] = k.where(at.mask, block, -np.inf)

    def exponentiate(row: Buffer, first: Expr, stop: Expr) -> tuple[Expr, Expr]:
        """Turn scores into exp(score - peak), and give the peak and their total."""
        # A peak of -inf would turn hidden scores into NaN when it is subtracted.
        highest = k.variable(k.value(float(np.finfo(row.dtype).min), row.dtype, lanes))
        for slot in k.range(first, stop, lanes):
            highest.value = maximum(highest.value, row[Lanes(slot, lanes)])
        peak, total = across_lanes(maximum, highest.value), k.variable(k.value(0, row.dtype, lanes))
        for slot in k.range(first, stop, lanes):
            row[Lanes(slot, lanes)] = power = exp(row[Lanes(slot, lanes)] - peak)
            total.value += power
        return peak, across_lanes(operator.add, total.value)

    def add_up(y: Buffer, powers: Buffer, values: Buffer, first: Expr, stop: Expr) -> None:
        for i in range(0, len(value_features), _VECTORS_AT_ONCE):
            places = value_features[i : i + _VECTORS_AT_ONCE]
            sums = [k.variable(k.value(0, y.dtype, lanes)) for _ in places]
            for slot in k.range(first, stop):
                for at, total in zip(places, sums):
                    total.value = fma(values[slot, at], powers[slot], total.value)
            for at, total in zip(places, sums):
                y[at] = total.value

    for sample, kv_head, part in k.parallel():
        start = k.min(k.max(x.starts[sample], 0), end)
        # Parts are whole vectors long, so that no two threads write the same scores.
        length = (end - start + (_PARTS * lanes - 1)) // (_PARTS * lanes) * lanes
        first = start + part * length
        stop = k.min(first + length, end)
        score(sample, kv_head, first, stop)
        for head in k.range(kv_head * group, (kv_head + 1) * group):
            place, row = (sample, head, part), scores.at(sample, head)
            parts.peaks[place], parts.totals[place] = exponentiate(row, first, stop)
            add_up(parts.sums.at(*place), row, x.values.at(sample, kv_head), first, stop)


def _join_parts(
    k: Kernel, x: CachedOperands[Buffer], parts: Parts[Buffer], y: Buffer, *, variant: Variant
) -> None:
    group, key_size, value_size, scale, lanes, zero_rows = variant
    each_part = Lanes(0, _PARTS)
    for sample, head in k.parallel():
        q, key, value = x.q.at(sample, head, 0), *(z.at(sample, head // group, 0) for z in x[1:3])
        products = _products(q, key, _features(k, key_size, lanes), lanes)
        own_score = across_lanes(operator.add, products) * scale
        if x.bias is not None:
            own_score += x.bias[sample, head, 0, _new_slot(k, x)]
        peaks = parts.peaks[sample, head, each_part]
        peak = maximum(across_lanes(maximum, peaks), own_score)
        own_weight, weights = exp(own_score - peak), exp(peaks - peak)
        totals = weights * parts.totals[sample, head, each_part]
        reciprocal = reciprocal_of(own_weight + across_lanes(operator.add, totals), zero_rows)
        for at in _features(k, value_size, lanes):
            result = value[at] * own_weight
            for part in range(_PARTS):
                result = fma(parts.sums[sample, head, part, at], weights.lane(part), result)
            y[sample, head, 0, at] = k.where(reciprocal.equals(0), 0, result * reciprocal)
