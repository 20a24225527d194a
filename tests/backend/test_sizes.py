"""Symbolic sizes against plain ints."""

import itertools
import operator
import random

import pytest

from singa_lite.backend import Span, resolved
from singa_lite.backend.sizes import Bindings, hint, larger, smaller, strongest, symbol

FUNCTIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def program(seed, a, b, most, least):
    """Random arithmetic with branches. It gives every value that it computed."""
    rng, values = random.Random(seed), [a, b, 1, 2, 6, -3]
    for _ in range(8):
        x, y, z = rng.choices(values, k=3)
        function = rng.choice([*FUNCTIONS, most, least])
        if y != 0:
            values.append(function(x, y) if rng.choice(RELATIONS)(x, z) else function(z, y))
    return values


def test_what_was_computed_holds_for_all_values_that_pass_the_guards():
    a, b, passed = symbol(), symbol(), 0
    for seed in range(300):
        with Bindings({a: 6, b: 4}) as traced:
            results = program(seed, a, b, larger, smaller)
        for m, n in (6, 4), (2, 2), (7, 3), (12, 8), (5, 40), (61, 4):
            with Bindings({a: m, b: n}) as later:
                if later.satisfy(traced.guards):
                    assert [*map(hint, results)] == program(seed, m, n, max, min)
                    passed += 1
    assert passed > 600


def test_exact_arithmetic_needs_no_guard_and_an_int_pins():
    n, m = symbol(), symbol()
    with Bindings({n: 8, m: 3}) as bindings:
        assert n * (m + 1) * 6 // (2 * m + 2) is 3 * n
        assert (4 * n + 1) % 2 == 1 and n > 1 and n * m != 0 and f"{(n, m)}" == "(8, 3)"
        assert not bindings.guards
        assert len(range(n)) == 8
    assert Bindings({n: 8, m: 5}).satisfy(bindings.guards)
    assert not Bindings({n: 9, m: 3}).satisfy(bindings.guards)
    with pytest.raises(RuntimeError, match="no value"):
        int(n)


def test_dropping_implied_guards_changes_no_answer():
    with Bindings({(n := symbol()): 6}) as bindings:
        assert n < 16 and n < 8 and 2 * n < 30 and n >= 3 and n >= 5 and n != 7
    kept = strongest(bindings.guards)
    assert len(kept) < len(bindings.guards)
    assert [i for i in range(2, 20) if Bindings({n: i}).satisfy(kept)] == [5, 6]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_span_slices_as_python_does_wherever_its_guards_hold(step):
    n = symbol()
    for start, end in itertools.product([-(2**63), -7, -1, 0, 2, 7, 2**63], repeat=2):
        with Bindings({n: 5}) as learnt:
            span = Span.sliced(n, start, end, step)
        for size in range(2, 10):
            with Bindings({n: size}) as bindings:
                if bindings.satisfy(learnt.guards):
                    assert range(size)[resolved(span).as_slice()] == range(size)[start:end:step]
