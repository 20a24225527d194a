"""Forward hooks."""

import numpy as np

from singa_lite import layer
from tests.checks import assert_close

X = np.random.default_rng(0).standard_normal((8, 5), np.float32)


LABELS = np.arange(8) % 3


def test_hooks_replace_inputs_and_outputs_until_removed(net):
    plain, calls = net.eval()(X), []
    want = net(-X) + 1
    negate = net.register_forward_pre_hook(lambda _, args: -args[0])
    with net.fc.register_forward_hook(lambda _, args, y: y + 1):
        net.hidden[0].register_forward_hook(lambda *given: calls.append(given))
        assert_close(net(X), want)
    negate.remove()
    negate.remove()
    assert_close(net(X), plain)
    assert [(who, args[0].shape, y.shape) for who, args, y in calls] == [
        (net.hidden[0], (8, 5), (8, 7))
    ] * 2


def test_a_hook_runs_once_for_a_subclass():
    norm, calls = layer.Dropout2d(), []
    norm.register_forward_hook(lambda *given: calls.append(given))
    norm(X)
    assert len(calls) == 1


def test_a_hook_added_to_a_compiled_step_runs_on_every_call(net):
    net.graph()
    for _ in range(3):
        net(X, LABELS)
    losses = []
    hook = net.register_forward_hook(lambda _, args, y: losses.append(y.sum().item()))
    for _ in range(3):
        net(X, LABELS)
    hook.remove()
    net(X, LABELS)
    assert len(set(losses)) == len(losses) == 3
