import numpy as np
from scipy import special

from singa_lite import autograd as ag
from singa_lite import tensor
from tests.cases import Between, Case, same

BYTES = np.array([[3, 0, 7], [0, 0, 2]], np.uint8)


def cosines(a, b):
    return a.sum(1) * np.sign(b) / 2 / np.linalg.norm(a, axis=1)


CASES = [
    same("var", lambda x: x.var((0, 2), ddof=1), (3, 2, 5)),
    same("std", lambda x: x.std(-1, keepdims=True), (3, 19)),
    Case(lambda x: x.std(-1), [(3, 1)], lambda x: 0 * x[:, 0], "std of one value"),
    Case(ag.cossim, [(3, 4), (1,)], cosines, "cossim with a stretched axis"),
    Case(lambda x: x * tensor.arange(0, 5, 1.5), [(4,)], lambda x: x * [0, 1.5, 3, 4.5], "arange"),
    Case(lambda x: x.split(np.int64(2)), [(2, 3)], lambda x: (x[:1], x[1:]), "split"),
    same("argmin", lambda x: x.argmin(1), (3, 19)),
    same("argmin of bytes", lambda x: x.argmin(), BYTES),
    same("argsort", lambda x: x.argsort(0), (19, 3)),
    same("cumsum", lambda x: x.cumsum(axis=1), (3, 19)),
    same("clip and round", lambda x: x.clip(-1, 2) + x.round(), Between(-4, 4)),
    same("any and all", lambda x: (x.any(0), x.all(1), x.any()), BYTES),
    same("take", lambda x: (x.take([4, 0, 4]), x.take([1], axis=1)), (3, 2)),
    same("views", lambda x: x.mT.ravel().copy().repeat(2, axis=0), (2, 3, 4)),
    Case(ag.logsumexp, [Between(900, 905)], special.logsumexp),
    Case(ag.flip, [(3, 5)], np.flip),
    Case(lambda x: ag.tril(x, 1), [(2, 3, 5)], lambda x: np.tril(x, 1), "tril"),
    Case(ag.triu, [(5, 3)], np.triu),
]
