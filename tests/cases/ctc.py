"""The CTC loss, against a sum over every path."""

import itertools

import numpy as np

from singa_lite import autograd as ag
from tests.cases import Case


def by_enumeration(log_probs, targets, input_lengths, target_lengths):
    totals = np.zeros(len(targets))
    for n, (frames, length) in enumerate(zip(input_lengths, target_lengths)):
        for path in itertools.product(range(log_probs.shape[2]), repeat=frames):
            if [c for c, _ in itertools.groupby(path) if c] == list(targets[n, :length]):
                totals[n] += np.exp(log_probs[range(frames), n, path].sum())
    return np.mean(-np.log(totals) / np.maximum(target_lengths, 1))


TARGETS = np.array([[1, 1, 2], [2, 1, -100], [0, 0, 0]])
CASES = [
    Case(
        ag.ctc_loss, [(5, 3, 3), TARGETS, np.array([5, 3, 2]), np.array([3, 2, 0])], by_enumeration
    )
]
