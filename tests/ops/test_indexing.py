import numpy as np
import pytest

from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_a_half_precision_row_adds_up_its_gradients_in_float32(dtype):
    table = Tensor(np.zeros((2, 2)), dtype, requires_grad=True)
    ag.embedding(np.zeros(3072, int), table).sum().backward()
    assert table.grad.tolist() == [[3072, 3072], [0, 0]]
