"""Recognising values that a formula or a person made.

Training leaves noise in every value, so no learned value follows exactly from its neighbours. Each
test here looks for a regularity that noise cannot have. Having few distinct values is not one:
quantized and half-precision weights have few too. Large tensors are sampled along a few lines.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnx_io.rewrites.uniformity import without_repeats
from singa_lite.backend import NumpyArray

_LINES = 7
"""How many lines are sampled along an axis."""
_LONGEST_LINE = 2048
_MOST_TERMS = 12
"""A sinusoid follows from its last 2 values, and one under a Blackman window from its last 10."""


def is_uniform(values: NumpyArray) -> bool:
    return bool(values.size) and _everywhere(values, lambda x: x == values.flat[0])


def has_huge(values: NumpyArray) -> bool:
    """Whether it hides scores from a softmax."""
    low = float(values.min())
    return low == -math.inf or (low <= -1e4 and low.is_integer())


def is_mask(values: NumpyArray) -> bool:
    low, high = values.min(), values.max()
    on_and_off = (low == 0 and high == 1) or (0 in (low, high) and float(high) - float(low) >= 100)
    is_binary = bool(on_and_off) and _everywhere(values, lambda x: (x == low) | (x == high))
    return is_binary or has_huge(values)


def counts_bins(values: NumpyArray) -> bool:
    """Whether it is 0, 1, 2 and so on, which turns a distribution over bins into its mean."""
    line = without_repeats(values)
    return line.ndim == 1 and line.size > 3 and np.array_equal(line, np.arange(line.size))


def is_predictable(table: NumpyArray) -> bool:
    """Whether, along some axis, each value is a fixed linear mix of those before it.

    That holds for ramps, powers, sinusoids, and those times a smooth window.
    """
    return _along_some_axis(table, _obeys_a_recurrence)


def is_position_table(table: NumpyArray) -> bool:
    """Whether its first column is the sine or cosine of the row's number, however few the rows."""
    if table.ndim != 2 or len(table) < 3:
        return False
    waves = np.sin(np.arange(len(table))), np.cos(np.arange(len(table)))
    return any(np.allclose(table[:, 0].astype(float), wave, atol=5e-3) for wave in waves)


def is_ramp(table: NumpyArray) -> bool:
    return _along_some_axis(table, lambda line: np.ptp(np.diff(line)) < 1e-4 * np.ptp(line))


def is_grid(table: NumpyArray) -> bool:
    """Whether it is coordinates: multiples of a half, or the same steps over and over."""
    is_round = table.size > 32 and _everywhere(table, lambda x: x * 2 % 1 == 0)
    return is_round or _along_some_axis(table, _repeats_its_steps)


def is_filter_bank(table: NumpyArray) -> bool:
    """Whether it is bands that move along one axis, with zeros around them, as mel filters are."""
    if table.ndim != 2 or min(table.shape) < 4 or not _everywhere(table, lambda x: x >= 0):
        return False
    inside = (table if table.shape[0] < table.shape[1] else table.T) > 0
    inside = inside[inside.any(1)]
    starts, widths = inside.argmax(1), inside.sum(1)
    ends = inside.shape[1] - inside[:, ::-1].argmax(1)
    is_banded = (ends - starts == widths).all() and (np.diff(starts) >= 0).all()
    return bool(is_banded and 1 < widths.mean() < inside.shape[1] / 2)


def is_signed_sums(table: NumpyArray) -> bool:
    """Whether each line only adds up some inputs, with signs and one factor.

    Averaging, running sums, permutations and Hadamard's transform do. A binarized weight does too,
    but its lines have mixed signs and are not orthogonal. Training may start from the identity.
    """
    if table.ndim != 2 or min(table.shape) < 4 or not _has_one_size(table[:1], table[:, :1].T):
        return False
    is_diagonal = np.count_nonzero(table) == np.count_nonzero(table.diagonal())
    if is_diagonal or not _has_one_size(table, table.T):
        return False
    lines = (table if len(table) <= table.shape[1] else table.T)[:64].astype(float)
    products = lines @ lines.T
    is_orthogonal = np.allclose(products, np.diag(products.diagonal()), atol=1e-6 * products.max())
    return bool(is_orthogonal or table.min() == 0)


def _has_one_size(*matrices: NumpyArray) -> bool:
    """Whether in any of them, the values in each row that are not zero differ only in sign."""
    sizes = map(np.abs, matrices)
    return any(((x == 0) | (x == x.max(1, keepdims=True))).all() for x in sizes)


def is_typed_kernel(kernel: NumpyArray) -> bool:
    """Whether it is a few short decimals, as a colour conversion or a pre-emphasis is."""
    if not 2 <= kernel.size <= 32 or kernel.dtype.itemsize < 4 or (kernel % 1 == 0).all():
        return False
    return not is_uniform(kernel) and _has_digits(np.abs(kernel.astype(float)), 5)


def is_symmetric_kernel(kernel: NumpyArray) -> bool:
    """Whether mirroring each filter at most flips its sign, as for a blur or Sobel's.

    Filters of all ones or of a single one are left out, since training may start from those.
    """
    taps = math.prod(kernel.shape[2:])
    if taps < 2:
        return False
    if is_uniform(kernel):
        return math.isclose(float(kernel.flat[0]) * taps, 1, rel_tol=1e-3)
    for filters in kernel:
        filters = filters.reshape(-1, taps).astype(float)
        noise = 1e-6 * np.abs(filters).max()
        even, odd = (np.abs(filters + sign * filters[:, ::-1]).max(1) <= noise for sign in (-1, 1))
        if not (even | odd).all():
            return False
    return not is_mask(kernel)


def is_slopes(values: NumpyArray) -> bool:
    """Whether it is ALiBi's, one for each head: powers of two, or of a root of two, below 1."""
    if not 4 <= values.size <= 256 or values.max() >= 1:
        return False
    exponents = np.log2(values.astype(float)) * 16
    return bool(np.allclose(exponents, exponents.round(), rtol=0, atol=1e-3))


def is_typed(values: NumpyArray) -> bool:
    """Whether a few values are short decimals, as ImageNet's mean is, or are made from such."""
    if values.size > 32 or np.dtype(values.dtype).itemsize < 4:  # Half precision has no long ones.
        return False
    x = np.abs(values.astype(float))
    return any(_has_digits(form, 4) for form in (x, 1 / x, x / 255, 1 / x / 255))


def is_literal(number: NumpyArray) -> bool:
    """Whether one number is a short decimal, or is like sqrt(2 / pi), log(7) or 10 / log(10)."""
    x = np.abs(number.astype(float))
    if number.dtype.itemsize < 4 or not 1e-4 < x < 1e4 or _has_digits(x, 5) or is_typed(number):
        return True
    forms = [np.exp(x), *[y * k for y in (x, x * x) for k in _FACTORS]]
    return any(_has_digits(y, 3) or _has_digits(1 / y, 3) for y in forms)


_FACTORS = 1, math.pi, 1 / math.pi, math.log(10), 1 / math.log(10), math.log(2), 1 / math.log(2)


def _has_digits(x: NumpyArray, digits: int) -> bool:
    """Whether no value has more significant digits, up to float32's rounding."""
    x = x[(x != 0) & np.isfinite(x)]
    shifted = x / 10 ** (np.floor(np.log10(x)) + 1 - digits)
    return bool(np.allclose(shifted, shifted.round(), rtol=2e-7, atol=0))


def _everywhere(values: NumpyArray, holds: Callable[[NumpyArray], NumpyArray]) -> bool:
    """A piece at a time, which takes no memory and mostly ends at the first."""
    piece = 1 << 12
    return all(holds(values.flat[at : at + piece]).all() for at in range(0, values.size, piece))


def _along_some_axis(table: NumpyArray, holds: Callable[[NumpyArray], bool]) -> bool:
    """Whether most of the sampled lines along one of the axes have the property."""
    for axis in range(table.ndim):
        lines = list(_lines(table, axis))
        # One short line could fit by chance.
        if sum(len(line) - 4 for line in lines) > 1 and 2 * sum(map(holds, lines)) > len(lines):
            return True
    return False


def _lines(table: NumpyArray, axis: int) -> Iterator[NumpyArray]:
    """Evenly spaced lines of more than four values, leaving out any that are constant."""
    lines = np.moveaxis(table, axis, -1)
    count = math.prod(lines.shape[:-1])
    if lines.shape[-1] > 4:
        for number in {(2 * i + 1) * count // (2 * _LINES) for i in range(_LINES)}:
            line = lines[np.unravel_index(number, lines.shape[:-1])][:_LONGEST_LINE].astype(float)
            if 0 < np.ptp(line) < np.inf:
                yield line


def _obeys_a_recurrence(line: NumpyArray) -> bool:
    is_long = len(line) >= 32
    if is_long:
        line = np.trim_zeros(line)  # A window may be padded to the length of the transform.
    if len(line) < 32 and len(np.unique(line)) < max(5, len(line) / 2):
        return False  # A few levels, as quantized weights have, often fit by chance.
    terms = min(_MOST_TERMS, max(2, (len(line) - 3) // 2))
    windows = sliding_window_view(line, terms + 1)
    earlier, following = windows[:, :-1], windows[:, -1]
    error = earlier @ np.linalg.lstsq(earlier, following)[0] - following
    # Tables often went through float16. Only a long line can afford to allow for that.
    return bool(np.sqrt(np.mean(error**2)) < (1e-3 if is_long else 1e-4) * following.std())


def _repeats_its_steps(line: NumpyArray) -> bool:
    if len(line) < 24:
        return False
    steps = (np.diff(line) / np.ptp(line) * 1e4).round()
    runs = sliding_window_view(steps, 8)
    runs = runs[np.count_nonzero(runs, axis=1) > 0]
    # A line that rests on one value with a few others strewn in is a pruned weight.
    is_sparse = np.mean(line == np.median(line)) > 0.6
    return not is_sparse and len({run.tobytes() for run in runs + 0.0}) < len(runs) / 3
