"""Activations, normalisation, attention, selection, resizing and losses."""

import numpy as np
from scipy import ndimage, special

from singa_lite import autograd as ag
from tests.cases import Between, Case

WIDE, UNIT = Between(-8, 8), Between(0.05, 0.95)
PICKS = np.array([[2, 0, -1, 2], [1, 1, 0, 1]])
SEEN = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool)[:, None, None]


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def per_channel(y, scale, bias):
    return (y.swapaxes(1, -1) * scale + bias).swapaxes(1, -1)


def lrn(x):
    return x / (2 + 0.5 * ndimage.uniform_filter1d(x * x, 3, 1, mode="constant")) ** 0.75


def attention(q, k, v, seen=True, bias=0):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.exp(np.einsum("nhle,nhse->nhls", q, k) / np.sqrt(q.shape[-1]) + bias) * seen
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def rotated(x, cos, sin):
    z = (x[..., :2] + 1j * x[..., 2:4]) * (cos + 1j * sin)[:, None]
    return np.concatenate([z.real, z.imag, x[..., 4:]], -1)


def scatter_case(reduction, combine):
    def reference(x, indices, updates):
        y = x.copy()
        for (i, j), column in np.ndenumerate(indices):
            y[i, column] = combine(y[i, column], updates[i, j])
        return y

    return Case(ag.ScatterElements(1, reduction), [(3, 3), PICKS, (2, 4)], reference)


def einsum_case(equation, *shapes):
    return Case(ag.Einsum(equation), list(shapes), lambda *xs: np.einsum(equation, *xs))


def recurrence_case(op, gates, step, states=1):
    """Each sequence on its own, up to its length, in both directions."""

    def reference(x, W, R, B, lengths, *initial):
        ys, finals = np.zeros((len(x), 2, x.shape[1], R.shape[2])), np.array(initial)
        for d, n in np.ndindex(2, x.shape[1]):
            for t in range(lengths[n])[:: 1 - 2 * d]:
                from_x, from_h = np.split(B[d], 2)
                parts = W[d] @ x[t, n] + from_x, R[d] @ finals[0, d, n] + from_h
                finals[:, d, n] = step(*[np.split(p, gates) for p in parts], *finals[:, d, n])
                ys[t, d, n] = finals[0, d, n]
        return ys, *finals

    weights = [(2, gates * 3, 5), (2, gates * 3, 3), (2, gates * 6)]
    return Case(op, [(4, 2, 5), *weights, np.array([4, 2]), *[(2, 2, 3)] * states], reference)


def gru_step(a, b, h):
    update, reset = special.expit(np.add(a, b)[:2])
    return [(1 - update) * np.tanh(a[2] + reset * b[2]) + update * h]


def lstm_step(a, b, h, c):
    i, o, f = special.expit(np.add(a, b)[:3])
    c = f * c + i * np.tanh(a[3] + b[3])
    return [o * np.tanh(c), c]


def zoomed(x, size, **options):
    factors = np.divide((*x.shape[:2], *size), x.shape)
    return ndimage.zoom(x, factors, mode="nearest", **options)


def binary_entropy(p, t):
    return -(t * np.log(p) + (1 - t) * np.log1p(-p)).mean()


CASES = [
    *[
        Case(op, [WIDE], reference)
        for op, reference in [
            (ag.softplus, lambda x: np.logaddexp(x, 0)),
            (ag.softsign, lambda x: x / (1 + abs(x))),
            (ag.expm1, np.expm1),
            (ag.gelu, lambda x: x * special.ndtr(x)),
            (ag.Gelu("tanh"), lambda x: x * special.expit(1.5957691 * (x + 0.044715 * x**3))),
            (ag.relu6, lambda x: x.clip(0, 6)),
            (ag.LeakyRelu(0.2), lambda x: np.maximum(x, 0.2 * x)),
            (ag.Elu(2.0), lambda x: np.where(x > 0, x, 2 * np.exp(x) - 2)),
            (ag.Celu(2.0), lambda x: np.where(x > 0, x, 2 * np.exp(x / 2) - 2)),
            (ag.selu, lambda x: 1.050701 * np.where(x > 0, x, 1.673263 * np.expm1(x))),
            (ag.HardSigmoid(), lambda x: (x / 5 + 0.5).clip(0, 1)),
            (ag.hardswish, lambda x: x * (x + 3).clip(0, 6) / 6),
            (ag.Swish(1.5), lambda x: x * special.expit(1.5 * x)),
            (ag.mish, lambda x: x * np.tanh(np.logaddexp(x, 0))),
        ]
    ],
    Case(ag.log1p, [UNIT], np.log1p),
    Case(ag.prelu, [(2, 3, 5), (3, 1)], lambda x, a: np.where(x > 0, x, a * x)),
    Case(lambda x: ag.clip(x, max=2), [WIDE], lambda x: x.clip(max=2), "clip above"),
    Case(ag.clip, [WIDE, (), Between(2, 3, ())], np.clip),
    Case(ag.clip, [WIDE, (19,), (3, 1)], np.clip),
    Case(
        ag.LayerNorm(1),
        [(2, 3, 17), (3, 17), (3, 17)],
        lambda x, a, b: standardized(x, (1, 2)) * a + b,
    ),
    Case(
        ag.RMSNorm(),
        [(2, 3, 17), (17,)],
        lambda x, a: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * a,
    ),
    Case(
        ag.GroupNorm(2),
        [(3, 6, 2, 5), (6,), (6,)],
        lambda x, *affine: per_channel(
            standardized(x.reshape(3, 2, -1), 2).reshape(x.shape), *affine
        ),
    ),
    Case(
        ag.InstanceNorm(),
        [(2, 3, 19), (3,), (3,)],
        lambda x, *affine: per_channel(standardized(x, 2), *affine),
    ),
    Case(ag.LRN(3, 0.5, bias=2.0), [(2, 5, 3, 2)], lrn),
    Case(ag.normalize, [(3, 19)], lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)),
    Case(ag.Attention(), [(2, 4, 3, 6), (2, 2, 5, 6), (2, 2, 5, 7), SEEN], attention),
    Case(
        ag.Attention(is_causal=True),
        [(2, 2, 3, 6), (2, 1, 5, 6), (2, 1, 5, 7), (3, 5)],
        lambda q, k, v, bias: attention(q, k, v, np.tri(3, 5), bias),
    ),
    Case(ag.RotaryEmbedding(rotary_embedding_dim=4), [(2, 3, 5, 6), (2, 5, 2), (2, 5, 2)], rotated),
    recurrence_case(ag.RNN("bidirectional"), 1, lambda a, b, h: np.tanh(np.add(a, b))),
    recurrence_case(ag.GRU("bidirectional", linear_before_reset=True), 3, gru_step),
    recurrence_case(ag.LSTM("bidirectional"), 4, lstm_step, states=2),
    Case(ag.take_along_axis, [(2, 3), PICKS], lambda x, i: np.take_along_axis(x, i, -1)),
    Case(ag.GatherElements(0), [(3, 5), PICKS], lambda x, i: np.take_along_axis(x[:, :4], i, 0)),
    scatter_case("none", lambda old, new: new),
    scatter_case("add", np.add),
    scatter_case("mul", np.multiply),
    scatter_case("max", max),
    scatter_case("min", min),
    Case(ag.TopK(4), [(3, 19)], lambda x: (-np.sort(-x)[:, :4], np.argsort(-x)[:, :4])),
    Case(ag.sort, [(3, 19)], np.sort),
    Case(ag.OneHot(3, 1), [PICKS, (2,)], lambda i, v: v[np.eye(3, dtype=int)[i].swapaxes(1, 2)]),
    Case(ag.embedding, [PICKS % 3, (3, 5)], lambda i, w: w[i]),
    Case(ag.cumsum, [(3, 19)], np.cumsum),
    Case(ag.CumSum(0, True, True), [(5, 3)], lambda x: x[::-1].cumsum(0)[::-1] - x),
    Case(lambda x: ag.tile(x, (2, 1, 3)), [(2, 5)], lambda x: np.tile(x, (2, 1, 3)), "tile"),
    Case(lambda x: ag.repeat(x, 3, 0), [(2, 5)], lambda x: x.repeat(3, 0), "repeat"),
    Case(
        ag.DepthToSpace(2),
        [(2, 12, 2, 3)],
        lambda x: np.einsum("nijchw->nchiwj", x.reshape(2, 2, 2, 3, 2, 3)).reshape(2, 3, 4, 6),
    ),
    Case(
        ag.SpaceToDepth(2, "CRD"),
        [(2, 3, 4, 6)],
        lambda x: np.einsum("nchiwj->ncijhw", x.reshape(2, 3, 2, 2, 3, 2)).reshape(2, 12, 2, 3),
    ),
    einsum_case("bij,bjk->kbi", (2, 3, 4), (2, 4, 5)),
    einsum_case("...ij,jk,k", (2, 3, 4), (4, 5), (5,)),
    einsum_case("iij,k->ki", (3, 3, 4), (2,)),
    einsum_case("...i,...i->...", (2, 1, 4), (3, 4)),
    Case(
        lambda x: ag.upsample(x, "nearest", [1, 1, 2, 3]),
        [(2, 3, 2, 3)],
        lambda x: x.repeat(2, 2).repeat(3, 3),
        "upsample",
    ),
    Case(
        lambda x: ag.interpolate(x, (7, 3), mode="bilinear"),
        [(2, 3, 4, 5)],
        lambda x: zoomed(x, (7, 3), order=1, grid_mode=True),
        "bilinear",
    ),
    Case(
        lambda x: ag.interpolate(x, scale_factor=2, mode="linear", align_corners=True),
        [(2, 3, 5)],
        lambda x: zoomed(x, (10,), order=1),
        "corners aligned",
    ),
    Case(ag.l1_loss, [(3, 19), (3, 19)], lambda x, t: abs(x - t).mean()),
    Case(ag.huber_loss, [(3, 19), (3, 19)], lambda x, t: special.huber(1, x - t).mean()),
    Case(ag.binary_cross_entropy, [UNIT, UNIT], binary_entropy),
    Case(
        ag.binary_cross_entropy_with_logits,
        [WIDE, UNIT],
        lambda x, t: binary_entropy(special.expit(x), t),
    ),
    Case(ag.kl_div, [(3, 19), UNIT], lambda x, t: special.rel_entr(t, np.exp(x)).mean()),
    Case(ag.ranking_loss, [(19,), (19,)], lambda a, b: (0.2 - a + b).clip(0).mean()),
    Case(
        ag.cross_entropy, [UNIT, np.array([4, 0, 18])], lambda x, t: -np.log(x[range(3), t]).mean()
    ),
    Case(
        ag.SoftmaxCrossEntropy(label_smoothing=0.2),
        [(3, 5), np.array([4, 0, 2])],
        lambda x, t: -((0.8 * np.eye(5)[t] + 0.04) * special.log_softmax(x, 1)).sum(1).mean(),
    ),
    Case(
        ag.cossim,
        [(3, 19), (3, 19)],
        lambda a, b: (a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1)),
    ),
]
