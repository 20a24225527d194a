"""Long runs keep their memory flat, and repeat bit for bit."""

import gc
import tracemalloc

import numpy as np
import pytest

import singa_lite
from singa_lite import autograd, layer, model, opt

X, Y = np.random.default_rng(0).standard_normal((6, 4)).astype("f"), np.array([0, 1, 2, 1, 0, 2])


class Net(model.Sequential):
    def __init__(self, width=5):
        singa_lite.seed(0)
        super().__init__(layer.Linear(width), layer.BatchNorm(), layer.Dropout(), layer.Linear(3))
        self.set_optimizer(opt.SGD(0.01, momentum=0.9))

    def train_one_batch(self, x, y):
        loss = autograd.softmax_cross_entropy(self.forward(x), y)
        self.optimizer(loss)
        return loss


def trained(x, y, way):
    net = Net()
    if way == "fit":
        net.fit(x, y, epochs=3, shuffle=False)
        return net.predict(x)
    net.compile([x], use_graph=way == "graph")
    for _ in range(3):
        net(x, y)
    return net.eval()(x).numpy()


def test_ten_thousand_steps_leave_memory_flat():
    net = Net()
    net.compile([X], use_graph=True)
    sizes = []
    tracemalloc.start()
    for count in 10, 10_000:
        for _ in range(count):
            net(X, Y)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 10_000


@pytest.mark.parametrize("way", ["eager", "graph", "fit"])
def test_the_same_seed_gives_the_same_bits(way):
    assert trained(X, Y, way).tobytes() == trained(X, Y, way).tobytes()
