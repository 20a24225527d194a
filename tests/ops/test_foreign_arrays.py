"""The operators run on any array type that answers the primitives, and not just on NumPy's."""

import numpy as np
import pytest

from singa_lite import Tensor
from singa_lite.backend import AbstractArray
from tests.cases import all_cases
from tests.checks import as_list, assert_close, gradients_of


class Foreign(AbstractArray):
    """Another device's array. It refuses to become NumPy's, so nothing can go round `answer`."""

    def __init__(self, memory):
        super().__init__(memory.shape, memory.dtype)
        self.memory = memory

    def answer(self, primitive, arrays, settings, spec):
        operands = [x.memory if isinstance(x, Foreign) else x for x in arrays]
        return Foreign(np.asarray(primitive.numpy(*operands, **settings), spec.dtype))

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("A foreign array was converted to NumPy.")


def on_device(x):
    moved = Tensor.wrap(Foreign(x.numpy()))
    moved.requires_grad = x.requires_grad
    return moved


def downloaded(tensors):
    """A gradient that does not depend on the inputs' values may have stayed in NumPy."""
    return [y.array.memory if isinstance(y.array, Foreign) else y.array for y in as_list(tensors)]


@pytest.mark.parametrize("case", all_cases(), ids=repr)
def test_values_and_gradients(case):
    inputs = list(map(on_device, case.tensors()))
    outputs = as_list(case.op(*inputs))
    assert all(isinstance(y.array, Foreign) for y in outputs)
    assert_close(downloaded(outputs), case.expected())
    gradients = gradients_of(case.op)
    assert_close(downloaded(gradients(*inputs)), gradients(*case.tensors()))
