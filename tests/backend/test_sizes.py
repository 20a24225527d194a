"""Symbolic sizes against plain ints."""

import operator
import random

import pytest

from singa_lite.backend.sizes import Bindings, hint, larger, smaller, symbol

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
