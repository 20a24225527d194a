"""Random programs give the same values and gradients in graph mode as in eager mode."""

import numpy as np
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from singa_lite import Tensor, jit
from singa_lite import autograd as ag
from singa_lite.errors import ShapeError
from tests.checks import assert_close, gradients_of


def axis_of(x, n):
    return n % max(x.ndim, 1)


def axes_of(x, n):
    return tuple(axis for axis in range(x.ndim) if n >> axis & 1)


def regrouped(x, n):
    sizes = [*x.shape[:-2], int(np.prod(x.shape[-2:]))] if n % 2 else x.shape[::-1]
    return x.reshape(sizes)


def cut(x, n):
    part = [slice(1, None), slice(None, None, -1), slice(None, -1, 2), slice(1)][n % 4]
    return x[(slice(None),) * axis_of(x, n // 4) + (part,)] if x.ndim else x


# Each takes two earlier values and a number to choose by. Those with a kink are kept to inputs
# that both modes compute alike, since a last bit would otherwise flip a gradient.
STEPS = {
    "add": lambda a, b, n: a + b,
    "subtract": lambda a, b, n: a - b,
    "multiply": lambda a, b, n: a * b,
    "divide": lambda a, b, n: a / (b * b + 1),
    "scale": lambda a, b, n: a * (n / 8) + 1,
    "square": lambda a, b, n: a**2,
    "tanh": lambda a, b, n: a.tanh(),
    "sigmoid": lambda a, b, n: ag.sigmoid(a),
    "relu": lambda a, b, n: ag.relu(a - 0.123),
    "where": lambda a, b, n: ag.where(b > 0.123, a, b),
    "sum": lambda a, b, n: a.sum(axes_of(a, n), keepdims=n < 16),
    "centre": lambda a, b, n: a - a.mean(axes_of(a, n), keepdims=True),
    "softmax": lambda a, b, n: ag.softmax(a, axis_of(a, n)),
    "transpose": lambda a, b, n: a.swapaxes(axis_of(a, n), -1),
    "reshape": lambda a, b, n: regrouped(a, n),
    "unsqueeze": lambda a, b, n: a.unsqueeze(n % (a.ndim + 1)) if a.ndim < 4 else a,
    "broadcast": lambda a, b, n: a.broadcast_to(2, *a.shape) if a.ndim < 4 else a,
    "slice": lambda a, b, n: cut(a, n),
    "join": lambda a, b, n: ag.cat([a, b if n % 2 else a * 2], axis_of(a, n // 2)),
    "pad": lambda a, b, n: ag.pad(a, "constant", [n >> i & 1 for i in range(2 * a.ndim)], 0.5),
    "gather": lambda a, b, n: a[..., [0, -1, 0]] if a.ndim and a.shape[-1] else a,
    "matmul": lambda a, b, n: a @ b.swapaxes(-1, -2),
    "pool": lambda a, b, n: ag.AveragePool(
        (2,) * (a.ndim - 2), strides=(n % 2 + 1,) * (a.ndim - 2)
    )(a),
}
NUMBERS = st.integers(0, 31)


def run(program, *inputs):
    values = list(inputs)
    for name, first, second, n in program:
        a, b = (values[-1 - i % min(len(values), 4)] for i in (first, second))
        try:
            values.append(STEPS[name](a, b, n))
        except ShapeError:
            values.append(a * a.tanh())
    return values[-1], values[len(values) // 2]


@settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@example([("centre", 0, 0, 0), ("softmax", 0, 0, 0)], [2], 0, None)
@given(
    program=st.lists(
        st.tuples(st.sampled_from(sorted(STEPS)), NUMBERS, NUMBERS, NUMBERS),
        min_size=3,
        max_size=12,
    ),
    shape=st.lists(st.sampled_from([0, 1, 1, 2, 3, 3, 5, 17, 17]), min_size=1, max_size=4),
    stretched=NUMBERS,
    special=st.sampled_from([None, None, None, np.nan, np.inf, -np.inf]),
)
def test_graph_matches_eager(program, shape, stretched, special):
    rng = np.random.default_rng(stretched)
    smaller = [1 if stretched >> axis & 1 else n for axis, n in enumerate(shape)][stretched // 16 :]
    arrays = [rng.standard_normal(shape[::-1]).T, np.array(rng.standard_normal(smaller))]
    if special is not None and arrays[0].size:
        arrays[0][tuple(rng.integers(shape))] = special

    def step(*xs):
        return [*run(program, *xs), *gradients_of(lambda *xs: run(program, *xs))(*xs)]

    tensors = [Tensor(x, requires_grad=True) for x in arrays]
    assert_close(jit(step)(*tensors), step(*tensors), 1e-9)
