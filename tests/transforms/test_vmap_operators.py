"""Every operator under `vmap` against a loop over the samples: values and gradients."""

import numpy as np
import pytest

from singa_lite import Tensor, autograd, vmap
from singa_lite.transforms.derivatives import pull_back
from tests.cases import all_cases
from tests.checks import as_list, assert_close

SIZE = 2
PADDED_LABELS = ("ctc_loss",)
"""Their integers would be invalid in reverse."""


def samples_of(x, case):
    """The second sample is the first in reverse, so that it stays in the operator's domain."""
    array = x.numpy()
    second = np.flip(array) * 0.98 if x.requires_grad else np.flip(array)
    if repr(case).startswith(PADDED_LABELS) and not x.requires_grad:
        second = array
    return Tensor(np.stack([array, second]), requires_grad=x.requires_grad)


def gradients(ys, xs):
    seeds = [np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in ys]
    return pull_back(ys, [x for x in xs if x.requires_grad], seeds, False)


def choices(count):
    """Which inputs are mapped: all of them, and each one alone."""
    alone = [tuple(0 if i == k else None for i in range(count)) for k in range(count)]
    return dict.fromkeys([(0,) * count, *alone[:3]])


@pytest.mark.parametrize("case", [case for case in all_cases() if case.inputs], ids=repr)
def test_operator_matches_a_loop(case, monkeypatch):
    monkeypatch.setattr("singa_lite.core.eager_replay.LARGE", np.inf)

    def with_gradients(*xs):
        ys = as_list(case.op(*xs))
        return ys, gradients(ys, xs)

    tensors = case.tensors(np.float64)
    for axes in choices(len(tensors)):
        xs = [x if axis is None else samples_of(x, case) for x, axis in zip(tensors, axes)]
        rows = [
            with_gradients(*[x if axis is None else x[i] for x, axis in zip(xs, axes)])
            for i in range(SIZE)
        ]
        want, want_inside = ([*map(autograd.stack, zip(*part))] for part in zip(*rows))
        got, got_inside = vmap(with_gradients, axes)(*xs)
        assert [y.dtype for y in got] == [y.dtype for y in want]
        assert_close(got, want, 1e-6)
        assert_close(got_inside, want_inside, 1e-6)
        assert_close(gradients(got, xs), gradients(want, xs), 1e-6)
