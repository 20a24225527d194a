import numpy as np

from singa_lite import autograd as ag
from tests.cases import Case, same

ROWS, COLUMNS = np.array([[2, -1], [0, 2]]), np.array([1, 1])
S = np.s_


def padded(x, pads, mode, **options):
    before, after = np.reshape(pads, (2, -1))
    x = x[tuple(slice(max(-a, 0), n + min(b, 0)) for n, a, b in zip(x.shape, before, after))]
    return np.pad(x, np.maximum([before, after], 0).T, mode, **options)


CASES = [
    same("reshape", lambda x: x.reshape(x.shape[0], -1, 2), (3, 4, 5)),
    same("reshape empty", lambda x: x.reshape(3, 0), (0, 6)),
    same("transpose", lambda x: x.transpose(2, 0, -2), (3, 4, 5)),
    same("transposed reshape", lambda x: x.T.reshape(-1) * 2, (3, 4)),
    same("squeeze", lambda x: x.squeeze(1), (3, 1, 5)),
    Case(ag.Reshape((0, -1)), [(3, 4, 5)], lambda x: x.reshape(3, 20)),
    Case(ag.Flatten(2), [(3, 4, 5)], lambda x: x.reshape(12, 5)),
    Case(ag.Unsqueeze((0, -1)), [(3,)], lambda x: x[None, :, None]),
    Case(ag.BroadcastTo((2, 3, 4)), [(3, 1)], lambda x: np.broadcast_to(x, (2, 3, 4))),
    Case(ag.Concat(-1), [(2, 3), (2, 1), (2, 17)], lambda *xs: np.hstack(xs)),
    Case(ag.Concat(0), [(0, 3), (2, 3)], lambda *xs: np.vstack(xs)),
    Case(lambda *xs: ag.stack(xs, 1), [(2, 3), (2, 3)], lambda *xs: np.stack(xs, 1), "stack"),
    Case(ag.Split((2, 0, 3), 1), [(3, 5)], lambda x: np.split(x, [2, 2], 1)),
    Case(lambda x: x.split(3, axis=-1)[1], [(2, 6)], lambda x: x[:, 2:4], "unused split"),
    Case(ag.Gather(1), [(2, 3, 4), ROWS], lambda x, i: x[:, i]),
    *[
        same(f"x[{index}]".replace("\n", ""), lambda x, index=index: x[index], (3, 4, 5))
        for index in [
            S[1], S[-1, 2], S[:], S[..., 1:4:2], S[::-1, None, -2], S[5:, :-9], S[:, 3:0:-2],
            S[ROWS], S[:, ROWS], S[ROWS, COLUMNS], S[ROWS, :, COLUMNS], S[1, :, [0, 0, 4]],
            S[:, ROWS, None, COLUMNS], S[..., np.array([True, False, True, True, False])],
        ]
    ],
    *[
        Case(ag.Pad(pads, mode), [(3, 4)], lambda x, p=pads, m=mode: padded(x, p, m))
        for mode in ("constant", "reflect", "edge", "wrap")
        for pads in [(1, 2, 2, 3), (0, -1, 1, 2), (-1, 0, -1, 0)]
    ],
    Case(ag.Pad((5, 9), "wrap"), [(3,)], lambda x: np.pad(x, (5, 9), "wrap")),
    Case(ag.Pad((5, 9), "reflect"), [(3,)], lambda x: np.pad(x, (5, 9), "reflect")),
    Case(ag.Pad((2, 1), value=7), [(0,)], lambda x: np.full(3, 7.0)),
]  # fmt: skip
