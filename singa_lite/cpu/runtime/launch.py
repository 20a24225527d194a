"""One run of a kernel over a grid, and how its arguments reach it.

Sizes and strides travel at run time, so one compiled kernel serves every shape. Only dtypes,
ranks, strides of 0 and 1, and the keyword settings are compiled in.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from singa_lite.cpu.language import target as targets
from singa_lite.cpu.language.kernel import Buffer, Kernel
from singa_lite.cpu.language.target import Target
from singa_lite.cpu.language.values import Value
from singa_lite.cpu.runtime.compiler import Code
from singa_lite.cpu.runtime.views import Block, View

Locate = Callable[[Block], tuple[int, int]]
"""Gives the position of a block's array in the tuple that a step receives, and its byte offset."""


@dataclass
class Launch:
    """`kernel(k, *arguments, **settings)`, whose arguments are views, integers or lists of them."""

    kernel: Callable[..., None]
    grid: Sequence[int]
    arguments: Sequence[Any]
    settings: dict[str, Any] = field(default_factory=dict)
    cycles: float = 0
    """Roughly how long it takes one core, which decides whether to share it out."""
    grain: int = 1
    """How many consecutive items are best kept together."""
    label: str = ""
    in_place: Sequence[tuple[View, View]] = ()
    """Each (input, output) that may coincide: no element is read once it has been written."""
    explain: Any = None
    """For a kernel that can fail: the host step that raises its error."""

    def views(self) -> Iterator[View]:
        return (x for x in _leaves(self.arguments) if isinstance(x, View))

    def overwrites(self) -> list[tuple[Block, Block]]:
        """Each (read, written) pair of blocks that could be one and the same."""
        views = list(self.views()) if self.in_place else []
        return [
            (x.block, y.block)
            for x, y in self.in_place
            if x.block.nbytes == y.block.nbytes
            and all(view.same_places(y) for view in views if view.block in (x.block, y.block))
        ]

    def code(self) -> Code:
        signature = _signature([self.grid, *self.arguments])
        return _compile(targets.current(), self.kernel, signature, tuple(self.settings.items()))

    def words(self, locate: Locate) -> list[int]:
        words: list[int] = []
        for x in _leaves([self.grid, *self.arguments]):
            if isinstance(x, View):
                slot, start = locate(x.block)
                words += [slot, start + x.offset * x.dtype.itemsize, *x.shape, *x.strides]
            else:
                words.append(x)
        return words


@dataclass(frozen=True)
class _ViewType:
    dtype: Any
    strides: tuple[int | None, ...]


def _leaves(tree: Any) -> Iterator[Any]:
    for x in tree:
        yield from _leaves(x) if isinstance(x, list | tuple) else [x]


def _signature(x: Any) -> Any:
    if isinstance(x, View):
        return _ViewType(x.dtype, tuple(int(s) if s in (0, 1) else None for s in x.strides))
    return tuple(map(_signature, x)) if isinstance(x, list | tuple) else None


@lru_cache(maxsize=2048)
def _compile(target: Target, kernel: Callable[..., None], signature: Any, settings: Any) -> Code:
    key = repr((kernel.__module__, kernel.__name__, signature, settings))
    return Code("kernel", key, target, lambda: _generate(target, kernel, signature, settings))


def generate(launch: Launch, target: Target) -> Kernel:
    signature = _signature([launch.grid, *launch.arguments])
    return _generate(target, launch.kernel, signature, launch.settings)


def _generate(target: Target, kernel: Callable[..., None], signature: Any, settings: Any) -> Kernel:
    k = Kernel(target)
    table = k.pointer(k.words)
    words = (table[i] for i in range(1 << 30))

    def argument(kind: Any) -> Any:
        if not isinstance(kind, _ViewType):
            return next(words) if kind is None else [argument(part) for part in kind]
        start = k.pointer(_data_of(k, next(words)) + next(words), kind.dtype)
        shape = tuple(next(words) for _ in kind.strides)
        strides = tuple(w if known is None else known for known, w in zip(kind.strides, words))
        return Buffer(k, start.address, kind.dtype, shape, strides)

    k.grid, *arguments = argument(signature)
    kernel(k, *arguments, **dict(settings))
    return k


def _data_of(k: Kernel, slot: Value) -> Value:
    """The data pointer of an array in a Python tuple, which NumPy's ABI puts after the header.

    Asking for it in Python costs a microsecond per array: as much as a whole small step.
    """
    array = k.pointer(k.arrays + tuple.__basicsize__)[slot]
    return k.pointer(array + object.__basicsize__)[0]
