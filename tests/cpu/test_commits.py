"""Scatters into state happen in place, and a failed run still changes nothing."""

from types import SimpleNamespace

import numpy as np
import pytest

from singa_lite import backend, dtypes
from singa_lite.backend import Span, Spec, spec_of
from singa_lite.cpu.plan import compile_plan
from singa_lite.ir.trace import Trace
from singa_lite.ir.value import Graph
from tests import draws

rng = draws.generator()


def stateful(function, arguments, state):
    """A plan of `function(*arguments, *state)`, which gives (outputs, new state); and its cells."""
    trace = Trace()
    inputs = [trace.input(spec_of(x)) for x in (*arguments, *state)]
    outputs, new = function(*inputs)
    graph = Graph(inputs, outputs, dict(zip(inputs[len(arguments) :], new)), [*trace.effects])
    plan = compile_plan(graph, [*arguments, *state], len(state), False)
    return plan, [SimpleNamespace(held=x.copy(), lent=False) for x in state]


def labels(plan):
    return [step.label for step in plan.steps]


def put(cache, at, rows):
    return backend.scatter(cache, at, rows, axis=1, add=False)


def write_twice_then_read(at, rows, wanted, cache):
    cache = put(put(cache, at, rows), at + 1, rows + rows)
    return [backend.take(cache, wanted, axis=1)], [cache]


def example(dtype=np.float32):
    rows, cache = (rng.integers(9, size=(3, n, 17)).astype(dtype) for n in (2, 40))
    return [np.array([4, 5]), rows, np.arange(3, 8)], cache


@pytest.mark.parametrize("dtype", [np.float32, np.int8, dtypes.bfloat16], ids=str)
def test_a_cache_is_written_without_a_copy(dtype):
    arguments, cache = example(dtype)
    plan, (cell,) = stateful(write_twice_then_read, arguments, [cache])
    assert "clone" not in labels(plan)
    assert plan._fixed.instance.arena_bytes < cache.nbytes
    for start in 4, 0, 37:
        arguments[0] = np.array([start, start + 1])
        (want,), (cache,) = write_twice_then_read(*arguments, cache)
        np.testing.assert_array_equal(plan.run(arguments, [cell])[0], want)
        np.testing.assert_array_equal(cell.held, cache)


@pytest.mark.parametrize(
    ("at", "wanted"), [([4, 40], 0), ([4, 39], 0), ([4, 4], 40)], ids=["first", "second", "later"]
)
def test_a_failed_run_leaves_the_cache_alone(at, wanted):
    arguments, cache = example()
    plan, (cell,) = stateful(write_twice_then_read, arguments, [cache])
    with pytest.raises(IndexError):
        plan.run([np.array(at), arguments[1], np.full(5, wanted)], [cell])
    np.testing.assert_array_equal(cell.held, cache)


def test_an_interrupt_leaves_the_cache_alone():
    def interrupt(x):
        raise KeyboardInterrupt

    def step(at, rows, cache):
        cache = put(cache, at, rows)
        return cache.trace.host_call(interrupt, [cache], [Spec((), dtypes.float32)], 0), [cache]

    arguments, cache = example()
    plan, (cell,) = stateful(step, arguments[:2], [cache])
    with pytest.raises(KeyboardInterrupt):
        plan.run(arguments[:2], [cell])
    np.testing.assert_array_equal(cell.held, cache)


@pytest.mark.parametrize(
    "step",
    [
        lambda at, rows, a, b: ([put(a, at, rows) - a], [put(a, at, rows), b]),
        lambda at, rows, a, b: ([put(a, at, rows)], [put(a, at, rows), b]),
        lambda at, rows, a, b: ([a], [put(a, at, rows), a]),
        lambda at, rows, a, b: ([], [put(b, at, rows), put(a, at, rows)]),
        lambda at, rows, a, b: ([], [put(a, at, rows), put(a, at, rows)]),
        lambda at, rows, a, b: ([], [put(put(a, at, rows), at + 1, rows), put(a, at, rows)]),
        lambda at, rows, a, b: ([], [put(a, at + 1, backend.take(a, at, axis=1)), b]),
        lambda at, rows, a, b: (
            [],
            [put(a, at, backend.slice(a, region=(Span(0, 3), Span(3, 2), Span(0, 17)))), b],
        ),
    ],
)
def test_whatever_else_needs_the_old_contents_gets_them(step):
    (at, rows, _), a = example()
    state = [a, example()[1]]
    plan, cells = stateful(step, [at, rows], state)
    want, new = step(at, rows, *state)
    got = plan.run([at, rows], cells)
    kept = [y.copy() for y in got]
    np.testing.assert_equal([got, [cell.held for cell in cells]], [want, new])
    plan.run([at + 9, rows], cells)
    np.testing.assert_equal(got, kept)


def test_host_calls_keep_their_order():
    calls = []

    def step(x):
        x.trace.host_call(lambda x: calls.append("first") or [], [x + 1], [], 0)
        x.trace.host_call(lambda: calls.append("second") or [], [], [], 0)
        return [], []

    stateful(step, [np.ones(3)], [])[0].run([np.ones(3)])
    assert calls == ["first", "second"]


def test_weights_are_overwritten_ahead_of_an_embeddings_gradient():
    def step(ids, table, weight):
        rows = backend.take(table, backend.check_bounds(ids, low=0, high=5, subject="a"), axis=0)
        new_weight = weight * backend.sum(rows, axes=(0, 1))
        ids = backend.check_bounds(ids, low=0, high=5, subject="b")
        return [], [backend.scatter(table, ids, backend.tanh(rows), axis=0, add=True), new_weight]

    ids, state = np.array([1, 3, 1]), [rng.random((5, 17)), rng.random((40, 40))]
    plan, cells = stateful(step, [ids], state)
    assert [x.shape for step in plan.steps if step.label == "copy" for x in step.views()] == [
        (1, 1)
    ] * 4
    plan.run([ids], cells)
    for cell, want in zip(cells, step(ids, *state)[1]):
        np.testing.assert_allclose(cell.held, want)


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_gather_after_the_update_costs_no_copy_of_the_weights(is_checked):
    def step(ids, scores, weight):
        new_weight = weight * backend.sum(scores, axes=(0,))
        ids = backend.check_bounds(ids, low=0, high=5, subject="a") if is_checked else ids
        return [backend.take(backend.tanh(scores), ids, axis=0)], [new_weight]

    arguments, weight = [np.array([1, 3]), rng.random(5)], rng.random((200, 200))
    plan, cells = stateful(step, arguments, [weight])
    copied = [x.size for step in plan.steps if step.label == "copy" for x in step.views()]
    assert weight.size not in copied
    with pytest.raises(IndexError):
        plan.run([np.array([1, 7]), arguments[1]], cells)
    np.testing.assert_array_equal(cells[0].held, weight)
    np.testing.assert_allclose(plan.run(arguments, cells), step(*arguments, weight)[0])
    np.testing.assert_allclose(cells[0].held, step(*arguments, weight)[1][0])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weight_stays_as_it_lies_however_its_gradient_is_spelled(order, is_transposed):
    def turned(x):
        return backend.transpose(x, axes=(1, 0))

    def descend(x, dy, weight):
        if is_transposed:  # As for a head that is tied to its table.
            return [], [weight - turned(backend.matmul(turned(dy), x))]
        return [], [weight - backend.matmul(turned(x), dy)]

    x, dy, weight = (rng.standard_normal(s, np.float32) for s in [(9, 70), (9, 50), (70, 50)])
    plan, (cell,) = stateful(descend, [x, dy], [np.asarray(weight, order=order)])
    before = cell.held = np.array(weight, order=order)
    plan.run([x, dy], [cell])
    assert cell.held is before
    np.testing.assert_allclose(cell.held, weight - x.T @ dy, atol=1e-5)
