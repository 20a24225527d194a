"""Determinants, Fourier transforms, and reading images between their pixels."""

import numpy as np
from scipy import ndimage

from singa_lite import autograd as ag
from tests.cases import Between, Case

BOXES = np.array([[0.6, 1.1, 4.2, 3.7], [1.3, 0.2, 5.9, 2.4], [2.2, 1.7, 2.9, 3.3]])
IMAGE_OF_BOX = np.array([1, 0, 1])
SINGULAR = np.array([[0.0, 1, 1], [0, 1, 1], [0, 1, 1]])


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1]


def as_pairs(z):
    return np.stack([z.real, z.imag], -1)


def read_at(image, points, order, mode):
    return np.stack([ndimage.map_coordinates(c, points, order=order, mode=mode) for c in image])


def grid_case(shapes, mode, padding_mode, align_corners):
    edges = {"zeros": "grid-constant", "border": "nearest", "reflection": "mirror"}[padding_mode]

    def reference(x, grid):
        size, fractions = np.array(x.shape[2:]), (grid[..., ::-1] + 1) / 2
        points = fractions * (size - 1) if align_corners else fractions * size - 0.5
        order = ["nearest", "bilinear"].index(mode)
        return np.stack(
            [read_at(a, np.moveaxis(p, -1, 0), order, edges) for a, p in zip(x, points)]
        )

    return Case(
        lambda x, grid: ag.grid_sample(x, grid, mode, padding_mode, align_corners),
        [shapes[0], Between(-1.4, 1.4, shapes[1])],
        reference,
        f"grid_sample {mode} {padding_mode}",
    )


def roi_case(aligned):
    def reference(x, boxes, images):
        pooled = []
        for (left, top, right, bottom), image in zip(boxes * 0.9 - aligned / 2, images):
            height, width = np.maximum([bottom - top, right - left], 0 if aligned else 1)
            down, across = (np.arange(4) + 0.5) / 4, (np.arange(6) + 0.5) / 6
            points = np.meshgrid(top + down * height, left + across * width, indexing="ij")
            samples = read_at(x[image], points, 1, "nearest")
            pooled.append(samples.reshape(-1, 2, 2, 3, 2).mean((2, 4)))
        return np.stack(pooled)

    return Case(
        lambda *xs: ag.roi_align(*xs, (2, 3), 0.9, sampling_ratio=2, aligned=aligned),
        [(2, 3, 5, 7), BOXES, IMAGE_OF_BOX],
        reference,
        f"roi_align aligned={aligned}",
    )


CASES = [
    Case(ag.det, [(2, 3, 3)], np.linalg.det),
    Case(lambda x, m: ag.det(x * m), [(3, 3), SINGULAR], lambda x, m: np.zeros(()), "singular det"),
    Case(ag.dft, [(2, 7, 2)], lambda x: as_pairs(np.fft.fft(as_complex(x)))),
    Case(
        lambda x: ag.dft(x, axis=0, inverse=True),
        [(128, 2, 2)],
        lambda x: as_pairs(np.fft.ifft(as_complex(x), axis=0)),
        "long inverse dft",
    ),
    Case(
        lambda x: ag.dft(x, 8, onesided=True),
        [(3, 5, 1)],
        lambda x: as_pairs(np.fft.rfft(x[..., 0], 8)),
        "rfft",
    ),
    Case(
        lambda x: ag.dft(x, inverse=True, onesided=True),
        [(3, 4, 2)],
        lambda x: np.fft.irfft(as_complex(x))[..., None],
        "irfft",
    ),
    grid_case([(2, 3, 4, 5), (2, 3, 2, 2)], "bilinear", "zeros", False),
    grid_case([(1, 2, 4, 5), (1, 3, 2, 2)], "nearest", "reflection", True),
    grid_case([(2, 3, 6), (2, 5, 1)], "bilinear", "border", True),
    roi_case(aligned=False),
    roi_case(aligned=True),
]
