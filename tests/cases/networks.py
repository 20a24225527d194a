"""The references here loop over output positions, and share nothing with the backend."""

import operator

import numpy as np
from scipy import special

from singa_lite import autograd as ag
from tests.cases import Between, Case, same


def windows(x, kernel, strides, dilations, pads, fill):
    """(N, C, *positions, *kernel)."""
    rank = len(kernel)
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])], constant_values=fill)
    reach = zip(x.shape[2:], kernel, strides, dilations)
    positions = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in reach]
    y = np.empty((*x.shape[:2], *positions, *kernel))
    for at in np.ndindex(*positions):
        taps = [i * s + np.arange(k) * d for i, s, k, d in zip(at, strides, kernel, dilations)]
        y[:, :, *at] = x[:, :, *np.ix_(*taps)]
    return y


def conv_case(x, w, strides=1, dilations=1, pads=0, group=1, auto_pad=None):
    rank = len(w) - 2
    strides, dilations, pads = (
        tuple(np.broadcast_to(value, n).tolist())
        for value, n in [(strides, rank), (dilations, rank), (pads, 2 * rank)]
    )

    def reference(x, w, b):
        patches = windows(x, w.shape[2:], strides, dilations, pads, 0)
        size = patches.shape[2 : 2 + rank]
        patches = patches.reshape(len(x), group, w.shape[1], np.prod(size), w[0, 0].size)
        y = np.einsum("ngcpk,gock->ngop", patches, w.reshape(group, -1, w.shape[1], w[0, 0].size))
        return y.reshape(len(x), len(w), *size) + b.reshape(-1, *[1] * rank)

    padding = {"auto_pad": auto_pad} if auto_pad else {"pads": pads}
    op = ag.Conv(strides=strides, dilations=dilations, group=group, **padding)
    return Case(op, [x, w, w[:1]], reference)


def transposed_conv(x, w):
    """Stride 2, pads (1, 0, 0, 1), and one extra row."""
    y = np.zeros((len(x), w.shape[1], 2 * x.shape[2] + 2, 2 * x.shape[3]))
    for i, j in np.ndindex(x.shape[2:]):
        y[:, :, 2 * i : 2 * i + 3, 2 * j : 2 * j + 2] += np.tensordot(x[:, :, i, j], w, 1)
    return y[:, :, 1:, :-1]


def pool_cases(shape, kernel, strides, pads, overhang=0, **settings):
    taps, ones = tuple(range(-len(kernel), 0)), (1,) * len(kernel)
    reached = np.add(pads, overhang)
    padding = {} if "auto_pad" in settings else {"pads": pads}
    dilations = settings.get("dilations", ones)
    return [
        Case(
            pool(kernel, strides=strides, **padding, **settings),
            [Between(-9, -1, shape)],
            lambda x, f=f: f(windows(x, kernel, strides, dilations, reached, np.nan), taps),
        )
        for pool, f in [(ag.MaxPool, np.nanmax), (ag.AveragePool, np.nanmean)]
    ]


def normalized(x, scale, bias, mean, variance):
    return ((x.swapaxes(1, -1) - mean) / np.sqrt(variance + 1e-5) * scale + bias).swapaxes(1, -1)


def normalized_by_batch(x, scale, bias, mean, variance):
    axes = (0, *range(2, x.ndim))
    return (
        normalized(x, scale, bias, x.mean(axes), x.var(axes)),
        0.9 * mean + 0.1 * x.mean(axes),
        0.9 * variance + 0.1 * x.var(axes, ddof=1),
    )


def losses(x, labels):
    return -np.take_along_axis(special.log_softmax(x, 1), labels[:, None], 1)[:, 0]


def weighted_loss(x, labels, weight):
    weights = weight[labels] * (labels != 2)
    return (losses(x, labels) * weights).sum() / weights.sum()


LABELS = np.array([0, 2, 4, 2, 1, 3, 0])
STATISTICS = [(3,), (3,), (3,), Between(0.5, 2, (3,))]

CASES = [
    *[
        same("matmul", operator.matmul, a, b)
        for a, b in [
            ((3, 17), (17, 65)),
            ((17,), (17, 3)),
            ((3, 17), (17,)),
            ((5,), (5,)),
            ((3, 0), (0, 2)),
            ((2, 3, 4), (4, 5)),
            ((2, 1, 3, 4), (3, 4, 5)),
            ((4,), (2, 4, 3)),
            ((2, 3, 4), (4,)),
        ]
    ],
    Case(
        ag.Gemm(2.0, 0.5, True, True), [(4, 3), (5, 4), (5,)], lambda a, b, c: 2 * a.T @ b.T + c / 2
    ),
    conv_case((2, 3, 9), (4, 3, 3), strides=2, pads=(2, 1)),
    conv_case((2, 3, 7, 6), (5, 3, 3, 3), pads=1),
    conv_case(
        (1, 4, 8, 7), (6, 2, 3, 2), strides=(2, 3), dilations=(1, 2), pads=(0, 1, 2, 3), group=2
    ),
    conv_case((2, 3, 6, 6), (6, 1, 3, 3), pads=1, group=3),
    conv_case((2, 17, 5, 5), (17, 1, 3, 3), strides=2, pads=1, group=17),
    conv_case((2, 17, 5, 4), (3, 17, 1, 1), strides=2),
    conv_case((1, 2, 6, 5), (3, 2, 3, 2), strides=2, pads=(0, 0, 1, 1), auto_pad="SAME_UPPER"),
    conv_case((1, 2, 6, 5), (3, 2, 3, 2), strides=2, pads=(1, 1, 0, 0), auto_pad="SAME_LOWER"),
    conv_case((2, 2, 4, 5, 3), (3, 2, 2, 3, 1), strides=(1, 2, 1), pads=1),
    conv_case((0, 2, 4, 4), (3, 2, 3, 3)),
    Case(
        ag.ConvTranspose(strides=(2, 2), pads=(1, 0, 0, 1), output_padding=(1, 0)),
        [(2, 3, 4, 3), (3, 5, 3, 2)],
        transposed_conv,
    ),
    *pool_cases((2, 3, 9), (3,), (2,), (1, 1)),
    *pool_cases((2, 17, 6, 7), (2, 2), (2, 2), (0, 0, 0, 0)),
    *pool_cases((2, 3, 6, 7), (3, 2), (2, 1), (1, 0, 2, 1)),
    *pool_cases((1, 2, 7, 7), (2, 2), (1, 2), (0, 0, 0, 0), dilations=(2, 3)),
    *pool_cases((1, 2, 6, 5), (3, 2), (2, 2), (0, 1, 0, 1), overhang=(0, 0, 1, 0), ceil_mode=True),
    *pool_cases((1, 2, 5, 5), (2, 3), (1, 1), (0, 1, 1, 1), auto_pad="SAME_UPPER"),
    *pool_cases((1, 2, 4, 5, 3), (2, 2, 2), (2, 1, 1), (0, 1, 0, 1, 0, 0)),
    Case(
        ag.AveragePool((3,), ceil_mode=True, count_include_pad=True, strides=(2,), pads=(1, 1)),
        [(2, 3, 6)],
        lambda x: np.nanmean(
            windows(np.pad(x, [(0, 0), (0, 0), (1, 1)]), (3,), (2,), (1,), (0, 1), np.nan), -1
        ),
    ),
    Case(ag.GlobalAveragePool(), [(2, 3, 4, 5)], lambda x: x.mean((2, 3), keepdims=True)),
    Case(ag.BatchNorm(), [(4, 3, 2, 5), *STATISTICS], normalized),
    *[
        Case(ag.BatchNorm(training=True, unbiased=True), [shape, *STATISTICS], normalized_by_batch)
        for shape in [(4, 3, 2, 5), (19, 3)]
    ],
    Case(lambda x: ag.dropout(x, training=False), [(3, 19)], lambda x: x, "dropout at rest"),
    Case(ag.softmax_cross_entropy, [(7, 5), LABELS], lambda x, t: losses(x, t).mean()),
    Case(
        ag.softmax_cross_entropy, [(7, 5), LABELS[:, None]], lambda x, t: losses(x, t[:, 0]).mean()
    ),
    Case(
        ag.softmax_cross_entropy,
        [(7, 5), 2 * np.eye(5)[LABELS]],
        lambda x, t: losses(x, LABELS).mean(),
    ),
    Case(ag.SoftmaxCrossEntropy("none"), [(1, 5, 7), LABELS[None].astype(np.int32)], losses),
    Case(
        ag.SoftmaxCrossEntropy(ignore_index=2), [(7, 5), LABELS, Between(1, 2, (5,))], weighted_loss
    ),
    Case(ag.mse_loss, [(3, 19), (3, 19)], lambda x, t: ((x - t) ** 2).mean()),
]
