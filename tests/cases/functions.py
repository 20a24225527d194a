"""Layers as functions. tests/ops/test_functions.py compares all their settings with PyTorch."""

import numpy as np
from scipy import signal

from singa_lite import autograd as ag
from tests.cases import Case


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def case(name, arguments, shapes, reference):
    return Case(lambda *xs: getattr(ag, name)(*xs, *arguments), shapes, reference, name)


CASES = [
    case("linear", [], [(2, 3, 4), (5, 4), (5,)], lambda x, w, b: x @ w.T + b),
    case("conv2d", [], [(1, 2, 5, 4), (1, 2, 3, 2)], lambda x, w: signal.correlate(x, w, "valid")),
    case("conv_transpose1d", [], [(1, 1, 5), (1, 1, 3)], signal.convolve),
    case("max_pool1d", [2], [(2, 3, 6)], lambda x: x.reshape(2, 3, 3, 2).max(3)),
    case(
        "avg_pool1d",
        [2, 2, 1],
        [(2, 3, 4)],
        lambda x: np.pad(x, [(0, 0), (0, 0), (1, 1)]).reshape(2, 3, 3, 2).mean(3),
    ),
    case("batch_norm", [None] * 4 + [True], [(4, 3, 2)], lambda x: standardized(x, (0, 2))),
    case("layer_norm", [(3, 4)], [(2, 3, 4)], lambda x: standardized(x, (1, 2))),
    case("rms_norm", [4], [(3, 4)], lambda x: x / np.sqrt((x * x).mean(1, keepdims=True))),
    case("group_norm", [1], [(2, 4, 3)], lambda x: standardized(x, (1, 2))),
    case("instance_norm", [], [(2, 3, 5)], lambda x: standardized(x, 2)),
]
