"""The loops of a fused kernel over the axes that it keeps. `sweeps` does the work at each place."""

from collections.abc import Iterator, Sequence

from singa_lite.cpu.kernels.loops.sweeps import Sweeps, Variant
from singa_lite.cpu.language.buffers import Buffer
from singa_lite.cpu.language.expressions import Expr
from singa_lite.cpu.language.kernel import Kernel


def fused_loop(
    k: Kernel,
    inputs: list[Buffer],
    outputs: list[Buffer],
    part_length: Expr,
    block_width: Expr,
    *,
    variant: Variant,
) -> None:
    """outputs = formula(inputs). An item goes through the kept axes that the grid leaves out."""
    sweeps = Sweeps(k, inputs, outputs, part_length, variant)
    shape, lanes, ragged = outputs[0].shape, variant.lanes, variant.ragged
    if variant.blocked:
        for position, first, last in k.runs():
            stop = k.min(last * block_width, shape[-1])
            for column in k.vectors(first * block_width, stop, lanes, ragged):
                sweeps.run(position, column)
        return
    for item in k.parallel():
        for inner in _nested_loops(k, shape[len(item) : sweeps.axes.start]):
            if variant.columns:
                for column in k.vectors(0, shape[-1], lanes, ragged):
                    sweeps.run([*item, *inner], column)
            else:
                sweeps.run([*item, *inner])


def _nested_loops(k: Kernel, shape: Sequence[Expr]) -> Iterator[list[Expr]]:
    if not shape:
        yield []
        return
    for i in k.range(shape[0]):
        for rest in _nested_loops(k, shape[1:]):
            yield [i, *rest]
