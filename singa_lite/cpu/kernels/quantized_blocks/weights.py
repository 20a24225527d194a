"""Reading block-quantized weights, as they are stored: no widened or repacked copy is kept.

A row of codes is read in 32-bit *words*. With 4 bits, a word holds eight neighbouring weights.
"""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from singa_lite.backend import BlockFormat
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.dot_products import first_dtype
from singa_lite.cpu.language.expressions import Expr
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.language.target import Target
from singa_lite.dtypes import float32, int8, int32

ArrayT = TypeVar("ArrayT")

CACHE_LINE = 64


class Stored(NamedTuple, Generic[ArrayT]):
    """The three arrays, each with two axes: a row of the matrix, and what is stored for it."""

    codes: ArrayT
    scales: ArrayT
    zeros: ArrayT | None


def row_of(stored: Stored[Buffer], number: Expr) -> Stored[Buffer]:
    codes, scales, zeros = stored
    return Stored(codes.at(number), scales.at(number), zeros and zeros.at(number))


def rows_from(stored: Stored[Buffer], top: Expr) -> Stored[Buffer]:
    def moved(array: Buffer) -> Buffer:
        return array.shifted(top * array.strides[0])

    return Stored(moved(stored.codes), moved(stored.scales), stored.zeros and moved(stored.zeros))


@dataclass(frozen=True)
class Coding:
    """What is compiled in of a `BlockFormat`. The depth is not, so that matrices share kernels."""

    bits: int
    size: int
    shifts: tuple[int, ...]
    """Where each code of a word starts."""
    default_zero: int
    code_book: tuple[float, ...] | None

    @staticmethod
    def of(format: BlockFormat) -> "Coding":
        shifts = tuple(byte + shift for byte in (0, 8, 16, 24) for shift in format.shifts)
        return Coding(format.bits, format.size, shifts, format.default_zero, format.code_book)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def words_per_block(self) -> int:
        return self.size // self.per_word

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    def levels(self, k: Kernel, words: Expr, zero: Expr | None) -> Expr:
        """The level of the code in the lowest bits of each lane, less its zero point."""
        subtracted = self.default_zero if zero is None else 0
        if self.code_book or (self.bits <= 4 and _permutes(k, words.lanes, 16)):
            book = self.code_book or [(code & self.mask) - subtracted for code in range(16)]
            levels = _looked_up(k, tuple(book), words)
        else:
            levels = ((words & self.mask) - subtracted).astype(float32)
        return levels if zero is None else levels - zero

    def flips_sign(self, target: Target) -> bool:
        """Whether codes are multiplied as int8, their highest bit flipped. That subtracts 128."""
        return self.bits == 8 and first_dtype(target) == int8

    def as_bytes(self, target: Target, words: Expr) -> list[Expr]:
        """A vector for each code of a byte, in the weights' order, with it alone in each byte."""
        if self.bits == 8:
            return [words ^ ~0x7F7F7F7F if self.flips_sign(target) else words]
        return [(words >> shift) & self.mask * 0x01010101 for shift in self.shifts[: self.per_byte]]


class Panel(NamedTuple):
    """The first rows of `stored`: as many as the vectors at `places` have lanes."""

    stored: Stored[Buffer]
    coding: Coding
    places: list[Lanes]
    remaining: Expr | None
    """How many rows are left, if they may be too few. The last one then repeats."""

    @property
    def width(self) -> int:
        return sum(at.count for at in self.places)


def _permutes(k: Kernel, lanes: int, wanted: int) -> bool:
    return lanes == wanted and k.target.has("avx512f" if wanted == 16 else "avx2")


def _looked_up(k: Kernel, table: tuple[float, ...], indices: Expr) -> Expr:
    """table[the lowest 4 bits of each index]."""

    def permuted(name: str, entries: tuple[float, ...]) -> Expr:
        source = k.vector([k.value(entry, float32) for entry in entries])
        return Expr(k, k.call(name, source.type, source, indices), float32, source.lanes)

    if _permutes(k, indices.lanes, 16):
        return permuted("llvm.x86.avx512.permvar.sf.512", table)
    if _permutes(k, indices.lanes, 8):
        low, high = (permuted("llvm.x86.avx2.permps", half) for half in (table[:8], table[8:]))
        return k.where((indices << 28) < 0, high, low)
    candidates = [k.value(entry, float32, indices.lanes) for entry in table]
    for bit in range(4):
        is_set = (indices & (1 << bit)).differs(0)
        candidates = [k.where(is_set, b, a) for a, b in zip(candidates[::2], candidates[1::2])]
    return candidates[0]


def as_words(row: Buffer) -> Buffer:
    return replace(row, dtype=int32, shape=(row.shape[0] // 4,))


def unpacked_zero(coding: Coding, byte: Expr, block: Expr) -> Expr:
    """The zero point of `block`, from the `byte` that holds it."""
    return (shifted_zero(coding, byte, block) & coding.mask).astype(float32)


def shifted_zero(coding: Coding, byte: Expr, block: Expr) -> Expr:
    """The same in the lowest bits of an int32, below any others of its byte."""
    place = (block % coding.per_byte).astype(int32)
    shift = coding.shifts[0] + place * (coding.shifts[1] - coding.shifts[0])
    return byte.astype(int32) >> shift
