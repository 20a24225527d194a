import numpy as np
import pytest

import onnx_io
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from tests.checks import check_gradient, run_in_onnxruntime


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_a_half_precision_row_adds_up_its_gradients_in_float32(dtype):
    table = Tensor(np.zeros((2, 2)), dtype, requires_grad=True)
    ag.embedding(np.zeros(3072, int), table).sum().backward()
    assert table.grad.tolist() == [[3072, 3072], [0, 0]]


PLACES = [
    np.s_[:, 2], np.s_[..., -1], np.s_[:, 1:3], np.s_[:, 3:0:-2], np.s_[:, 9:], np.s_[1, :, 2],
    np.s_[1:, 2, ::2], np.s_[:, [[0, 1], [3, 2]]], np.s_[1, :, [0, 2]], np.s_[None, 1], np.s_[...],
    np.s_[:, np.array([True, False, True, False])], np.s_[:, np.array(1)], np.s_[0, 1, 2],
]  # fmt: skip


@pytest.mark.parametrize("index", PLACES, ids=repr)
def test_replace_at_writes_as_numpy_does(index):
    x = np.arange(60.0).reshape(3, 4, 5)
    updates = -1 - np.arange(x[index].size * 1.0).reshape(x[index].shape)
    for value in updates, updates[None], np.array(7.0):
        want = x.copy()
        want[index] = value.reshape(updates.shape) if value.ndim else value
        np.testing.assert_array_equal(ag.replace_at(Tensor(x), index, value), want)
    if updates.size:
        leaves = [Tensor(array, requires_grad=True) for array in (x, updates)]
        check_gradient(lambda x, value: ag.replace_at(x, index, value), leaves)


def test_a_file_writes_at_the_position_that_it_is_given():
    def write(cache, position, k):
        return ag.replace_at(cache, np.s_[:, position], k)

    cache, k = np.zeros((2, 4, 3), np.float32), np.ones((2, 3), np.float32)
    proto = onnx_io.to_onnx(write, [cache, np.array(1), k])
    (got,) = run_in_onnxruntime(proto, [cache, np.array(3), k])
    assert got.sum((0, 2)).tolist() == [0, 0, 0, 6]
