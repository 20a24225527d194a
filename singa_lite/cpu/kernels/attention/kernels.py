"""Attention and its gradient, one block of queries and keys at a time.

Only one block of scores exists at once, in the cache. Going forward, each query keeps the highest
score so far, the sum of exp(score - peak), and the same sum weighted by the values. When a later
block raises the peak, both sums fade by exp(old peak - new peak). With scores 1 and then 3:

    peak = 1    total = 1                  y = v0
    peak = 3    total = exp(-2) + 1        y = exp(-2) * v0 + v1        result: y / total

Going backward, the final peak and total give each block's weights directly. This is the scheme of
FlashAttention (Dao and others, 2022). `backend.attention` has the formulas in NumPy.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from singa_lite.backend.attention import Operands, Weighting
from singa_lite.cpu.kernels.attention.blocks import Blocks, Lookahead, rows_from, swapped
from singa_lite.cpu.kernels.attention.scores import Query, Scoring, exp, reciprocal_of
from singa_lite.cpu.kernels.products.formats import Format
from singa_lite.cpu.kernels.products.micro_kernel import Interval, Tile
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.expressions import Expr, Index, across_lanes
from singa_lite.cpu.language.kernel import Kernel

ArrayT = TypeVar("ArrayT")
RecordT = TypeVar("RecordT", Operands[Buffer], "Gradients[Buffer]")
QUERIES, KEYS = 216, 128
"""The largest block. Loading its keys and values costs about as much as ten more queries."""


class Variant(NamedTuple):
    """What is compiled in."""

    weighting: Weighting
    key_size: int
    value_size: int
    score_tile: Tile
    key_tile: Tile
    value_tile: Tile
    numbers: Format

    def blocks(self, k: Kernel) -> Blocks:
        by_size = {self.key_size: self.key_tile, self.value_size: self.value_tile}
        return Blocks(k, self.score_tile, by_size, self.numbers)

    def scoring(self, k: Kernel, x: Operands[Buffer]) -> Scoring:
        return Scoring(k, x, self.weighting, in_pairs=self.numbers.group > 1)

    def sized(self, x: RecordT) -> RecordT:
        q, k = _sized(x.q, self.key_size), _sized(x.k, self.key_size)
        return x._replace(q=q, k=k, v=_sized(x.v, self.value_size))


class Gradients(NamedTuple, Generic[ArrayT]):
    q: ArrayT
    k: ArrayT
    v: ArrayT
    mask: ArrayT | None = None


class _Keys(NamedTuple):
    """A block of keys and values as words, in each form that the gradient needs, and theirs."""

    rows: Buffer
    transposed: Buffer
    values_t: Buffer
    dk: Buffer
    dv: Buffer


def _blocks_of(
    k: Kernel, length: Index, size: int, first: Index = 0, step: Index = 1
) -> Iterator[Interval]:
    """Every `step`th block of positions, from block number `first`."""
    for start in k.range(first * size, length, step * size):
        yield Interval(start, k.min(start + size, length))


def _sized(x: Buffer, size: int) -> Buffer:
    """x, with the length of its last axis known to the compiler."""
    return replace(x, shape=(*x.shape[:-1], size))


def _upcoming(arrays: Sequence[Buffer], sample: Expr, head: Expr, start: Expr) -> list[Buffer]:
    """The rows of each array from `start`, or if there is no such row, those of the next head."""
    return [
        rows_from(x.at(sample, head), start).or_else(
            (start >= 0) & (start < x.shape[2]), x.at(sample, head + 1)
        )
        for x in arrays
    ]


def _higher(a: Expr, b: Expr) -> Expr:
    """It may overlook a NaN, which then reaches the result by way of the total."""
    return a.k.where(a > b, a, b)


class _Running:
    """The sums that a block of queries carries from one block of keys to the next."""

    def __init__(self, blocks: Blocks, scoring: Scoring, value_size: int) -> None:
        self.k, self.blocks, self.scoring = blocks.k, blocks, scoring
        self.sums = blocks.new(QUERIES, value_size)
        self.peaks, self.fading = (self.k.scratch((QUERIES,), blocks.dtype) for _ in range(2))
        self.totals = self.k.scratch((QUERIES, blocks.lanes), blocks.dtype)
        """Each total is a vector, whose lanes are added up only at the end."""
        self.each_lane = Lanes(0, blocks.lanes)

    def reset(self, count: Expr) -> None:
        self.blocks.clear(self.sums, count)
        for i in self.k.range(count):
            # A peak of -inf would turn hidden scores into NaN when it is subtracted.
            self.peaks[i] = float(np.finfo(self.blocks.dtype).min)
            self.totals[i, self.each_lane] = 0

    def score(self, block: Buffer, first: Query, rows: Interval, keys: Interval) -> None:
        """Turn a block of products into scores, and raise the peaks."""
        k, lanes = self.k, self.blocks.lanes
        for i in k.range(*rows):
            highest = k.variable(self.peaks[i].spread(lanes))
            for at in k.vectors(0, keys.length, lanes):
                whole = Lanes(at.start, lanes)
                score, _ = self.scoring.score(block[i, whole], first.later(i), at + keys.start)
                block[i, whole], highest.value = score, _higher(score, highest.value)
            peak = across_lanes(_higher, highest.value)
            self.fading[i], self.peaks[i] = self.peaks[i] - peak, peak
        for at in k.vectors(*rows, lanes):
            self.fading[at] = exp(self.fading[at])

    def add(self, block: Buffer, v: Buffer, first: Query, rows: Interval, keys: Interval) -> None:
        """Add the exponentials of a block of scores to the totals, and the values to the sums."""
        k, lanes = self.k, self.blocks.lanes
        for i in k.range(*rows):
            peak, total = self.peaks[i], k.variable(self.totals[i, self.each_lane] * self.fading[i])
            for left in k.range(0, keys.length, lanes):
                at = Lanes(left, lanes)
                power = exp(block[i, at] - peak)
                total.value += power
                (block[i, at],) = self.scoring.dropped(first.later(i), at + keys.start, power)
            self.totals[i, self.each_lane] = total.value
        weights = self.blocks.words_across(block, rows, keys.length)
        values = self.blocks.words_down(v, keys.length, v.shape[1])
        self.blocks.add_product(self.sums, weights, values, rows, keys.length, self.fading)

    def store(self, y: Buffer, statistics: Buffer, first: Query, count: Expr) -> None:
        zero_rows = self.scoring.weighting.zero_rows
        for i in self.k.range(count):
            query, total = first.later(i), self.totals[i, self.each_lane]
            reciprocal = reciprocal_of(across_lanes(operator.add, total), zero_rows)
            statistics[*query, 0], statistics[*query, 1] = self.peaks[i], reciprocal
            for at in self.blocks.vectors(y.shape[3]):
                y[*query, at] = self.k.where(reciprocal.equals(0), 0, self.sums[i, at] * reciprocal)


def attend(
    k: Kernel, x: Operands[Buffer], y: Buffer, statistics: Buffer, height: Expr, *, variant: Variant
) -> None:
    """The grid is (samples, heads, blocks of `height` queries)."""
    weighting, key_size, value_size, *_ = variant
    x, y = variant.sized(x), _sized(y, value_size)
    blocks, scoring = variant.blocks(k), variant.scoring(k, x)
    q, keys_t = blocks.new(QUERIES, key_size), blocks.new(key_size, KEYS)
    scores, v = blocks.new(QUERIES, KEYS), blocks.new(KEYS, value_size)
    running, group = _Running(blocks, scoring, value_size), x.q.shape[1] // x.k.shape[1]

    for sample, head, number in k.parallel():
        # Late queries see the most keys. Starting with them lets the threads end together.
        start, kv_head = (k.grid[2] - 1 - number) * height, head // group
        first = Query(sample, head, start)
        queries = Interval(start, k.min(start + height, x.q.shape[2]))
        key_count = k.min(x.k.shape[2], queries.stop) if weighting.is_causal else x.k.shape[2]
        blocks.load(q, x.q.at(sample, head), queries)
        q_words = blocks.words_across(q, Interval(k.value(0), queries.length), key_size)
        running.reset(queries.length)
        for keys in _blocks_of(k, key_count, KEYS):
            at_the_end = _upcoming([x.q], sample, head, start - height)
            at_the_end += _upcoming([y], sample, head, start)
            blocks.lookaheads = [
                Lookahead(k, _upcoming([x.k, x.v], sample, kv_head, keys.stop), keys.length, 4),
                Lookahead(k, at_the_end, k.where(keys.stop < key_count, 0, queries.length), 4),
            ]
            rows = scoring.rows_that_see(keys, first, queries.length, running.peaks)
            with k.when(rows.length > 0):
                blocks.load_transposed(keys_t, x.k.at(sample, kv_head), keys, scoring.scale_of_keys)
                k_words = blocks.words_down(keys_t, key_size, keys.length)
                blocks.multiply(scores, q_words, k_words, rows, keys.length)
                running.score(scores, first, rows, keys)
                blocks.load(v, x.v.at(sample, kv_head), keys)
                running.add(scores, v, first, rows, keys)
        running.store(y, statistics, first, queries.length)


def differentiate(
    k: Kernel,
    x: Operands[Buffer],
    dy: Buffer,
    statistics: Buffer,
    expected: Buffer,
    d: Gradients[Buffer],
    height: Expr,
    turn: Expr,
    *,
    variant: Variant,
) -> None:
    """The grid is (samples, heads of keys, parts). It takes as many launches as there are parts.

    A block adds to the gradients of both its queries and its keys, so two threads may share
    neither. The blocks of each are therefore dealt into parts, and in each `turn` every part of
    the keys meets another part of the queries. That fixes the order of all additions.
    """
    key_size, value_size = variant.key_size, variant.value_size
    x, d, dy = variant.sized(x), variant.sized(d), _sized(dy, value_size)
    blocks, scoring = variant.blocks(k), variant.scoring(k, x)
    q, dy_block = blocks.new(QUERIES, key_size), blocks.new(QUERIES, value_size)
    keys_t, values_t = blocks.new(key_size, KEYS), blocks.new(value_size, KEYS)
    keys_block = blocks.new(KEYS, key_size)
    weights, d_scores = blocks.new(QUERIES, KEYS), blocks.new(QUERIES, KEYS)
    group, parts, length = x.q.shape[1] // x.k.shape[1], k.grid[2], x.q.shape[2]

    def queries_of(kv_head: Expr, part: Expr) -> Iterator[tuple[Expr, Interval]]:
        """The blocks of all the heads in a group are dealt out as one series."""
        per_head = (length + height - 1) // height
        for number in k.range((part + turn) % parts, group * per_head, parts):
            start = number % per_head * height
            yield (
                kv_head * group + number // per_head,
                Interval(start, k.min(start + height, length)),
            )

    def through_softmax(query: Query, i: Expr, keys: Interval) -> None:
        """Row i of the blocks holds q @ k.T and dy @ v.T. Make it what their names say."""
        peak, reciprocal, mean = statistics[*query, 0], statistics[*query, 1], expected[*query, 0]
        for at in k.vectors(0, keys.length, blocks.lanes):
            whole, positions = Lanes(at.start, blocks.lanes), at + keys.start
            score, slope = scoring.score(weights[i, whole], query, positions)
            weight = scoring.weight(score, peak, reciprocal)
            kept, d_weight = scoring.dropped(query, positions, weight, d_scores[i, whole])
            d_score = weight * (d_weight - mean)
            weights[i, whole], d_scores[i, whole] = kept, d_score * slope
            if d.mask is not None:
                d.mask[*query, positions] += d_score

    def add_block(first: Query, count: Expr, keys: Interval, loaded: _Keys) -> None:
        sample, head, start = first
        rows, columns = Interval(k.value(0), count), Interval(k.value(0), keys.length)
        blocks.load(q, x.q.at(sample, head), Interval(start, start + count))
        blocks.load(dy_block, dy.at(sample, head), Interval(start, start + count))
        for c, a, b in (weights, q, loaded.transposed), (d_scores, dy_block, loaded.values_t):
            blocks.multiply(c, blocks.words_across(a, rows, a.shape[1]), b, rows, keys.length)
        for i in k.range(count):
            through_softmax(first.later(i), i, keys)
        dq = rows_from(d.q.at(sample, head), start)
        for c, a, b in (loaded.dv, weights, dy_block), (loaded.dk, d_scores, q):
            left = swapped(blocks.words_down(a, count, keys.length))
            blocks.add_product(c, left, blocks.words_down(b, count, b.shape[1]), columns, count)
        left = blocks.words_across(d_scores, rows, keys.length)
        blocks.add_product(dq, left, loaded.rows, rows, keys.length)

    for sample, kv_head, part in k.parallel():
        with k.when(turn.equals(0)):
            for head, queries in queries_of(kv_head, part):
                blocks.clear(rows_from(d.q.at(sample, head), queries.start), queries.length)
        for keys in _blocks_of(k, x.k.shape[2], KEYS, part, parts):
            dk, dv = (rows_from(z.at(sample, kv_head), keys.start) for z in (d.k, d.v))
            with k.when(turn.equals(0)):
                blocks.clear(dk, keys.length)
                blocks.clear(dv, keys.length)
            blocks.load(keys_block, x.k.at(sample, kv_head), keys)
            blocks.load_transposed(keys_t, x.k.at(sample, kv_head), keys, scoring.scale_of_keys)
            blocks.load_transposed(values_t, x.v.at(sample, kv_head), keys)
            loaded = _Keys(
                blocks.words_down(keys_block, keys.length, key_size),
                blocks.words_down(keys_t, key_size, keys.length),
                blocks.words_down(values_t, value_size, keys.length),
                dk,
                dv,
            )
            at_the_end = _upcoming([x.k, x.v, d.k, d.v], sample, kv_head, keys.start + parts * KEYS)
            for head, queries in queries_of(kv_head, part):
                onward = queries.start + parts * height
                blocks.lookaheads = [
                    Lookahead(
                        k, _upcoming([x.q, d.q, dy], sample, head, onward), queries.length, 2
                    ),
                    Lookahead(k, at_the_end, k.where(onward < length, 0, keys.length), 2),
                ]
                first = Query(sample, head, queries.start)
                peaks = swapped(rows_from(statistics.at(sample, head), queries.start)).at(0)
                rows = scoring.rows_that_see(keys, first, queries.length, peaks)
                with k.when(rows.length > 0):
                    add_block(first.later(rows.start), rows.length, keys, loaded)
