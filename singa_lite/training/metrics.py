"""Metrics for `fit` and `evaluate`. Each takes arrays `(prediction, target)` and gives a mean."""

import numpy as np
from numpy.typing import ArrayLike

from singa_lite.backend import NumpyArray
from singa_lite.errors import ShapeError

__all__ = ["accuracy", "binary_accuracy", "mae", "mse", "top_k_accuracy"]


def accuracy(scores: ArrayLike, target: ArrayLike) -> float:
    """How often the best of scores (N, C, ...) is the label (N, ...), (N, 1, ...) or one-hot.

    Scores (N, ..., C) work too. A negative label, which marks padding, is left out.
    """
    rows, labels = _rows_and_labels(scores, target)
    return int(np.count_nonzero(rows.argmax(1) == labels)) / max(len(labels), 1)


def top_k_accuracy(scores: ArrayLike, target: ArrayLike, k: int = 5) -> float:
    """How often the label is among the `k` best scores. Shapes are as for `accuracy`."""
    rows, labels = _rows_and_labels(scores, target)
    best = np.argsort(-rows, axis=1, kind="stable")[:, :k]
    return int(np.count_nonzero(best == labels[:, None])) / max(len(labels), 1)


def binary_accuracy(scores: ArrayLike, target: ArrayLike, threshold: float = 0.0) -> float:
    """How often `scores > threshold` is the 0 or 1 of the target. Give 0.5 for probabilities."""
    scores, target = _matching(scores, target)
    return float(((scores > threshold) == (target > 0.5)).mean())


def mae(prediction: ArrayLike, target: ArrayLike) -> float:
    """The mean absolute error."""
    return float(np.abs(np.subtract(*_matching(prediction, target))).mean())


def mse(prediction: ArrayLike, target: ArrayLike) -> float:
    """The mean square error."""
    return float(np.square(np.subtract(*_matching(prediction, target))).mean())


def _rows_and_labels(scores: ArrayLike, target: ArrayLike) -> tuple[NumpyArray, NumpyArray]:
    """Scores (count, C) and labels (count,)."""
    scores, target = np.asarray(scores), np.asarray(target)
    wanted = (*scores.shape[:1], *scores.shape[2:])
    if scores.ndim > 2 and wanted != target.shape == scores.shape[:-1]:
        scores, wanted = np.moveaxis(scores, -1, 1), target.shape
    if scores.ndim < 2 or scores.shape[1] < 2:
        raise ShapeError(
            f"Accuracy needs scores of shape (batch, classes, ...), but got {scores.shape}. "
            "For one score per example, use binary_accuracy."
        )
    labels = target.argmax(1) if target.shape == scores.shape else target
    if labels.shape not in (wanted, (wanted[0], 1, *wanted[1:])):
        raise ShapeError(f"Scores {scores.shape} need labels {wanted}, but got {target.shape}.")
    if scores.ndim > 2:
        scores = np.moveaxis(scores, 1, -1).reshape(-1, scores.shape[1])
    counted = (labels := labels.ravel()) >= 0
    return (scores, labels) if counted.all() else (scores[counted], labels[counted])


def _matching(prediction: ArrayLike, target: ArrayLike) -> tuple[NumpyArray, NumpyArray]:
    prediction, target = np.asarray(prediction), np.asarray(target, np.float64)
    if prediction.squeeze().shape != target.squeeze().shape:
        raise ShapeError(f"The prediction is {prediction.shape}, but the target {target.shape}.")
    return prediction, target.reshape(prediction.shape)
