"""Reading values, keeping tensors and differentiating later, in a compiled function."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import singa_lite
from singa_lite import Parameter, Tensor, autograd, jit, layer, opt
from singa_lite.core.transaction import transaction
from singa_lite.cpu.runtime.arena import Arena
from singa_lite.errors import BoundsError, GradientError
from tests.checks import assert_close

X = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)
WRAPPERS = {"default": jit, "pure": lambda function: jit(function, pure=True)}


def assert_as_eager(script, wrap=jit):
    results = []
    for wrapper in wrap, lambda function: function:
        singa_lite.seed(0)
        results.append(script(wrapper))
    assert_close(*results, 1e-5)


def network():
    net = layer.Sequential(layer.Linear(5), layer.LayerNorm(), layer.Dropout(0.2), layer.Linear(2))
    net(X)
    return net


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_training_follows_freezing_hooks_and_waiting_gradients(wrap):
    def script(wrap):
        net, optimizer, losses = network(), opt.Adam(0.05), []
        first = net[0].W

        @wrap
        def step(x):
            optimizer(loss := (net(x) ** 2).mean())
            return loss

        changes = {
            5: lambda: setattr(first, "requires_grad", False),
            10: lambda: setattr(first, "requires_grad", True),
            15: lambda: setattr(first, "grad", np.ones(first.shape)),
            20: lambda: first.register_hook(lambda gradient: -gradient),
        }
        for i in range(25):
            changes.get(i, int)()
            losses.append(step(X + i if i % 7 else Tensor(X)))
        with pytest.raises(GradientError, match="freed"):
            losses[4].backward()
        return [*losses, *net.get_params().values()]

    assert_as_eager(script, wrap)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_many_calls_are_differentiated_together_after_their_weights_have_changed(wrap):
    def script(wrap):
        w, h = Parameter(X[:4]), Tensor(X, requires_grad=True)
        cell, state = wrap(lambda h: autograd.dropout((h @ w).tanh(), 0.1)), h
        for _ in range(6):
            state = cell(state) + cell(Tensor(X))
            w.data = w.detach() * 0.9
        return autograd.grad(state.sum(), [w, h])

    assert_as_eager(script, wrap)


def test_a_stored_activation_has_a_gradient_of_its_own():
    def script(wrap):
        net, seen, results = network(), [], []
        net[1].register_forward_hook(lambda _, args, output: seen.append(output))
        forward = wrap(lambda x: net(x))
        for i in range(4):
            results += autograd.grad((forward(X + i) ** 2).sum(), seen[-1])
        return results + seen

    assert_as_eager(script)


def test_a_step_sends_gradients_to_what_was_computed_before_it():
    def script(wrap):
        body, head, optimizer = network(), layer.Linear(1), opt.SGD(0.1)
        features = wrap(lambda x: body(x))
        step = wrap(lambda h: optimizer((head(h) ** 2).mean()))
        for i in range(16):
            step(features(X + i) if i % 2 else body(X * i))
        return [*body.get_params().values()]

    assert_as_eager(script)


def test_two_tensors_with_one_value_keep_their_own_gradients():
    def script(wrap):
        w, optimizer = Parameter(X), opt.SGD(0.1)

        @wrap
        def step(which):
            a, b = w * 2, w * 2
            (slope,) = autograd.grad((a * b * b).sum(), (a, b)[which], retain_graph=True)
            optimizer((a * (b if which else b.detach())).mean())
            return slope

        return [step(which) for which in (0, 0, 0, 1, 1, 0, 1)] + [w]

    assert_as_eager(script)


def test_an_array_that_the_step_reuses_is_read_as_it_was():
    buffer, w = np.zeros(3, np.float32), Tensor([1.0, 2.0, 3.0])

    @jit
    def function(x):
        total = x * 1
        for i in range(3):
            buffer[:] = i + 1
            total = total + w * buffer
        return total

    assert [function(buffer * 0).tolist() for _ in range(3)] == [[6, 12, 18]] * 3


def test_a_failure_after_a_read_changes_nothing_and_what_was_logged_stays_readable():
    w, count, log = Parameter([1.0, 2.0]), Tensor(0), []

    @jit
    def step(index):
        count.assign(count + 1)
        (w * w).sum().backward()
        log.append(w.detach() * count)
        assert log[-1].sum().item() > 0
        log.append(log[-1] + 1)
        return w[index]

    for _ in range(3):
        step(Tensor([0]))
        w.grad = None
    with pytest.raises(BoundsError):
        step(Tensor([2]))
    assert count.item() == 3 and w.grad is None
    step(Tensor([0]))
    assert [x.tolist() for x in log[6:]] == [[4, 8], [5, 9]] * 2


def test_a_transaction_takes_back_a_compiled_step():
    net, optimizer = network(), opt.Adam(0.1)
    step = jit(lambda x: optimizer((net(x) ** 2).mean()))
    for _ in range(3):
        step(X)
    before = [p.numpy() for p in net.get_params().values()]
    with transaction(commit=False):
        step(X), step(X)
        assert optimizer.step_counter.item() == 5
    assert_close([*net.get_params().values()], before, 0)
    assert optimizer.step_counter.item() == 3


def test_a_kept_loss_does_not_keep_its_batch():
    net, optimizer = network(), opt.SGD(0.01)

    @jit
    def step(x):
        optimizer(loss := (net(x) ** 2).mean())
        return loss

    batches = [Tensor(X) for _ in range(4)]
    arrays, losses = [weakref.ref(x.held) for x in batches], [*map(step, batches)]
    del batches
    gc.collect()
    assert len(losses) == 4 and not any(array() is not None for array in arrays)


def test_threads_share_a_function_from_its_first_call():
    net, results = network().eval(), {}
    forward = jit(autograd.no_grad(lambda x: net(x) * x[0, 0].item()))

    def work(n):
        results[n] = [forward(X[: 2 + (n + i) % 4] + n) for i in range(12)]

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for n in range(4):
        inputs = [Tensor(X[: 2 + (n + i) % 4] + n) for i in range(12)]
        assert_close(results[n], [*map(forward.__wrapped__, inputs)])


def test_checkpoint_saves_memory_and_changes_no_result(monkeypatch):
    def gradients(call):
        singa_lite.seed(0)
        hidden = lambda: (layer.Linear(512), layer.GELU(), layer.Dropout(0.1))  # noqa: E731
        blocks = [layer.Sequential(*hidden(), layer.Linear(16)) for _ in range(16)]

        @jit
        def step(h):
            for block in blocks:
                h = h + call(block, h)
            return autograd.grad((h * h).mean(), [block[0].W for block in blocks])

        x = Tensor(np.random.default_rng(0).standard_normal((1024, 16), np.float32))
        step(x)
        monkeypatch.setattr(Arena, "idle", [])
        tracemalloc.start()
        try:
            return step(x), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (want, plain), (got, less) = gradients(lambda f, h: f(h)), gradients(autograd.checkpoint)
    assert_close(got, want, 1e-5)
    assert less < plain / 2.5


def test_a_pure_function_tells_its_argument_from_the_same_tensor_in_its_closure():
    fixed, other = Tensor([1.0]), Tensor([5.0])
    function = jit(lambda x: x * 10 + fixed, pure=True)
    assert [function(x).item() for x in [fixed] * 4 + [other] * 4 + [fixed]] == [11] * 4 + [
        51
    ] * 4 + [11]


def test_a_pure_function_sees_plain_ints_in_shapes_that_vary():
    factors = {n: float(n * n) for n in range(9)}
    function = jit(lambda x: x.sum() * factors[x.shape[0]] * len(str(x.shape)), pure=True)
    assert [function(np.ones(n)).item() for n in range(9)] == [4 * n**3 for n in range(9)]
