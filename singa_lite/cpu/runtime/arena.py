"""Planning memory: blocks whose lives do not overlap share the same bytes."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from singa_lite.cpu.language.kernel import SCRATCH_BYTES
from singa_lite.cpu.runtime.views import ALIGNMENT, Block, aligned_bytes


def padded(nbytes: int) -> int:
    """An odd number of cache lines, so that equal blocks do not compete for the same sets."""
    return (-(-nbytes // ALIGNMENT) | 1) * ALIGNMENT


def plan_offsets(
    uses: Sequence[Iterable[Block]], overwrites: Sequence[Iterable[tuple[Block, Block]]]
) -> tuple[dict[Block, int], int]:
    """Each block's offset and the total size, given the blocks that each step touches.

    A step writes over what it is the last to read wherever it can, since that is in the cache.
    """
    last_use = {block: position for position, blocks in enumerate(uses) for block in blocks}
    dying = defaultdict(list)
    for block, position in last_use.items():
        dying[position].append(block)
    offsets: dict[Block, int] = {}
    gaps: list[tuple[int, int]] = []  # (start, end), sorted, none touching.
    top = 0
    for position, blocks in enumerate(uses):
        for old, new in overwrites[position]:
            if old in dying[position] and old in offsets and new in last_use and new not in offsets:
                offsets[new] = offsets[old]
                dying[position].remove(old)
        for block in blocks:
            if block in offsets:
                continue
            size = padded(block.nbytes)
            gap = min((g for g in gaps if g[1] - g[0] >= size), key=_length, default=None)
            if gap is None:
                offsets[block] = gaps.pop()[0] if gaps and gaps[-1][1] == top else top
                top = offsets[block] + size
            else:
                offsets[block], i = gap[0], gaps.index(gap)
                gaps[i : i + 1] = [(gap[0] + size, gap[1])] if _length(gap) > size else []
        for block in dying[position]:
            _release(gaps, offsets[block], offsets[block] + padded(block.nbytes))
    return offsets, top


def _length(gap: tuple[int, int]) -> int:
    return gap[1] - gap[0]


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    i = bisect.bisect(gaps, (start, end))
    if i < len(gaps) and gaps[i][0] == end:
        end = gaps.pop(i)[1]
    if i and gaps[i - 1][1] == start:
        i -= 1
        start = gaps.pop(i)[0]
    gaps.insert(i, (start, end))


class Arena:
    """Working memory for one run of any plan. All plans share as few arenas as run at once."""

    idle: "list[Arena]" = []  # noqa: RUF012

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.memory = nbytes, aligned_bytes(nbytes)
        self._scratch = aligned_bytes(SCRATCH_BYTES)
        self.scratch_address = self._scratch.ctypes.data

    @classmethod
    def borrow(cls, nbytes: int) -> "Arena":
        try:
            arena = cls.idle.pop()
        except IndexError:
            return cls(nbytes)
        return arena if arena.nbytes >= nbytes else cls(nbytes)
