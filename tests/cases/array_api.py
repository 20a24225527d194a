"""The array API standard's functions. Each row runs on our namespace and on NumPy's."""

from dataclasses import replace

import numpy as np

from tests.cases import Between, same

INTEGERS = np.array([[-7, 0, 5], [100, -128, 3]], np.int8)
SHIFTS = np.array([0, 2, 9], np.int8)
EXTREMES = np.array([0.0, -0.0, np.inf, -np.inf, -1.5])
POSITIVE = Between(0.5, 9)


def standard(name, function, *inputs):
    """`function` takes the namespace first."""
    return same(name, lambda *xs: function(xs[0].__array_namespace__(), *xs), *inputs)


def named(name, *inputs, **settings):
    def call(xp, *xs):
        return getattr(xp.linalg if hasattr(xp.linalg, name) else xp, name)(*xs, **settings)

    return standard(" ".join([name, *map(str, settings.values())]), call, *inputs)


def without_onnx(case):
    return replace(case, exports=False)


def definite(xp, x):
    return x @ x.mT + xp.eye(x.shape[-2], dtype=x.dtype)


def of_definite(name, *inputs, **settings):
    def call(xp, x, *others):
        return getattr(xp.linalg, name)(definite(xp, x), *others, **settings)

    return standard(name, call, *inputs)


def unsigned_svd(xp, x):
    """Squared, since the signs of the vectors are arbitrary."""
    u, s, vh = xp.linalg.svd(x)
    return u * u, s, vh * vh


def unsigned_eigh(xp, x):
    values, vectors = xp.linalg.eigh(x + x.mT)
    return values, vectors * vectors


CASES = [
    *[named(name, (3, 19), (19,)) for name in ("atan2", "copysign", "hypot", "logaddexp")],
    *[named(name, POSITIVE) for name in ("log2", "log10", "square", "trunc")],
    *[named(name, EXTREMES) for name in ("signbit", "isinf", "isnan", "isfinite", "logical_not")],
    *[named(f"bitwise_{side}_shift", INTEGERS, SHIFTS) for side in ("left", "right")],
    without_onnx(named("nextafter", (5,), EXTREMES)),
    named("roll", (3, 5), shift=(2, -6), axis=(0, 1)),
    named("unstack", (3, 2), axis=1),
    named("meshgrid", (2,), (3,), (4,)),
    named("cumulative_prod", (2, 5), axis=1, include_initial=True),
    standard("cumulative_prod of zeros", lambda xp, x, m: xp.cumulative_prod(x * m), (3,), SHIFTS),
    named("cumulative_sum", (2, 5), axis=0, include_initial=True),
    standard("diff", lambda xp, x, y: xp.diff(x, n=2, prepend=y), (2, 5), (2, 1)),
    named("count_nonzero", INTEGERS, axis=0),
    standard("searchsorted", lambda xp, x, y: xp.searchsorted(xp.sort(x), y), (7,), (2, 3)),
    named("isin", np.array([[3, 1], [4, 9]]), np.array([9, 2, 3])),
    standard("diagonal", lambda xp, x: xp.linalg.diagonal(x, offset=1), (2, 3, 5)),
    named("trace", (2, 3, 5), offset=-1),
    named("tensordot", (2, 3, 4), (4, 5, 2), axes=((2, 0), (0, 2))),
    named("vecdot", (2, 4, 5), (4, 1), axis=-2),
    named("cross", (2, 3), (3,)),
    named("outer", (2,), (3,)),
    *[named("vector_norm", (2, 5), axis=1, ord=ord) for ord in (2, 1, 2.5, -1, np.inf)],
    *[named("matrix_norm", (2, 3, 4), ord=ord) for ord in ("fro", -1, np.inf)],
    without_onnx(named("matrix_norm", (2, 3, 4), ord="nuc")),
    named("solve", (2, 3, 3), (3, 4)),
    named("slogdet", (2, 3, 3)),
    of_definite("inv", (2, 3, 3)),
    of_definite("cholesky", (2, 3, 3), upper=True),
    standard("matrix_power", lambda xp, x: xp.linalg.matrix_power(x, 5), (2, 3, 3)),
    named("qr", (2, 4, 3), mode="complete"),
    named("qr", (2, 2, 4)),
    without_onnx(standard("eigh", unsigned_eigh, (2, 3, 3))),
    *[without_onnx(standard("svd", unsigned_svd, shape)) for shape in [(2, 4, 3), (2, 3), (3, 3)]],
    *[without_onnx(named("pinv", shape)) for shape in [(2, 4, 3), (2, 4)]],
]
