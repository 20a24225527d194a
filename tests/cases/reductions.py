import numpy as np

from tests.cases import same

CASES = [
    *[
        same(
            f"{name}({axis}, {keepdims})",
            lambda x, name=name, axis=axis, keep=keepdims: getattr(x, name)(axis, keepdims=keep),
            (3, 2, 5),
        )
        for name in ("sum", "mean", "max", "min", "prod")
        for axis, keepdims in [(None, False), (-1, True), ((0, 2), False), (0, False), ((), False)]
    ],
    same("empty sum", lambda x: x.sum(0), (0, 3)),
    same("sum of bools", lambda x: (x > 0).sum(1), (3, 19)),
    same("prod with zeros", lambda x, m: (x * m).prod(1), (3, 3), np.tri(3)),
    same("argmax", lambda x: x.argmax(1), (3, 19)),
    same("flat argmax", lambda x: x.argmax(), (3, 19)),
]
