"""Every operator under `jit` as its inputs grow: the same results as eager mode, from one graph.

The graphs are interpreted, which is far quicker than compiling a few thousand kernels. tests/cpu
has the kernels at varying sizes.
"""

from dataclasses import replace

import numpy as np
import pytest

from singa_lite import jit
from singa_lite.ir import devices
from tests.cases import Between, all_cases
from tests.checks import as_list, assert_close, gradients_of

GROWTH = 6
"""Strides and blocks divide it, since a remainder may choose the graph."""

NEED_MORE_GRAPHS = {
    "det": "eliminates row by row",
    "singular det": "eliminates row by row",
    "dft": "has a table for each length",
    "long inverse dft": "has a table for each length",
    "irfft": "has a table for each length",
    "Einsum(equation='iij,k->ki')": "takes the diagonal with a step that depends on the size",
    "x[(slice(5, None, None), slice(None, -9, None))]": "stops being clamped as it grows",
    "unstack": "has an output for each position",
    "cumulative_prod": "takes one more step whenever the length doubles",
    "Attention": "takes its default scale from the width of a head",
}


def shape_of(spec):
    return getattr(spec, "shape", spec)


def grown(case, size, more):
    """With `more` added to each axis of that `size`. Given arrays repeat their entries."""

    def grow(spec):
        widths = [(0, more if n == size else 0) for n in shape_of(spec)]
        if isinstance(spec, np.ndarray):
            return np.pad(spec, widths, "wrap") if size in spec.shape else spec
        shape = tuple(n + after for n, (_, after) in zip(shape_of(spec), widths))
        return replace(spec, shape=shape) if isinstance(spec, Between) else shape

    return replace(case, inputs=[*map(grow, case.inputs)])


@pytest.fixture
def graphs(monkeypatch):
    made = []

    def interpreted(graph, *details):
        made.append(graph)
        return devices.Interpreted(graph)

    monkeypatch.setattr(devices, "compile_graph", interpreted)
    return made


@pytest.mark.parametrize("case", all_cases(), ids=repr)
def test_a_third_size_needs_no_new_graph(case, graphs, monkeypatch):
    monkeypatch.setattr("singa_lite.core.eager_replay.LARGE", np.inf)

    def step(*xs):
        return [*as_list(case.op(*xs)), *gradients_of(case.op)(*xs)]

    for size in sorted({n for spec in case.inputs for n in shape_of(spec) if n > 1}):
        variants = [grown(case, size, turn * GROWTH) for turn in range(3)]
        try:
            wanted = [step(*variant.tensors()) for variant in reversed(variants)]
        except (ValueError, IndexError):  # The operator's settings fix this size.
            continue
        compiled = jit(step)
        for variant in variants:
            graphs.clear()
            assert_close(compiled(*variant.tensors()), wanted.pop())
        assert not graphs or repr(case).startswith(tuple(NEED_MORE_GRAPHS))
