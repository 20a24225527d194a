"""`scan`, `while_loop` and `cond` against the Python loops and branches that they stand for."""

import _thread
import threading
import warnings

import numpy as np
import pytest

import singa_lite
from singa_lite import Parameter, Tensor, jit, layer, opt
from singa_lite import autograd as ag
from singa_lite.errors import EagerFallbackWarning, ShapeError, StateError
from singa_lite.ir import devices
from tests.checks import assert_close

MODES = pytest.mark.parametrize("mode", [lambda f: f, jit], ids=["eager", "graph"])
pytestmark = pytest.mark.filterwarnings("error::singa_lite.errors.EagerFallbackWarning")


def floats(*shape, seed=0):
    return np.random.default_rng(seed + sum(shape)).normal(size=shape) / 2


def python_scan(f, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, xs[i])
    return carry, ag.stack(ys)


def python_cond(holds, then, otherwise, *operands):
    return then(*operands) if holds else otherwise(*operands)


def recurrent(scan, cond, h, xs, W):
    def step(h, x):
        h = ag.tanh(x @ W.T + h @ W + W[0])
        return h, h @ W + 1

    return scan(step, h, xs)


def backwards(scan, cond, h, xs, W):
    return scan(lambda h, x: (h * ag.sigmoid(x) + W[1], h), h, xs, reverse=True)


def swapping(scan, cond, h, xs, W):
    def step(carry, x):
        return {"a": carry["b"] * x, "b": carry["a"], "c": carry["c"]}, x.T

    carry, ys = scan(step, {"a": h, "b": h @ W, "c": W}, xs)
    return carry["a"] + carry["b"] @ carry["c"], ys


def nested(scan, cond, h, xs, W):
    return scan(lambda h, x: scan(lambda g, row: (ag.sin(g @ W + row), g[0]), h, x), h, xs)


def branching(scan, cond, h, xs, W):
    def step(h, x):
        h = cond(x.sum() > 0, lambda h: ag.tanh(h @ W), lambda h: h * x, h)
        return h, ag.cumsum(h, 1)

    return scan(step, h, xs)


def looking_up(scan, cond, h, xs, W):
    return scan(lambda h, x: (ag.tanh(h + W[x.argmax(1)]) * x, h.sum(0)), h, xs)


def learning(scan, cond, h, xs, W):
    def step(w, x):
        (gradient,) = ag.grad(ag.tanh(x @ w * h).sum(), w, create_graph=True)
        return w - 0.1 * gradient, gradient

    return scan(step, W, xs)


def attending(scan, cond, h, xs, W):
    def step(h, x):
        q, k = (t.reshape(1, 1, *t.shape) for t in (h @ W, x))
        return ag.Attention(is_causal=True)(q, k, k * q).reshape(h.shape), h

    return scan(step, h, xs)


PROGRAMS = [recurrent, backwards, swapping, nested, branching, looking_up, learning, attending]


def inputs(length=5, batch=2):
    arrays = floats(batch, 3), floats(length, batch, 3), floats(3, 3)
    return [Tensor(x, requires_grad=True) for x in arrays]


def with_gradients(program, scan=ag.scan, cond=ag.cond):
    def run(*xs):
        carry, ys = program(scan, cond, *xs)
        return carry, ys, *ag.grad(ag.sin(carry).sum() + (ys * ys).sum(), xs)

    return run


@pytest.fixture
def plans(monkeypatch):
    made, compiler = [], devices._COMPILERS[np.ndarray]
    monkeypatch.setitem(
        devices._COMPILERS, np.ndarray, lambda *given: made.append(compiler(*given)) or made[-1]
    )
    return made


class TestScan:
    @MODES
    @pytest.mark.parametrize("program", PROGRAMS)
    def test_values_and_gradients_are_those_of_a_python_loop(self, program, mode):
        run, reference = with_gradients(program), with_gradients(program, python_scan, python_cond)
        run = mode(run)
        for sizes in (5, 2), (4, 2), (7, 2):
            assert_close(run(*inputs(*sizes)), reference(*inputs(*sizes)))

    @pytest.mark.parametrize("program", [recurrent, nested, branching])
    def test_second_derivatives_match_finite_differences(self, program):
        assert ag.gradcheck(lambda *xs: program(ag.scan, ag.cond, *xs), inputs(), order=2)

    @pytest.mark.parametrize("program", [recurrent, branching])
    def test_the_interpreter_runs_it_too(self, program, monkeypatch):
        want = with_gradients(program)(*inputs())
        monkeypatch.delitem(devices._COMPILERS, np.ndarray)
        assert_close(jit(with_gradients(program))(*inputs()), want)

    @MODES
    @pytest.mark.parametrize("length", [0, 1, 700])
    def test_a_length_without_sequences(self, mode, length):
        count = mode(lambda n: ag.scan(lambda n, _: (n + 1, n), n, length=length))
        last, seen = count(Tensor(0))
        assert (last.item(), seen.tolist()) == (length, list(range(length)))

    @MODES
    def test_python_state_never_goes_stale(self, mode):
        settings = {}

        def total(xs):
            return ag.scan(lambda s, x: (s + settings["f"](x) * settings["k"], None), 0.0, xs)[0]

        run, xs = mode(total), Tensor([0.5, -1.0, 2.0])
        for settings["f"], settings["k"] in (ag.relu, 1), (ag.relu, 2), (ag.relu, 3.5), (ag.exp, 1):
            assert_close(run(xs), settings["f"](xs).sum() * settings["k"])

    @MODES
    def test_layers_train_draw_and_keep_statistics_as_in_a_python_loop(self, mode):
        def trained(scan, mode):
            singa_lite.seed(0)
            net = layer.Sequential(layer.Linear(3), layer.BatchNorm1d(), layer.Dropout(0.5))
            optimizer = opt.SGD(0.1)

            @mode
            def step(h, xs):
                h, ys = scan(lambda h, x: (ag.tanh(y := net(h + x)), y), h, xs)
                optimizer((h * h).sum())
                return ys

            h, xs = (Tensor(x, np.float32) for x in (floats(8, 3), floats(4, 8, 3)))
            return [step(h, xs) for _ in range(3)], list(net.get_states().values())

        (ys, states), (wanted_ys, wanted_states) = (
            trained(ag.scan, mode),
            trained(python_scan, mode),
        )
        assert_close([*ys, *states], [*wanted_ys, *wanted_states])
        assert len({(y.numpy() == 0).tobytes() for y in ys[0]}) == 4

    @MODES
    def test_a_carry_that_needs_no_gradient_may_be_written_in_place(self, mode):
        def remember(carry, i):
            carry["seen"][i] = 1.0
            carry["total"] = carry["total"] + w * carry["seen"].sum()
            return carry, None

        w = Parameter(2.0)
        run = mode(lambda ids: ag.scan(remember, {"seen": np.zeros(4, "f"), "total": 0.0}, ids)[0])
        result = run(Tensor([2, 0, 2]))
        assert result["seen"].tolist() == [1, 0, 1, 0] and result["total"].item() == 10
        assert ag.grad(result["total"], w)[0].item() == 5

    @MODES
    def test_a_failed_step_changes_nothing(self, mode):
        table, calls, optimizer = Parameter(floats(4, 3)), Tensor(0), opt.SGD(0.1)

        def add_row(total, i):
            calls.assign(calls + 1)
            return total + table[i], None

        @mode
        def step(ids):
            optimizer(ag.scan(add_row, np.zeros(3), ids)[0].sum())

        step(Tensor([0, 1, 2]))
        before = table.numpy()
        with pytest.raises(IndexError, match="got 9"):
            step(Tensor([0, 9, 2]))
        assert calls.item() == 3 and np.array_equal(table.numpy(), before)

    @MODES
    def test_a_body_that_reads_values_runs_in_python(self, mode):
        def step(total, x):
            return (total + x if x > 0 else total), total

        with pytest.warns(EagerFallbackWarning, match="reads the value") as caught:
            total, seen = mode(lambda xs: ag.scan(step, 0.0, xs))(Tensor([1.0, -2.0, 3.0]))
        assert (total.item(), seen.tolist()) == (4, [0, 1, 1])
        assert caught[0].lineno == step.__code__.co_firstlineno + 1

    def test_mistakes_are_named(self):
        xs, kept = Tensor(floats(3, 2)), []
        with pytest.raises(ShapeError, match=r"keep its shape, but \(2,\) became \(\)"):
            ag.scan(lambda h, x: (h.sum(), None), xs[0], xs)
        with pytest.raises(ShapeError, match="one length"):
            ag.scan(lambda h, x: (h, None), xs[0], (xs, xs.T))
        with pytest.raises(ValueError, match="returns a pair"):
            ag.scan(lambda h, x: h + x, xs[0], xs)
        ag.scan(lambda h, x: (h, kept.append(h + x)), xs[0], xs)
        with pytest.raises(StateError, match="inside the body"):
            kept[0].numpy()


class TestRecurrentLayers:
    @staticmethod
    def gradients(mode, batch=2, hidden=4):
        singa_lite.seed(0)
        net = layer.LSTM(3, hidden)
        run = mode(lambda x: ag.grad(net(x)[0].sum(), [*net.get_params().values()]))
        return lambda length: run(Tensor(floats(length, batch, 3), np.float32))

    @MODES
    def test_a_new_length_needs_no_new_loop(self, mode, plans):
        run = self.gradients(mode)
        run(5), run(6)
        plans.clear()
        run(7), run(300)
        assert not plans

    def test_the_plan_does_not_grow_with_the_length(self, plans):
        self.gradients(jit)(2000)
        labels = [step.label for step in plans[-1].steps]
        assert len(labels) < 60 and not [label for label in labels if "NumPy" in label]

    def test_the_bits_do_not_depend_on_the_threads(self):
        found, threads = [], singa_lite.get_num_threads()
        try:
            for count in 1, 3:
                singa_lite.set_num_threads(count)
                found.append([g.numpy().tobytes() for g in self.gradients(jit, 32, 128)(9)])
        finally:
            singa_lite.set_num_threads(threads)
        assert found[0] == found[1]


def square_root(a):
    return ag.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a * 0 + 1)


class TestWhileLoop:
    @MODES
    def test_it_takes_as_many_steps_as_the_data_asks(self, mode):
        def collatz(state):
            n, steps = state
            return ag.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        run = mode(lambda n: ag.while_loop(lambda state: state[0] != 1, collatz, (n, 0))[1])
        assert [run(Tensor(n)).item() for n in (1, 6, 27)] == [0, 8, 111]

    @MODES
    def test_gradient(self, mode):
        run = mode(lambda a: (root := square_root(a), *ag.grad(root, a)))
        for a in 2.0, 9.0, 1e4, 50.0:
            root, slope = run(Tensor(np.float64(a), requires_grad=True))
            assert np.allclose([root.item(), slope.item()], [a**0.5, 0.5 * a**-0.5])

    @MODES
    def test_inside_a_scan(self, mode):
        run = mode(lambda xs: ag.scan(lambda a, x: (square_root(a + x), a), np.float64(0), xs)[0])
        assert np.isclose(run(Tensor(np.array([4.0, 7.0, 13.0]))).item(), 4)

    def test_ctrl_c_stops_it_and_changes_nothing(self):
        calls = Tensor(0)

        @jit
        def count_to(limit):
            calls.assign(calls + 1)
            return ag.while_loop(lambda n: n < limit, lambda n: n + 1, 0)

        assert count_to(Tensor(3)).item() == 3
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, _thread.interrupt_main).start()
            count_to(Tensor(2**62))
        assert calls.item() == 1


class TestCond:
    def test_one_plan_takes_either_branch(self, plans):
        def step(holds, x):
            y = ag.cond(holds, lambda x: ag.sqrt(x), lambda x: x * x, x)
            return y, *ag.grad(y, x)

        run = jit(step)
        for x, wanted in [(4.0, [2, 0.25]), (-3.0, [9, -6])] * 2:
            results = run(Tensor(x > 0), Tensor(x, requires_grad=True))
            assert [y.item() for y in results] == wanted
        assert len(plans) == 1

    @MODES
    def test_only_the_chosen_branch_checks_and_draws(self, mode):
        table = Tensor([1.0, 2.0])
        run = mode(lambda i: ag.cond(i < 2, lambda: ag.dropout(table)[i], lambda: -1.0))
        singa_lite.seed(0)
        wanted = [ag.dropout(table)[1].item() for _ in range(8)]
        singa_lite.seed(0)
        found = [run(Tensor(i)).item() for i in (1, 5) * 8]
        assert found[::2] == wanted and set(found[1::2]) == {-1}

    @MODES
    def test_a_weight_of_the_other_branch_gets_no_gradient(self, mode):
        a, b = Parameter(1.0), Parameter(2.0)
        mode(lambda holds: ag.cond(holds, lambda: a * 3, lambda: b * 4).backward())(Tensor(True))
        assert (a.grad.item(), b.grad) == (3, None)

    @MODES
    def test_branches_may_differ_in_shape(self, mode):
        run = mode(lambda holds, x: ag.cond(holds, lambda: x, lambda: x[:1]))
        with warnings.catch_warnings(action="error"):
            assert [run(Tensor(b), Tensor([1, 2])).tolist() for b in (True, False)] == [[1, 2], [1]]
