"""A step that fails or is interrupted leaves nothing half done."""

import _thread
import itertools
import signal
import threading

import numpy as np
import pytest

from singa_lite import Parameter, autograd, opt
from tests.small_models import Net, X, Y


class Counting(opt.Optimizer):
    """Every weight and every slot counts the updates."""

    interrupts = ()

    def updated(self, value, gradient, lr, slots):
        count = slots.get("count", value)
        count += 1
        if self.interrupts and next(self.interrupts):
            raise KeyboardInterrupt
        return count + 0 * gradient


def counts(net):
    slots = net.optimizer.get_states()["count"].values()
    tensors = [net.optimizer.step_counter, *net.get_params().values(), *slots]
    return {value for t in tensors for value in np.unique(t.numpy())}


def test_an_eager_update_that_is_interrupted_changes_nothing():
    net = Net()
    net.set_optimizer(Counting(1.0))
    net(X, Y)
    net.optimizer.interrupts = (i == 2 for i in itertools.count())
    with pytest.raises(KeyboardInterrupt):
        net(X, Y)
    assert counts(net) == {1}


@pytest.mark.parametrize("use_graph", [False, True])
def test_ctrl_c_leaves_an_update_whole(use_graph, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    net = Net(width=4096)
    net.set_optimizer(Counting(1.0))
    net.compile([X], use_graph=use_graph)
    for _ in range(3):
        net(X, Y)
    for delay in np.linspace(0.001, 0.01, 20):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, _thread.interrupt_main).start()
            for _ in range(100_000 if use_graph else 2_000):
                net(X, Y)
        assert len(counts(net)) == 1


def test_a_backward_pass_that_fails_leaves_nothing_for_the_next_step():
    early, late, optimizer = Parameter(1.0), Parameter(1.0), opt.SGD(1.0)
    with pytest.raises(RuntimeError, match="halfway"):
        optimizer(autograd.delayed_error(early, "halfway") * late)
    optimizer(early * late)
    assert (early.item(), late.item()) == (0, 0)
