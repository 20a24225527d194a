"""The machine's float32 peak: register tiles that load nothing."""

import time

from singa_lite import get_num_threads
from singa_lite.cpu.kernels.tiles import Tile, tile_product
from singa_lite.cpu.language import target
from singa_lite.cpu.language.kernel import Buffer, Kernel, Lanes
from singa_lite.cpu.plan import Segment
from singa_lite.cpu.runtime.arena import Arena
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.views import View
from singa_lite.dtypes import float32

_DEPTH = 1_000_000


def _spin(k: Kernel, numbers: Buffer, *, tile: Tile) -> None:
    loaded = [numbers[0, Lanes(i * tile.lanes, tile.lanes)] for i in range(8)]
    for (item,) in k.parallel():
        sums = tile_product(
            k, tile, float32, _DEPTH, lambda i, _: loaded[i], lambda _, v: loaded[~v]
        )
        numbers[item, Lanes(0, tile.lanes)] = sum(total for row in sums for total in row)


def gigaflops() -> float:
    host = target.host()
    tile, items = Tile(4, host.registers // 8, host.lanes(float32)), 16 * get_num_threads()
    numbers = View.new((items, 8 * tile.lanes), float32)
    launch = Launch(_spin, [items], [numbers], {"tile": tile}, cycles=1e9)
    segment, arena, seconds = Segment([launch], lambda _: (0, 0)), Arena(numbers.block.nbytes), []
    arena.memory[:] = 0
    for _ in range(10):
        start = time.perf_counter()
        segment.run((arena.memory,), arena)
        seconds.append(time.perf_counter() - start)
    return 2e-9 * items * _DEPTH * tile.rows * tile.width / min(seconds)
