"""What a compiled function keeps, and how it fares inside another or when it is interrupted."""

import gc
import pickle
import tracemalloc
import weakref
from functools import partial

import numpy as np
import pytest

from singa_lite import Parameter, Tensor, autograd, jit, layer, opt
from singa_lite.core.context import Interpreter, context, switched
from singa_lite.cpu.runtime import pool
from singa_lite.errors import EagerFallbackWarning
from singa_lite.ir import devices
from singa_lite.transforms.jit.run import Run
from tests.checks import assert_close

X = np.array([0.5, -1.0, 2.0], np.float32)


@jit
def doubled(x):
    """Twice x."""
    return 2 * x


def test_a_decorated_function_keeps_its_name_and_can_be_pickled():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_the_turns_of_a_loop_that_reads_values_share_their_plans(monkeypatch):
    made, make = [], devices.compile_graph
    monkeypatch.setattr(devices, "compile_graph", lambda *given: made.append(1) or make(*given))

    def orbit(x):
        return [(x := x.cos()).sum().item() for _ in range(300)]

    compiled, want = jit(orbit), orbit(Tensor(X))
    assert_close(compiled(X), want)
    assert len(made) == 1
    monkeypatch.setattr(Run, "_compile", None)
    assert_close(compiled(X), want)


def test_a_loop_that_reads_values_frees_its_earlier_turns():
    @jit
    def iterate(x):
        for _ in range(40):
            (x := x.cos()).sum().item()
        return tracemalloc.get_traced_memory()[0]

    x = Tensor(np.ones(2**18, np.float32))
    tracemalloc.start()
    try:
        assert iterate(x) < 15 * 2**20
    finally:
        tracemalloc.stop()


def test_a_value_that_was_freed_can_be_asked_for_again():
    def function(x):
        first = x.sin().cos()
        (later := first.exp()).sum().item()
        del first
        later.max().item()
        return x.sin().cos() + later

    compiled = jit(function)
    for x in X, -X, 2 * X:
        assert_close(compiled(x), function(Tensor(x)))


def test_models_that_are_gone_are_freed_and_those_in_use_settle():
    first_of = jit(lambda weight: weight[0] + 1)
    in_use = [Parameter(np.zeros(2**23, np.float32)) for _ in range(6)]
    for weight in in_use * 3:
        first_of(weight), first_of(weight)
    recording = first_of._recording
    for weight in in_use:
        first_of(weight)
    assert first_of._recording is recording
    gone = weakref.ref(in_use[0])
    in_use.clear()
    for _ in range(6):
        first_of(Parameter(np.zeros(2**23, np.float32)))
    del recording
    gc.collect()
    assert gone() is None


def test_later_backward_passes_through_a_pure_function_record_nothing_new():
    w = Parameter(X)
    shifted, counts = jit(lambda x: x + w, pure=True), []
    for _ in range(8):
        shifted(X).sum().backward()
        counts.append(shifted._recording.entries_made)
    assert counts[-1] == counts[2]
    assert_close(w.grad, np.full(3, 8.0))


def test_a_compiled_function_in_a_numpy_operator_sees_the_writes_before_it():
    scale = Tensor(1.0)
    scaled = jit(lambda x: x * scale)

    class Scale(autograd.Operator):
        def forward(self, x):
            return scaled(x).numpy()

    step = jit(lambda x: (scale.assign(scale + 1), Scale()(x))[1])
    assert_close([step(X) for _ in range(3)], [2 * X, 3 * X, 4 * X])


def test_a_hook_of_an_earlier_call_sees_the_writes_before_it():
    scale, w = Tensor(1.0), Parameter(X)

    @jit
    def forward(x):
        (h := x * w).register_hook(lambda gradient: gradient * scale)
        return h.sum()

    step = jit(lambda y: (scale.assign(scale + 1), autograd.grad(y, w)[0])[1])
    assert_close([step(forward(X)) for _ in range(3)], [2 * X, 3 * X, 4 * X])


def test_a_parameter_that_a_failed_call_made_trains_as_any_other():
    made, optimizer = [], opt.SGD(1.0)

    @jit
    def step(x):
        if not made:
            made.append(Parameter(2 * x))
            raise KeyError
        optimizer((made[0] * x).sum())

    with pytest.raises(KeyError):
        step(X)
    step(X), step(X)
    assert made[0].owner is None
    assert_close(made[0], 0 * X)


def test_a_step_is_whole_if_ctrl_c_comes_while_its_last_kernels_run(monkeypatch):
    w, losses, optimizer, run = Parameter(X), [], opt.SGD(0.25), pool.run

    @jit
    def step():
        losses.append((w * w).sum())
        optimizer(losses[-1])

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    w.grad = X
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool, "run", interrupted)
        step()
    assert w.grad is None
    assert_close([w, losses[0]], [X / 4, X @ X])


@pytest.mark.parametrize("block", [Run, switched])
def test_ctrl_c_on_the_edge_of_a_block_leaves_the_thread_as_it_was(block, monkeypatch):
    def interrupted(*error):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(block, "__exit__", interrupted)
        jit(autograd.no_grad(lambda x: x))(X)
    assert type(context.interpreter) is Interpreter and context.recording


def test_a_pure_function_follows_the_modes_of_its_layers():
    dropout = layer.Dropout(0.5)
    compiled = jit(lambda x: dropout(x) + 1, pure=True)
    for training in [True, True, True, False, False, False] * 2:
        dropout.train(training)
        assert (compiled(np.ones(64, np.float32)).numpy() != 2).all() == training


def test_a_backward_pass_that_a_function_returns_can_be_walked_afterwards():
    w = Parameter(X)
    pairs = jit(lambda x: autograd.backward((x * w).sin().sum()))
    for x in X, -X:
        assert_close([gradient for _, gradient in pairs(x)], [x * np.cos(x * X)])


def test_a_gradient_through_an_earlier_call_can_be_differentiated_by_its_seed():
    def second_derivative(wrap):
        w, v = Parameter(X), Parameter(2 * X)
        y = wrap(lambda: w.sin())()
        slope = wrap(lambda: autograd.grad(y, w, (v * v).cos(), create_graph=True)[0])()
        v.data = X
        return autograd.grad(slope.sum(), [w, v])

    assert_close(second_derivative(jit), second_derivative(lambda function: function))


def test_a_function_that_needs_a_new_plan_on_every_other_call_pauses():
    @jit
    def repeated(x, times):
        for _ in range(times):
            x = -x
        return x

    with pytest.warns(EagerFallbackWarning, match="repeated runs in eager mode"):
        for times in range(1, 72):
            assert_close([repeated(X, times), repeated(X, 1)], [(-1) ** times * X, -X])


def test_a_pure_function_puts_its_write_to_an_argument_on_the_tape():
    w = Parameter(X)
    add_to = jit(lambda y: y.__iadd__(w * w), pure=True)
    for _ in range(3):
        add_to(y := Tensor(X))
        assert_close([y, *autograd.grad(y.sum(), w)], [X + X * X, 2 * X])


def test_a_pure_function_may_ask_for_the_gradient_of_its_argument():
    @partial(jit, pure=True)
    def squares(x):
        x.requires_grad = True
        return (x * x).sum()

    for _ in range(3):
        squares(x := Tensor(X)).backward()
        assert_close(x.grad, 2 * X)


def test_a_failed_step_takes_back_a_write_that_went_on_the_tape():
    w, total = Parameter(X), Tensor(X)

    @jit
    def step():
        total.__iadd__(w * w)
        raise KeyError

    with pytest.raises(KeyError):
        step()
    assert not total.requires_grad
    assert_close(total, X)


def test_a_kept_result_does_not_keep_its_model_and_can_still_be_differentiated():
    def train():
        w, optimizer = Parameter(X), opt.Adam()
        step = jit(lambda: (optimizer(loss := (w * w).sum()), loss, shift + w.detach())[1:])
        return weakref.ref(w), [step() for _ in range(3)]

    shift = Parameter(X)
    weight, results = train()
    gc.collect()
    assert weight() is None
    assert_close(autograd.grad(results[-1][1].sum(), shift), [np.ones(3)])


def test_a_pure_function_follows_replaced_parameters_and_layers():
    net = layer.Sequential(layer.Linear(2), layer.Linear(2))
    compiled = jit(lambda x: net(x), pure=True)
    for step in range(12):
        if step == 4:
            net[0].W = Parameter(np.ones((3, 2), np.float32))
        if step == 8:
            net[1] = layer.Tanh()
        with autograd.no_grad():
            assert_close(compiled(X[None]), net(X[None]))
