"""Tensors: their constructor, views, and Python's protocols."""

import weakref

import numpy as np
import pytest

from singa_lite import Parameter, Tensor, autograd

X, Y = np.random.default_rng(0).standard_normal((6, 4)).astype("f"), np.array([0, 1, 2, 1, 0, 2])


@pytest.mark.parametrize("view", [lambda x: x[:, 1:], lambda x: x.squeeze(), lambda x: x.T[1:]])
def test_updating_a_view_keeps_what_its_base_was_given_since(view):
    def updated(x):
        part = view(x)
        x += 1
        part *= 3
        x *= 2
        part[0] = 7
        return x.tolist()

    assert updated(Tensor([[1, 2, 3]])) == updated(np.array([[1, 2, 3]]))


def test_a_detached_result_does_not_keep_the_tape():
    weight = Parameter([1.0, 2.0])
    result = weight.tanh()
    tape, kept = weakref.ref(result.creator), [result.detach(), result[:1].detach()]
    kept[0] *= 0
    assert result.tolist() == [0, 0]
    del result
    assert tape() is None
    weight[0].data.set_value(5)
    assert weight.tolist() == [5, 2]


def test_pythons_built_ins_and_the_bare_decorator():
    x = Tensor([[1.25, 2]], requires_grad=True)
    assert (2 in x, 3 in x, round(x[0, 0], 1), (+x).nbytes) == (True, False, 1.2, 8)
    assert not autograd.no_grad(lambda: x * 2)().requires_grad
