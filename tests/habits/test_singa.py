"""The spellings that SINGA's scripts use."""

import numpy as np
import pytest

from singa_lite import Parameter, Tensor, autograd, device, layer, tensor
from singa_lite.errors import ShapeError
from tests.checks import assert_close

CPU = device.get_default_device()
A = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def test_a_shape_gives_zeros():
    for x in Tensor(shape=(2, 3)), Tensor((2, 3), CPU), Tensor((2, 3), device=CPU):
        assert x.tolist() == [[0] * 3] * 2 and x.dtype == tensor.float32
    assert Tensor([2, 3], CPU, tensor.int32).dtype == tensor.int32
    assert tensor.ones((2,), CPU).tolist() == [1, 1]
    with pytest.warns(UserWarning, match=r"the list \[2, 3\]"):
        assert Tensor((2, 3)).shape == (2, 3)
    with pytest.raises(ShapeError):
        Tensor(shape=(3, 2), data=A)


def test_stores_grad_makes_and_freezes_a_parameter():
    made, marked = Tensor(data=A, stores_grad=True, name="w"), Tensor(A)
    marked.stores_grad = True
    for x in made, marked:
        assert isinstance(x, Parameter) and x.requires_grad and x.stores_grad
        x.stores_grad = False
        assert not x.requires_grad


@pytest.mark.parametrize(
    ("call", "want"),
    [
        (lambda a: tensor.mult(a, a.T, tensor.ones((2, 2)), 2, 3), 2 * A @ A.T + 3),
        (lambda a: tensor.tensordot(a, a.T, 1), A @ A.T),
        (lambda a: tensor.tensordot(a, a, ([0], [0])), A.T @ A),
        (lambda a: tensor.axpy(2, a, tensor.ones((2, 3))), 2 * A + 1),
        (lambda a: tensor.add_row(2, a[0], 3, a), 2 * A[0] + 3 * A),
        (lambda a: tensor.add_column(2, a[:, 0], 3, a), 2 * A[:, :1] + 3 * A),
        (lambda a: tensor.eltwise_mult(a, 2, a) + a, 4 * A),
        (lambda a: tensor.copy_data_to_from(a, a + 9, 2, 2, 1) or a, [[1, 2, 11], [12, 5, 6]]),
        (lambda a: tensor.sum_rows(a), A.sum(0)),
        (lambda a: tensor.average(a, 1), A.mean(1)),
        (lambda a: tensor.bernoulli(1, a), np.ones((2, 3))),
    ],
)
def test_functions(call, want):
    assert_close(call(Tensor(A)), np.float32(want))


def test_the_devices_seed_repeats_draws():
    draws = [CPU.SetRandSeed(3) or tensor.random((4,), CPU).tolist() for _ in range(2)]
    assert draws[0] == draws[1]


@pytest.mark.parametrize(
    "resume", [lambda net: setattr(autograd, "training", True), layer.Layer.train]
)
def test_the_training_flag_switches_dropout(resume):
    net, x = layer.Dropout(0.5), tensor.ones(100)
    autograd.training = False
    try:
        assert not autograd.training
        assert net(x).all() and autograd.dropout(x).all()
    finally:
        resume(net)
    assert autograd.training and not net(x).all()


def test_recurrent_layers_take_a_list_of_steps():
    net, x, h, c = layer.LSTM(3, 4), tensor.randn(5, 2, 3), tensor.randn(2, 4), tensor.randn(2, 4)
    outputs, last_h, last_c = net(list(x), (h, c))
    want, state = net(x, (h[None], c[None]))
    assert_close(autograd.stack([*outputs, last_h, last_c]), autograd.cat([want, *state]).numpy())


@pytest.mark.parametrize("mode", ["lstm", "gru", "relu"])
def test_cudnn_rnn_gives_each_sequences_last_output(mode):
    net, x = layer.CudnnRNN(4, rnn_mode=mode, return_sequences=False), tensor.randn(2, 5, 3)
    got = net(x, seq_lengths=np.array([5, 2]))
    assert_close(got, autograd.cat([net(x[:1]), net(x[1:, :2])]).numpy())


def test_window_settings_may_be_lists():
    x, w = tensor.ones((1, 1, 4, 4)), tensor.ones((1, 1, 2, 2))
    assert autograd.Conv(strides=[2, 2], pads=[0] * 4)(x, w).tolist() == [[[[4, 4], [4, 4]]]]
    assert autograd.MaxPool([2, 2], strides=[2, 2])(x).shape == (1, 1, 2, 2)
