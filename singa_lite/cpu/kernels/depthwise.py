"""Depthwise convolution and its weight gradient, with a channel in each lane.

One channel to a filter leaves no matrix product. Neighbouring outputs still read mostly the same
pixels, so a *run* of them along a row is computed together, and each pixel is loaded once for all.
The views are those of `convolution.py`, with their channels contiguous.
"""

import math
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

from singa_lite.backend import Window
from singa_lite.backend.sizes import Size, is_multiple, larger, smaller
from singa_lite.cpu.kernels import copies, loops
from singa_lite.cpu.kernels.epilogues import CompiledEpilogue, Epilogue
from singa_lite.cpu.kernels.offsets import offsets
from singa_lite.cpu.kernels.products.formats import Format
from singa_lite.cpu.kernels.products.records import ArrayT
from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.expressions import Expr, fma
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.varying import ceil_div
from singa_lite.cpu.runtime.views import Dims, View
from singa_lite.dtypes import int32, uint8

_MOST_UNROLLED = 32
_SUMS_AT_ONCE = 8
"""With fewer, the multiply-adds would wait for each other."""
_PIXELS_PER_STRETCH, _LEAST_PIXELS_PER_PART, _MOST_PARTS = 128, 256, 64
_CHANNELS_PER_ITEM = 128
_RUNS_AHEAD = 2


class Rows(NamedTuple, Generic[ArrayT]):
    """An image or a filter: its first row as (pixels, channels), and the offset of each row."""

    first: ArrayT
    starts: ArrayT


class Variant(NamedTuple):
    """What is compiled in. The first three describe the window along a row."""

    taps: int
    stride: int
    dilation: int
    run: int
    ragged: bool
    """Whether the channels may end in part of a vector."""
    numbers: Format


def suits(w: Dims, groups: int) -> bool:
    return groups > 1 and w[:2] == (groups, 1)


def convolve(
    patches: View, w: View, y: View, window: Window, numbers: Format, then: Epilogue | None
) -> list[Launch]:
    patches, w = _with_short_rows(patches), _with_short_rows(w)
    x, window_rows = _under_windows(patches, y)
    arguments = [x, window_rows, _filters(w), _image(y), then.operands() if then else []]
    variant = _variant(w, y, window, numbers)
    settings = {"variant": variant, "epilogue": then.compiled() if then else None}
    grid = x.starts.size, ceil_div(y.shape[-1], variant.run)
    return [Launch(_convolve, grid, arguments, settings, patches.size // 16)]


def weight_gradient(patches: View, w: View, y: View, window: Window) -> list[Launch]:
    """The pixels are cut into parts by their number alone, so threads have no say in the bits."""
    patches, w = _with_short_rows(patches), _with_short_rows(w)
    pixels = y.shape[0] * math.prod(y.shape[2:])
    parts = larger(smaller(pixels // _LEAST_PIXELS_PER_PART, _MOST_PARTS), 1)
    sums = View.new((parts, *w.shape), w.dtype, (0, *range(3, w.ndim + 1), 2, 1))
    first = sums.strided(w.shape, sums.strides[1:])
    arguments = [*_under_windows(patches, y), _filters(first), sums.strides[0], _image(y)]
    settings = {"variant": _variant(w, y, window, Format.plain(w.dtype))}
    grid = parts, ceil_div(y.shape[1], _CHANNELS_PER_ITEM)
    return [
        *copies.fill(sums, 0),
        Launch(_add_weight_gradient, grid, arguments, settings, patches.size // 16),
        *loops.add_up(sums, w),
    ]


def _with_short_rows(taps: View) -> View:
    """A row of taps is unrolled. In a very wide window, each tap counts as a row of its own."""
    width = taps.shape[-1]
    is_short = not isinstance(width, Size) and width <= _MOST_UNROLLED
    return taps if is_short else taps.split(taps.ndim - 1, width, 1)


def _image(x: View) -> Rows[View]:
    return Rows(x.transpose(-1, 1), offsets(x, [0, *range(2, x.ndim - 1)]))


def _filters(w: View) -> Rows[View]:
    return Rows(w.transpose(-1, 0), offsets(w, range(2, w.ndim - 1)))


def _under_windows(patches: View, y: View) -> tuple[Rows[View], View]:
    """The rows on which the windows start, as (windows, taps, channels), and their other rows."""
    starts = offsets(patches, [0, *range(2, y.ndim - 1)])
    first = patches.transpose(y.ndim - 1, -1, 1)
    return Rows(first, starts), offsets(patches, range(y.ndim, patches.ndim - 1))


def _variant(w: View, y: View, window: Window, numbers: Format) -> Variant:
    target, width = targets.current(), y.shape[-1]
    runs = range(_SUMS_AT_ONCE if target.registers > 16 else 6, 3, -1)
    run = runs[0] if isinstance(width, Size) else min(runs, key=lambda n: width // n + width % n)
    ragged = not is_multiple(y.shape[1], target.lanes(numbers.sums))
    taps, stride, dilation = map(int, (w.shape[-1], window.strides[-1], window.dilations[-1]))
    return Variant(taps, stride, dilation, run, ragged, numbers)


def _as_word(x: Expr, variant: Variant, lanes: int, is_weight: bool) -> Expr:
    """A level is alone in its word, so the rest of the weight's word counts for 0."""
    numbers = variant.numbers
    if numbers.sums == int32:
        x = numbers.converted(x, numbers.right) if is_weight else x.astype(uint8)
    return x.astype(numbers.sums).spread(lanes)


def _pixel_reader(row: Buffer, at: Lanes, variant: Variant) -> Callable[[int, int], Expr]:
    """From (window, tap) to its pixel, which is loaded only the first time that it is asked for."""
    loaded: dict[int, Expr] = {}

    def read(window: int, tap: int) -> Expr:
        if (pixel := window * variant.stride + tap * variant.dilation) not in loaded:
            loaded[pixel] = _as_word(row[window, tap, at], variant, at.count, is_weight=False)
        return loaded[pixel]

    return read


def _runs(k: Kernel, start: Expr, stop: Expr, length: int) -> Iterator[tuple[Expr, int]]:
    """The start and the length of each. What is left over goes a pixel at a time."""
    rest = stop - (stop - start) % length
    for left in k.range(start, rest, length):
        yield left, length
    for left in k.range(rest, stop):
        yield left, 1


def _prefetch(windows: Buffer, at: Lanes, length: int, variant: Variant) -> None:
    """The pixels of a later run, since the hardware does not follow a walk that skips channels."""
    for window in range(_RUNS_AHEAD * length, (_RUNS_AHEAD + 1) * length):
        for tap in range(min(variant.stride, variant.taps)):
            windows.at(window, tap, at.start).prefetch()


def _is_new(row: Expr, window_rows: Buffer, variant: Variant) -> Expr:
    """Whether the windows above did not reach this row, taking both strides to be the same."""
    count: Expr = window_rows.shape[0]
    return row + variant.stride >= count


def _convolve(
    k: Kernel, x: Rows[Buffer], window_rows: Buffer, w: Rows[Buffer], y: Rows[Buffer],
    operands: list[Buffer], *, variant: Variant, epilogue: CompiledEpilogue | None,
) -> None:  # fmt: skip
    """The grid is (rows of y, runs)."""
    numbers, (width, channels) = variant.numbers, y.first.shape
    lanes = k.target.lanes(numbers.sums)
    # The sums are spilled, so that the epilogue is emitted only once.
    spilled, whole = k.scratch((variant.run, lanes), numbers.sums), Lanes(0, lanes)

    def sums_from(corner: Buffer, length: int, at: Lanes) -> list[Expr]:
        totals = [k.variable(k.value(0, numbers.sums, lanes)) for _ in range(length)]
        for i in k.range(window_rows.shape[0]):
            pixel = _pixel_reader(corner.shifted(window_rows[i]), at, variant)
            filters = w.first.shifted(w.starts[i])
            with k.when(_is_new(i, window_rows, variant)):
                _prefetch(corner.shifted(window_rows[i]), at, length, variant)
            for tap in range(variant.taps):
                weight = _as_word(filters[tap, at], variant, lanes, is_weight=True)
                for window, total in enumerate(totals):
                    total.value = numbers.multiply_add(pixel(window, tap), weight, total.value)
        return [total.value for total in totals]

    for row, number in k.parallel():
        start = number * variant.run
        stop = k.min(start + variant.run, width)
        for at in k.vectors(0, channels, lanes, variant.ragged):
            for left, length in _runs(k, start, stop, variant.run):
                corner = x.first.shifted(x.starts[row] + left * x.first.strides[0])
                for i, total in enumerate(sums_from(corner, length, at)):
                    spilled[left - start + i, whole] = total
            for column in k.range(start, stop):
                place = y.starts[row] + column * y.first.strides[0]
                if epilogue:
                    epilogue.apply(operands, place, [(at, spilled[column - start, whole])])
                else:
                    y.first.shifted(place)[0, at] = spilled[column - start, whole]


def _add_weight_gradient(
    k: Kernel, x: Rows[Buffer], window_rows: Buffer, w: Rows[Buffer], part_stride: Expr,
    y: Rows[Buffer], *, variant: Variant,
) -> None:  # fmt: skip
    """The grid is (parts, blocks of channels). Each part adds into a copy of w of its own."""
    (width, channels), dtype = y.first.shape, variant.numbers.sums
    lanes, stretch = k.target.lanes(dtype), _PIXELS_PER_STRETCH // variant.run * variant.run
    per_row = (width + (stretch - 1)) // stretch

    def add(dw: Buffer, y_row: Expr, i: Expr, start: Expr, taps: range, at: Lanes) -> None:
        """What a stretch of a row of y gives to some `taps` in row i of the window."""
        image = x.first.shifted(x.starts[y_row] + window_rows[i])
        dy = y.first.shifted(y.starts[y_row])
        turns = _SUMS_AT_ONCE // len(taps)
        totals = {tap: [k.variable(k.value(0, dtype, lanes)) for _ in range(turns)] for tap in taps}
        for left, length in _runs(k, start, k.min(start + stretch, width), variant.run):
            pixels, gradients = (z.shifted(left * z.strides[0]) for z in (image, dy))
            with k.when(_is_new(i, window_rows, variant)):
                _prefetch(pixels, at, length, variant)
                for window in range(length):
                    gradients.at(_RUNS_AHEAD * length + window, at.start).prefetch()
            pixel = _pixel_reader(pixels, at, variant)
            for window in range(length):
                gradient = gradients[window, at].astype(dtype).spread(lanes)
                for tap in taps:
                    total = totals[tap][window % turns]
                    total.value = fma(pixel(window, tap), gradient, total.value)
        for tap in taps:
            dw[tap, at] = sum((total.value for total in totals[tap]), dw[tap, at])

    for part, block in k.parallel():
        first, last = (y.starts.shape[0] * per_row * i // k.grid[0] for i in (part, part + 1))
        low, high = (k.min(i * _CHANNELS_PER_ITEM, channels) for i in (block, block + 1))
        for number in k.range(first, last):
            y_row, start = number // per_row, number % per_row * stretch
            for at in k.vectors(low, high, lanes, variant.ragged):
                for i in k.range(window_rows.shape[0]):
                    dw = w.first.shifted(part * part_stride + w.starts[i])
                    for tap in range(0, variant.taps, _SUMS_AT_ONCE):
                        add(dw, y_row, i, start, range(variant.taps)[tap:][:_SUMS_AT_ONCE], at)
