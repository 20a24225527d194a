"""Metrics for `fit` and `evaluate`. Each takes arrays `(prediction, target)` and gives a mean."""

import numpy as np

from singa_lite.backend import NumpyArray
from singa_lite.errors import ShapeError

__all__ = ["accuracy", "binary_accuracy", "mae", "mse", "top_k_accuracy"]


def accuracy(scores: NumpyArray, target: NumpyArray) -> float:
    """How often the best of scores (N, C, ...) is the label (N, ...), (N, 1, ...) or one-hot."""
    labels = _labels(scores, target)
    return np.count_nonzero(scores.argmax(1) == labels) / labels.size


def top_k_accuracy(scores: NumpyArray, target: NumpyArray, k: int = 5) -> float:
    """How often the label is among the `k` best scores. Shapes are as for `accuracy`."""
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return float((best == _labels(scores, target)[:, None]).any(1).mean())


def binary_accuracy(scores: NumpyArray, target: NumpyArray, threshold: float = 0.0) -> float:
    """How often `scores > threshold` is the 0 or 1 of the target. Give 0.5 for probabilities."""
    return float(((scores > threshold) == (_matching(scores, target) > 0.5)).mean())


def mae(prediction: NumpyArray, target: NumpyArray) -> float:
    """The mean absolute error."""
    return float(np.abs(prediction - _matching(prediction, target)).mean())


def mse(prediction: NumpyArray, target: NumpyArray) -> float:
    """The mean square error."""
    return float(np.square(prediction - _matching(prediction, target)).mean())


def _labels(scores: NumpyArray, target: NumpyArray) -> NumpyArray:
    if scores.ndim < 2 or scores.shape[1] < 2:
        raise ShapeError(
            f"Accuracy needs scores of shape (batch, classes, ...), but got {scores.shape}. "
            "For one score per example, use binary_accuracy."
        )
    if target.shape == scores.shape:
        return np.asarray(target.argmax(1))
    wanted = (len(scores), *scores.shape[2:])
    if target.shape not in (wanted, (wanted[0], 1, *wanted[1:])):
        raise ShapeError(f"Scores {scores.shape} need labels {wanted}, but got {target.shape}.")
    return target.reshape(wanted)


def _matching(prediction: NumpyArray, target: NumpyArray) -> NumpyArray:
    if prediction.squeeze().shape != target.squeeze().shape:
        raise ShapeError(f"The prediction is {prediction.shape}, but the target {target.shape}.")
    return target.reshape(prediction.shape).astype(np.float64)
