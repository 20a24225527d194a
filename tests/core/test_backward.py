"""Where the engine goes beyond PyTorch's rules: users' operators, writes, memory and depth."""

import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from singa_lite import Parameter, Tensor, autograd
from singa_lite.autograd import Operator
from singa_lite.errors import GradientError
from tests.checks import assert_close


def leaf(*values):
    return Tensor(np.float64(values), requires_grad=True)


class Hypot(Operator):
    def forward(self, a, b):
        return np.hypot(a, b)

    def backward(self, dy, y, a, b):
        return dy * a / y, dy * b / y


class Sort(Operator):
    """The sorted values, their ranks as floats, and the order, which only backward sees."""

    non_differentiable = (1,)
    saved_outputs = 1

    def forward(self, x):
        return np.sort(x), np.argsort(np.argsort(x)).astype(x.dtype), np.argsort(x)

    def backward(self, dy, y, x):
        return dy[0][np.argsort(y[2].numpy())]


class Powers(Operator):
    def __init__(self):
        self.received = []

    def forward(self, x):
        return x**2, x**3

    def backward(self, dy, y, x):
        self.received.append([None if g is None else g.item() for g in dy])
        return sum(g * n * x ** (n - 1) for n, g in zip((2, 3), dy) if g is not None)


class Cube(Operator):
    def forward(self, x):
        return x**3


class CubeOnce(Cube):
    @autograd.once_differentiable
    def backward(self, dy, y, x):
        return dy * 3 * x * x


class CubeInNumpy(Cube):
    def backward(self, dy, y, x):
        return dy.numpy() * 3 * x.numpy() ** 2


class CubeHalfInNumpy(Cube):
    def backward(self, dy, y, x):
        return dy * x * Tensor(3 * np.asarray(x))


class TestUsersOperators:
    def test_numpy_forward_has_gradients_of_any_order_and_broadcasts(self):
        assert autograd.gradcheck(Hypot(), [leaf(1, 2, 3), leaf(4)], order=3)

    def test_tensors_by_keyword_get_gradients(self):
        a, b = leaf(3), leaf(4)
        Hypot()(b=b, a=a).backward()
        assert (a.grad.item(), b.grad.item()) == (0.6, 0.8)

    def test_saved_and_non_differentiable_outputs(self):
        x = leaf(30, 10, 20)
        values, ranks = Sort()(x)
        assert ranks.tolist() == [2, 0, 1] and not ranks.requires_grad and ranks.creator is None
        (values * [1, 2, 3] + ranks).sum().backward()
        assert x.grad.tolist() == [3, 1, 2]

    def test_backward_runs_once_with_all_gradients(self):
        op, x = Powers(), leaf(2)
        square, cube = op(x)
        (5 * square + 7 * cube).backward()
        assert op.received == [[5, 7]] and x.grad.item() == 5 * 4 + 7 * 12

    @pytest.mark.parametrize(("materializes", "missing"), [(True, 0), (False, None)])
    def test_an_unused_outputs_gradient(self, materializes, missing):
        op = Powers()
        op.materializes_gradients = materializes
        op(leaf(2))[1].backward()
        assert op.received == [[missing, 1]]

    def test_nothing_is_recorded_or_kept_when_no_input_needs_a_gradient(self):
        for x, context in (
            (Tensor([3.0]), autograd.enable_grad()),
            (leaf(3) * 1, autograd.no_grad()),
        ):
            kept = weakref.ref(x.held)
            with context:
                y = Hypot()(x, x)
            x.array = x.numpy()
            assert y.creator is None and not y.requires_grad and kept() is None

    def test_forward_is_one_node_even_if_it_uses_operators(self):
        w = leaf(2)

        class Scale(Operator):
            def forward(self, x):
                y = w * x
                self.recorded = y.requires_grad
                return y

        assert (op := Scale())(leaf(3)).item() == 6 and not op.recorded

    def test_forward_cannot_damage_its_input_nor_change_its_output_later(self):
        class Vandal(Operator):
            def forward(self, x):
                x += 1

        class Reuser(Operator):
            buffer = np.zeros(1)

            def forward(self, x):
                self.buffer[:] = x
                return self.buffer

        with pytest.raises(ValueError, match="read-only"):
            Vandal()(leaf(1))
        assert [y.item() for y in (Reuser()(leaf(1)), Reuser()(leaf(2)))] == [1, 2]

    def test_a_backward_that_writes_in_place_changes_no_other_gradient(self):
        class Double(Operator):
            def forward(self, x):
                return 2 * x

            def backward(self, dy, y, x):
                with autograd.no_grad():
                    dy *= 2
                return dy

        for create_graph in False, True:
            a, b = leaf(1), leaf(1)
            gradients = autograd.grad(a * 1 + Double()(b), [a, b], create_graph=create_graph)
            assert [g.item() for g in gradients] == [1, 2]

    @pytest.mark.parametrize(
        ("members", "message"),
        [
            ({"backward": Operator.backward}, "defines no backward"),
            ({"backward": lambda self, dy, y, a, b: dy}, "each of its 2 inputs"),
            ({"backward": lambda self, dy, y, a, b: (dy[:2], dy)}, r"shape \(2,\) for an input"),
            ({"keeps": ("a", "b")}, "does not list in `keeps`"),
        ],
    )
    def test_mistakes_are_named(self, members, message):
        with pytest.raises(GradientError, match=message):
            type("Faulty", (Hypot,), members)()(leaf(1, 2, 3), leaf(4, 5, 6)).sum().backward()

    @pytest.mark.parametrize("op", [CubeOnce(), CubeInNumpy(), CubeHalfInNumpy()], ids=repr)
    @pytest.mark.parametrize("outer", [lambda y: y, lambda y: y * y], ids=["constant", "varying"])
    def test_a_second_derivative_raises_and_never_drops_its_term(self, op, outer):
        x, other = leaf(2), leaf(1)
        (first,) = autograd.grad(outer(op(x)) + x * x * other, x, create_graph=True)
        assert first.item() == autograd.grad(outer(x**3) + x * x, x)[0].item()
        assert autograd.grad(first, other, retain_graph=True)[0].item() == 4
        with pytest.raises(GradientError, match="differentiable only once"):
            autograd.grad(first, x, retain_graph=True)
        with pytest.raises(GradientError, match="differentiable only once"):
            first.backward()


class TestWrites:
    @pytest.mark.parametrize(
        "write",
        [
            lambda x, c: (x * 1).assign(2),
            lambda x, c: x.__setitem__(0, 5),
            lambda x, c: x[:1].__iadd__(1),
            lambda x, c: c.assign(x),
            lambda x, c: x.reshape(1, 2).T.__imul__(c[0]),
        ],
    )
    def test_a_write_that_would_lose_a_gradient_is_refused(self, write):
        x, constant = leaf(1, 2), Tensor([3.0, 4.0])
        with pytest.raises(GradientError, match="in-place"):
            write(x, constant)
        assert (x.tolist(), constant.tolist()) == ([1, 2], [3, 4])

    def test_values_overwritten_after_they_were_saved_give_the_right_gradient(self):
        source = np.array([3.0, 4.0])
        x, constant = leaf(1, 2), Tensor(source)
        y = (x * constant * source * x).exp().log()
        source[:], constant[0], x.data, y.data = 0, 9, [7.0, 7.0], [0.0, 0.0]
        y.sum().backward()
        assert_close(x.grad, np.array([18, 64]))

    def test_gradients_share_nothing(self):
        a, b = leaf(1), leaf(1)
        a.register_hook(lambda g: g.__imul__(10))
        seed = Tensor([1.0], np.float64)
        ((a + b) + a).backward(seed)
        b.grad += 1
        assert (a.grad.item(), b.grad.item(), seed.item()) == (20, 2, 1)

    def test_singas_loop_may_update_each_parameter_as_it_is_yielded(self):
        a, b = Parameter([2.0]), Parameter([3.0])
        for parameter, gradient in autograd.backward((a * a) * b * b):
            parameter.data = parameter - gradient
        assert (a.item(), b.item(), a.grad) == (2 - 36, 3 - 24, None)


def test_saved_values_are_freed_as_backward_passes_them():
    early = leaf(1).exp()
    late = (early * 2).exp()
    saved, freed = weakref.ref(late.held), []
    early.register_hook(lambda g: freed.append(saved() is None))
    loss = late + 1
    del late
    assert saved() is not None
    loss.backward()
    assert freed == [True]


def test_a_leaf_that_is_frozen_before_backward_gets_no_gradient():
    a, b = leaf(2), leaf(3)
    y = a * b
    a.requires_grad = False
    y.backward()
    assert a.grad is None and b.grad.item() == 2


def test_no_grad_holds_for_its_own_thread_only():
    seen = []
    with autograd.no_grad():
        thread = threading.Thread(target=lambda: seen.append((leaf(1) * 2).requires_grad))
        thread.start()
        thread.join()
        assert not (leaf(1) * 2).requires_grad
    assert seen == [True]


LONG_CHAINS = """
import sys, threading
from singa_lite import Tensor

def main():
    x = y = Tensor([1.0], requires_grad=True)
    for _ in range(20_000):
        y = (y + 1).reshape(1, 1).T[0] * 1
    y.backward()
    print(y.item(), x.grad.item())
    for view in Tensor.detach, lambda y: y.reshape(1), lambda y: y[:], lambda y: y.T:
        y = x
        for _ in range(8_000):
            y = view(y)
    del y

threading.stack_size(2**19)  # Small enough that freeing any one of the chains by recursion crashes.
threading.Thread(target=main).start()
"""


def test_a_hundred_thousand_operators_neither_overflow_the_stack_nor_crash_when_freed():
    command = [sys.executable, "-c", LONG_CHAINS]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout, result.stderr) == (0, "20001.0 1.0\n", "")
