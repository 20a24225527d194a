"""Lining up a batch's scores with its real labels, for metrics."""

import numpy as np

from singa_lite.backend import NumpyArray
from singa_lite.errors import ArgumentError, ShapeError


def rows_and_labels(
    scores: NumpyArray, target: NumpyArray, class_axis: int | None, ignore_index: int | None
) -> tuple[NumpyArray, NumpyArray]:
    """Scores (count, C) and labels (count,). A target of the scores' shape holds one-hot rows."""
    axis = _class_axis(scores, target, class_axis)
    classes = scores.shape[axis]
    if target.shape == scores.shape:
        labels = np.where(target.any(axis), target.argmax(axis), -1).ravel()
    else:
        labels = target.ravel().astype(np.int64, copy=False)
    rows = scores if scores.ndim == 2 and axis == 1 else np.moveaxis(scores, axis, -1)
    rows = rows.reshape(-1, classes)
    if not (is_real := _are_real(labels, ignore_index)).all():
        rows, labels = rows[is_real], labels[is_real]
    _check_labels(labels, classes)
    return rows, labels


def scores_and_answers(
    scores: NumpyArray, target: NumpyArray, ignore_index: int | None
) -> tuple[NumpyArray, NumpyArray]:
    """For one score for each 0 or 1 of the target: the scores (count,), and as many bools."""
    scores, target = matching(scores, target)
    is_real = _are_real(target, ignore_index)
    _check_labels(target[is_real], 2)
    return scores[is_real], target[is_real] > 0.5


def matching(prediction: NumpyArray, target: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    if prediction.squeeze().shape != target.squeeze().shape:
        raise ShapeError(f"The prediction is {prediction.shape}, but the target {target.shape}.")
    return prediction, target.astype(np.float64).reshape(prediction.shape)


def _are_real(labels: NumpyArray, ignore_index: int | None) -> NumpyArray:
    return labels >= 0 if ignore_index is None else (labels >= 0) & (labels != ignore_index)


def _check_labels(labels: NumpyArray, classes: int) -> None:
    if labels.size and labels.max() >= classes:
        raise ArgumentError(
            f"A metric got the label {labels.max():g}, but there are only {classes} classes. If "
            "it marks padding, give it to the loss or to the metric's class as `ignore_index`."
        )


def _class_axis(scores: NumpyArray, target: NumpyArray, given: int | None) -> int:
    if given is not None and not -scores.ndim <= given < scores.ndim:
        raise ShapeError(f"class_axis is {given}, but the scores have shape {scores.shape}.")
    axes = {1, scores.ndim - 1} if given is None else {given % scores.ndim}
    candidates = [axis for axis in axes if scores.ndim > 1 and scores.shape[axis] > 1]
    if not candidates:
        raise ShapeError(
            f"This metric needs scores of shape (batch, classes, ...), but got {scores.shape}. "
            "For one score per example, use binary_accuracy."
        )
    fitting = [axis for axis in candidates if _fits(scores, target, axis)]
    if len(fitting) == 1:
        return fitting[0]
    if fitting and not target.any() and target.shape == scores.shape:
        return fitting[0]  # There is no real label, whichever it is.
    if fitting:
        raise ShapeError(
            f"With a target {target.shape}, the classes of scores {scores.shape} could be on axis "
            "1 or on the last. Say which, as in metrics=[metrics.Accuracy(class_axis=-1)]."
        )
    if target.shape == scores.shape:
        raise ShapeError(
            f"A target of the scores' shape {scores.shape} must have one class in each row. For "
            "several labels at once, use binary_accuracy or a function of your own."
        )
    wanted = " or ".join(str(scores.shape[:axis] + scores.shape[axis + 1 :]) for axis in candidates)
    raise ShapeError(f"Scores {scores.shape} need labels {wanted}, but got {target.shape}.")


def _fits(scores: NumpyArray, target: NumpyArray, axis: int) -> bool:
    """Whether the target has labels, or rows that add up to 1 or 0, for classes on `axis`."""
    if target.shape == scores.shape:
        totals = target.sum(axis, dtype=np.float64)
        return bool(((np.abs(totals - 1) < 0.01) | (totals == 0)).all())
    before, after = scores.shape[:axis], scores.shape[axis + 1 :]
    return target.shape in ((*before, *after), (*before, 1, *after))
