"""The launches at the two ends of a loop or a branch. Each may jump to just after the other.

A loop moves no data from step to step. Its body reaches a row of a sequence, or a carry, through a
pointer, and these kernels set the pointers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from singa_lite.backend.sizes import Dim
from singa_lite.cpu.language.buffers import Buffer
from singa_lite.cpu.language.expressions import Expr
from singa_lite.cpu.language.kernel import Kernel
from singa_lite.cpu.runtime.launch import Block, Launch, Steps
from singa_lite.cpu.runtime.views import View
from singa_lite.dtypes import bool_, int64

Memory = TypeVar("Memory", View, Buffer)
Number = TypeVar("Number", bound="Dim | Expr")
EVERY_ROW, ALTERNATING, IN_PLACE = -1, 1, 0
"""Masks for a cursor."""


class Cursor(NamedTuple, Generic[Memory, Number]):
    """In step t, `pointer` holds the address that is `(t & mask) * stride` bytes past `start`."""

    pointer: Memory
    start: Memory
    stride: Number
    mask: Number


class Carry(NamedTuple, Generic[Memory]):
    """The pointer `old` starts at `initial`, and then follows one step behind `new`."""

    old: Memory
    new: Memory
    initial: Memory


def _address(k: Kernel, x: Buffer) -> Expr:
    return k.emit(f"ptrtoint ptr {x.address} to i64", int64)


def _turn(
    k: Kernel,
    counter: Buffer,
    length: Expr | None,
    carries: list[Carry[Buffer]],
    cursors: list[Cursor[Buffer, Expr]],
    *,
    is_first: bool,
) -> None:
    step = counter[()] = k.value(0) if is_first else counter[()] + 1
    for carry in carries:
        carry.old[()] = _address(k, carry.initial) if is_first else carry.new[()]
    for cursor in cursors:
        cursor.pointer[()] = _address(k, cursor.start) + (step & cursor.mask) * cursor.stride
    goes_on = k.pointer(carries[0].old[()], bool_)[0] if length is None else step < length
    with k.when(~goes_on if is_first else goes_on):
        k.leave(1)


def loop(
    body: Steps,
    held: Sequence[View],
    length: Dim | None,
    carries: Sequence[Carry[View]],
    cursors: Sequence[Cursor[View, Dim]],
) -> Steps:
    """`body`, `length` times; or with None, while the first carry is true."""
    arguments, block = [View.new((), int64), length, carries, cursors], Block(held)
    first, last = (
        Launch(_turn, [1], arguments, {"is_first": is_first}, label="loop", block=block)
        for is_first in (True, False)
    )
    return [first, *body, last]


def _skip_unless(k: Kernel, holds: Buffer, *, wanted: bool) -> None:
    with k.when(~holds[()] if wanted else holds[()]):
        k.leave(1)


def _go_on(k: Kernel) -> None:
    pass


def branch(body: Steps, held: Sequence[View], holds: View, wanted: bool) -> Steps:
    """`body`, if the bool `holds` is as `wanted`."""
    block = Block(held)
    first = Launch(_skip_unless, [1], [holds], {"wanted": wanted}, label="branch", block=block)
    return [first, *body, Launch(_go_on, [1], [], label="branch", block=block)]
