"""Long runs keep their memory flat, and repeat bit for bit."""

import gc
import tracemalloc

import pytest

from tests.small_models import Net, X, Y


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
