"""A mean over real labels can be found again behind whatever is computed from it."""

import numpy as np
import pytest

from singa_lite import Parameter, autograd, jit
from singa_lite.ops.label_counts import LossTerms, means_behind

SCORES = np.random.default_rng(0).standard_normal((4, 3), np.float32)
MODES = pytest.mark.parametrize("compiled", [lambda f: f, jit], ids=["eager", "graph"])


def count_behind(loss):
    return means_behind(loss).total()


def entropy(x, labels, **options):
    return autograd.softmax_cross_entropy(x, labels, ignore_index=9, **options)


def test_the_mean_of_no_labels_is_zero_and_so_is_its_gradient():
    x = Parameter(SCORES)
    loss = entropy(x, [9] * 4)
    assert loss.item() == count_behind(loss).item() == 0
    assert not autograd.grad(loss, x)[0].numpy().any()
    assert count_behind(entropy(x, [9] * 4) + x.sum()).item() == 1


@MODES
def test_the_count_is_found_behind_other_operators(compiled):
    x = Parameter(SCORES)

    def counts(labels):
        assert count_behind(autograd.softmax_cross_entropy(x, [0] * 4)) is None
        stacked = autograd.stack([entropy(x, labels), entropy(2 * x, labels)]).mean()
        return count_behind(stacked), count_behind(entropy(x, labels, weight=[0.5, 2, 4]).exp())

    counts = compiled(counts)
    for labels, want in ([0, 9, 1, 9], [4, 2.5]), ([2, 2, 9, 2], [6, 12]):
        assert [count.item() for count in counts(np.array(labels))] == want


@MODES
def test_a_loss_splits_into_its_terms_with_no_tape(compiled):
    def split(x, first, second):
        with LossTerms() as terms:
            loss = 2 * entropy(x, first)
            loss += autograd.add(entropy(x, second), 7)
        return [(loss - term.without, term.labels) for term in terms.of(loss)]

    split, first, second = compiled(split), np.array([0, 9, 9, 9]), np.array([1, 1, 9, 2])
    want = [[2 * entropy(SCORES, first).item(), 1], [entropy(SCORES, second).item(), 3]]
    for _ in range(2):
        np.testing.assert_allclose(np.array(split(SCORES, first, second)), want, 1e-5)
