"""The backward pass and its hooks. Each test also runs on PyTorch, which sets the rules."""

from types import SimpleNamespace

import numpy as np
import pytest

from singa_lite import Tensor, autograd


@pytest.fixture(params=["singa_lite", "torch"])
def lib(request):
    if request.param == "singa_lite":
        return SimpleNamespace(
            tensor=Tensor,
            leaf=lambda *values: Tensor(np.float32(values), requires_grad=True),
            creator=lambda y: y.creator,
            halves=lambda x: x.split(2, axis=0),
            autograd=autograd,
            no_grad=autograd.no_grad,
            is_grad_enabled=autograd.is_grad_enabled,
            undefined=autograd.undefined_grad,
            delayed=autograd.delayed_error,
        )
    torch = pytest.importorskip("torch")
    return SimpleNamespace(
        tensor=torch.tensor,
        leaf=lambda *values: torch.tensor(np.float32(values), requires_grad=True),
        creator=lambda y: y.grad_fn,
        halves=lambda x: x.chunk(2),
        autograd=torch.autograd,
        no_grad=torch.no_grad,
        is_grad_enabled=torch.is_grad_enabled,
        undefined=lambda x: torch._C._functions.UndefinedGrad()(x),
        delayed=lambda x, message: torch._C._functions.DelayedError(message, 1)(x),
    )


def plain(gradients):
    if isinstance(gradients, tuple | list):
        return [plain(g) for g in gradients]
    return None if gradients is None else gradients.item()


def noting(events, name):
    return lambda *arguments: events.append(name)


class TestTensorHooks:
    def test_runs_once_on_the_sum_and_before_accumulation(self, lib):
        x, seen = lib.leaf(1), []
        x.register_hook(lambda g: seen.append(plain(g)))
        for _ in range(2):
            (x * 2 + x * 3).backward()
        assert seen == [5, 5] and plain(x.grad) == 10

    def test_chain_in_order_and_none_keeps_the_gradient(self, lib):
        x = lib.leaf(1)
        y = x * 3
        for hook in lambda g: g + 1, lambda g: None, lambda g: g * 10:
            y.register_hook(hook)
        y.backward()
        assert plain(x.grad) == 60

    @pytest.mark.parametrize(
        ("value", "error"),
        [
            (np.float32(1), RuntimeError),
            (np.float32([[1, 1]]), RuntimeError),
            (np.float64([1, 1]), RuntimeError),
            (None, TypeError),
        ],
    )
    def test_a_replacement_is_checked(self, lib, value, error):
        def culprit(gradient):
            return 1.0 if value is None else lib.tensor(value)

        x = lib.leaf(1, 2)
        x.register_hook(culprit)
        with pytest.raises(error, match="culprit" if error is RuntimeError else "float"):
            x.sum().backward()

    def test_needs_a_tensor_with_a_gradient(self, lib):
        with pytest.raises(RuntimeError):
            lib.tensor([1.0]).register_hook(print)

    def test_removal_and_addition_during_a_pass(self, lib):
        x, events = lib.leaf(1), []
        y = x * 2

        def first(gradient):
            for handle in later, upstream, upstream:
                handle.remove()
            y.register_hook(noting(events, "added"))

        own = y.register_hook(first)
        later = y.register_hook(noting(events, "later"))
        upstream = x.register_hook(noting(events, "upstream"))
        y.backward(retain_graph=True)
        assert events == ["later"]
        own.remove()
        y.backward()
        assert events == ["later", "added"]

    def test_an_absent_gradient_arrives_as_none_and_cannot_be_replaced(self, lib):
        used, unused = lib.halves(lib.leaf(1, 2))
        seen = []
        unused.register_hook(seen.append)
        used.backward(retain_graph=True)
        assert seen == [None]
        unused.register_hook(lambda g: lib.tensor([1.0]))
        with pytest.raises(RuntimeError):
            used.backward()

    def test_an_exception_keeps_its_type_and_earlier_gradients_stay(self, lib):
        a, b = lib.leaf(1), lib.leaf(1)
        inner = a * 2
        inner.register_hook(lambda g: {}["key"])
        with pytest.raises(KeyError):
            (inner * b).backward()
        assert plain([a.grad, b.grad]) == [None, 2] and lib.is_grad_enabled()


class TestNodeHooks:
    def test_pre_and_post_hooks_chain_and_replace(self, lib):
        a, b, seen = lib.leaf(2), lib.leaf(3), []
        node = lib.creator(y := a * b)
        node.register_prehook(lambda dys: (dys[0] + 1,))
        node.register_prehook(lambda dys: seen.append(plain(dys)))
        node.register_hook(lambda dxs, dys: (dxs[0] * 10, None))
        node.register_hook(lambda dxs, dys: seen.append(plain([dxs, dys])))
        y.backward()
        assert seen == [[2], [[60, None], [2]]] and plain([a.grad, b.grad]) == [60, None]

    def test_absent_gradients_are_none(self, lib):
        used, _ = lib.halves(lib.leaf(1, 2))
        y, seen = used * lib.tensor([3.0]), []
        lib.creator(y).register_hook(lambda dxs, dys: seen.append(plain(dxs)))
        lib.creator(used).register_prehook(lambda dys: seen.append(plain(dys)))
        y.backward()
        assert seen == [[3, None], [3, None]]

    def test_a_pre_hook_can_stop_the_gradient(self, lib):
        y = (x := lib.leaf(1)) * 2
        lib.creator(y).register_prehook(lambda dys: (None,))
        y.backward()
        assert x.grad is None

    @pytest.mark.parametrize(
        ("hook", "error"),
        [
            (lambda dxs, dys: dxs[0], TypeError),
            (lambda dxs, dys: dxs[:1], RuntimeError),
            (lambda dxs, dys: (dxs[0].sum(), None), RuntimeError),
            (lambda dxs, dys: (dxs[0], dxs[0]), RuntimeError),
        ],
        ids=["bare tensor", "length", "shape", "revived"],
    )
    def test_results_are_checked(self, lib, hook, error):
        y = lib.leaf(1, 2) * lib.tensor([3.0, 4.0])
        lib.creator(y).register_hook(hook)
        with pytest.raises(error):
            y.sum().backward()

    def test_order_at_an_inner_node_and_at_a_leaf(self, lib):
        x, events = lib.leaf(1), []
        y = x * 2
        x.register_post_accumulate_grad_hook(lambda t: events.append(("done", plain(t.grad))))
        x.register_hook(lambda g: events.append(("leaf", plain(x.grad))))
        lib.creator(y).register_hook(noting(events, "post"))
        lib.creator(y).register_prehook(lambda dys: events.append(("pre", plain(y.grad))))
        y.retain_grad()
        y.retain_grad()
        y.register_hook(lambda g: events.append("tensor") or g * 5)
        y.backward()
        assert events == ["tensor", ("pre", 5), "post", ("leaf", None), ("done", 10)]

    def test_grad_runs_the_targets_own_hooks_and_nothing_behind(self, lib):
        x, events = lib.leaf(1), []
        y = x * 2
        y.register_hook(lambda g: g * 5)
        lib.creator(y).register_prehook(noting(events, "pre"))
        lib.creator(y).register_hook(noting(events, "post"))
        x.register_hook(noting(events, "upstream"))
        assert plain(lib.autograd.grad(y * 3, y)) == [15] and not events and x.grad is None


class TestPostAccumulateHooks:
    def test_may_update_the_leaf_and_clear_its_gradient(self, lib):
        def descend(leaf):
            assert not lib.is_grad_enabled()
            leaf -= leaf.grad
            leaf.grad = None
            return leaf

        x = lib.leaf(1)
        x.register_post_accumulate_grad_hook(descend)
        (x * x + x).backward()
        assert plain([x, x.grad]) == [-2, None]

    def test_only_on_leaves_and_with_no_result(self, lib):
        x = lib.leaf(1)
        with pytest.raises(RuntimeError):
            (x * 2).register_post_accumulate_grad_hook(print)
        x.register_post_accumulate_grad_hook(lambda leaf: leaf + 1)
        with pytest.raises(RuntimeError):
            x.backward()

    def test_runs_for_an_absent_gradient_but_not_under_grad(self, lib):
        x, seen = lib.leaf(1), []
        x.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad))
        lib.autograd.grad(x * 2, x)
        lib.undefined(x).backward()
        assert seen == [None]


class TestNoGradientAndErrors:
    def test_no_gradient_is_not_zeros(self, lib):
        x, seen = lib.leaf(3), []
        y = x * 2
        y.register_hook(seen.append)
        stopped = lib.undefined(y)
        stopped.backward(retain_graph=True)
        assert plain(stopped) == 6 and seen == [None] and x.grad is None
        with pytest.raises(RuntimeError, match="allow_unused"):
            lib.autograd.grad(stopped, x, retain_graph=True)
        assert lib.autograd.grad(stopped, x, retain_graph=True, allow_unused=True) == (None,)
        (stopped + x * 5).backward()
        assert plain(x.grad) == 5

    def test_a_delayed_error_raises_only_where_its_path_is_needed(self, lib):
        a, b, events = lib.leaf(2), lib.leaf(3), []
        delayed = lib.delayed(a, "not this way")
        assert plain(lib.autograd.grad(delayed * b, b)) == [2]
        delayed.register_hook(noting(events, "downstream"))
        with pytest.raises(RuntimeError, match="not this way"):
            (delayed * b).backward()
        assert events == ["downstream"]
        assert not lib.delayed(lib.tensor([1.0]), "never").requires_grad


class TestRoots:
    def test_roots_may_repeat_be_leaves_or_feed_each_other(self, lib):
        x, seen = lib.leaf(1), []
        y = x * 2
        y.register_hook(lambda g: seen.append(plain(g)))
        seeds = [lib.tensor([10.0]), None, lib.tensor(np.float64([100])), lib.tensor([1000.0])]
        lib.autograd.backward([y, y, y * 3, x], seeds)
        assert seen == [311] and plain(x.grad) == 1622 and x.grad.dtype == x.dtype

    def test_seeds_and_roots_are_checked(self, lib):
        x = lib.leaf(1, 2)
        with pytest.raises(RuntimeError):
            (x * 2).backward()
        with pytest.raises((RuntimeError, ValueError), match="shape"):
            (x * 2).backward(lib.tensor([1.0]))
        with pytest.raises(RuntimeError):
            lib.autograd.backward([x.sum(), lib.tensor(1.0)])
        assert x.grad is None

    def test_a_second_pass_needs_retain_graph(self, lib):
        y = (x := lib.leaf(3)) * x
        y.backward(retain_graph=True)
        y.backward()
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            y.backward()
        assert plain(x.grad) == 12

    def test_gradients_of_any_order(self, lib):
        x, values = lib.leaf(2), []
        y = x**5
        for _ in range(5):
            (y,) = lib.autograd.grad(y, x, create_graph=True)
            values.append(plain(y))
        assert values == [80, 160, 240, 240, 120] and x.grad is None

    def test_an_in_place_write_to_a_leaf_needs_no_grad(self, lib):
        x = lib.leaf(1)
        with pytest.raises(RuntimeError, match="in-place"):
            x += 1
        with lib.no_grad():
            x += 1
        assert plain(x) == 2 and x.requires_grad
