"""A wrong shape, dtype or label names the operator, what it needs and what came, in both modes."""

import numpy as np
import pytest

from singa_lite import Tensor, jit
from singa_lite import autograd as ag


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


LOSS = ag.softmax_cross_entropy
MISTAKES = [
    (ag.add, [ones(2, 3), ones(4)], ValueError, r"Add needs shapes .* \(2, 3\) and \(4,\)"),
    (ag.matmul, [ones(2, 3), ones(4, 5)], ValueError, r"MatMul needs .* but got 3 and 4"),
    (ag.matmul, [ones(200, 300), ones(400, 5)], ValueError, r"MatMul needs .* got 300 and 400"),
    (ag.Concat(1), [ones(2, 3), ones(4, 3)], ValueError, r"Concat\(axis=1\) .* join with axis=0"),
    (ag.Reshape((4, -1)), [ones(2, 3)], ValueError, r"Reshape.* the 6 elements of \(2, 3\)"),
    (ag.Split((1, 1), 1), [ones(2, 3)], ValueError, r"Split.* add up to 3"),
    (ag.Softmax(2), [ones(2, 3)], ValueError, r"Softmax.* axis from -2 to 1, but got 2"),
    (ag.Pad((1, 1)), [ones(2, 3)], ValueError, r"Pad.* needs 4 widths for \(2, 3\), but got 2"),
    (ag.Conv(), [ones(1, 2, 5, 5), ones(4, 3, 3, 3)], ValueError, r"Conv.* 3 input channels.* 2"),
    (ag.Conv(), [ones(1, 1, 2, 2), ones(1, 1, 3, 3)], ValueError, r"Conv.* \(3, 3\).* \(2, 2\)"),
    (ag.Conv(), [ones(1, 1, 5, dtype="i4"), ones(1, 1, 3)], TypeError, "Conv.* floats.* int32"),
    (ag.MaxPool((2, 2)), [ones(4, 4)], ValueError, r"MaxPool.* 4 axes .* but got \(4, 4\)"),
    (ag.BatchNorm(), [ones(2, 3), *[ones(4)] * 4], ValueError, r"BatchNorm.* 4 channels.*\(2, 3\)"),
    (ag.bitwise_and, [ones(2), ones(2)], TypeError, "BitwiseAnd needs integers .* float32"),
    (ag.Gather(), [ones(3), ones(1)], TypeError, "Gather.* integer indices, but got float32"),
    (ag.Gather(), [ones(3), np.array([3])], IndexError, "Gather.* from -3 to 2, but got 3"),
    (ag.mse_loss, [ones(4, 1), ones(4)], ValueError, r"mse_loss needs .* \(4, 1\).* \(4,\)"),
    (ag.where, [ones(2), ones(2), ones(2) / 2], IndexError, "where needs a bool condition first"),
    (lambda m, x: ag.where(m, x, 0), [ones(2), ones(2)], ValueError, "where needs a bool"),
    (ag.binary_cross_entropy, [ones(2), -ones(2)], IndexError, "targets from 0 to 1, but got -1"),
    (LOSS, [ones(2, 3), np.array([0, 3])], IndexError, "CrossEntropy.* 0 to 2, but got 3"),
    (LOSS, [ones(2, 3), np.array([0, -1])], IndexError, "CrossEntropy.* 0 to 2, but got -1"),
    (LOSS, [ones(200, 300), np.full(200, 300)], IndexError, "CrossEntropy.* 299, but got 300"),
    (LOSS, [ones(2, 3), np.array([0, 1, 2])], ValueError, r"CrossEntropy.* \(2,\).* got \(3,\)"),
    (LOSS, [ones(2, 3), ones(2) / 2], TypeError, "CrossEntropy.* integer labels.* float32"),
]


@pytest.mark.parametrize(("function", "arrays", "error", "message"), MISTAKES)
def test_a_mistake_is_worded_alike_in_both_modes(function, arrays, error, message):
    messages = set()
    for call in function, jit(function):
        with pytest.raises(error, match=message) as caught:
            call(*map(Tensor, arrays))
        messages.add(str(caught.value))
    assert len(messages) == 1
