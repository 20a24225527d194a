import numpy as np
import pytest

import onnx_io
from singa_lite import Tensor, jit, layer
from singa_lite import autograd as ag
from singa_lite.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from tests.checks import assert_close, run_in_onnxruntime

torch = pytest.importorskip("torch")


def batch_of(frames, batch, labels, classes=5):
    rng = np.random.default_rng(frames)
    logits = 3 * rng.standard_normal((frames, batch, classes), "f")
    targets = rng.integers(1, classes - 1, (batch, labels))
    input_lengths = rng.integers(frames // 2, frames + 1, batch)
    return logits, targets, input_lengths, rng.integers(labels + 1, size=batch)


def ours(logits, *rest, **settings):
    loss = ag.ctc_loss(ag.log_softmax(logits, -1), *rest, **settings)
    return loss, *ag.grad(loss.sum(), [logits])


def theirs(logits, *rest, **settings):
    x = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    loss = torch.nn.functional.ctc_loss(x.log_softmax(-1), *map(torch.tensor, rest), **settings)
    return loss.detach(), *torch.autograd.grad(loss.sum(), [x])


def check(function, logits, *rest, **settings):
    got = function(Tensor(logits, requires_grad=True), *map(Tensor, rest), **settings)
    assert_close(got, theirs(logits, *rest, **settings), 1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_it_is_pytorchs_at_every_size(wrap):
    function = wrap(ours)
    for sizes in (12, 3, 3), (30, 4, 7), (400, 5, 60), (21, 6, 5), (1, 1, 0):
        check(function, *batch_of(*sizes))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_other_forms_of_the_arguments(reduction):
    logits, targets, input_lengths, lengths = batch_of(16, 3, 4)
    joined = np.concatenate([row[:n] for row, n in zip(targets, lengths)])
    check(ours, logits, joined, input_lengths, lengths, blank=4, reduction=reduction)
    check(ours, logits[:, 0], targets[0], 16, 4, reduction=reduction)
    log_probs = ag.log_softmax(logits, -1)
    loss = layer.CTCLoss(4, reduction)(log_probs, targets, tuple(input_lengths), list(lengths))
    assert_close(
        loss, theirs(logits, targets, input_lengths, lengths, blank=4, reduction=reduction)[0]
    )


def test_a_target_that_does_not_fit_gives_no_gradient():
    logits, rest = batch_of(4, 2, 3)[0], ([[1, 1, 1], [1, 2, 1]], [4, 4], [3, 3])
    check(ours, logits, *rest, zero_infinity=True)
    losses, gradient = ours(Tensor(logits, requires_grad=True), *rest, reduction="none")
    assert losses[0].item() == np.inf and not gradient[:, 0].any() and gradient[:, 1].all()


def test_minus_infinity_and_nan_in_padding_do_no_harm():
    log_probs = np.full((4, 1, 2), np.log(0.5), "f")
    log_probs[0, 0], log_probs[3] = [0, -np.inf], np.nan
    loss = ag.ctc_loss(x := Tensor(log_probs, requires_grad=True), [[1]], [3], [1])
    loss.backward()
    assert loss.item() == pytest.approx(-np.log(0.75))
    assert_close(x.grad[:, 0], -np.array([[3, 0], [1, 2], [1, 2], [0, 0]]) / 3)
    assert np.isnan(ag.ctc_loss(log_probs, [[1]], [4], [1]).item())


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (BoundsError, ([[1, 3]], [4], [2])),
        (BoundsError, ([[1, 2]], [5], [2])),
        (BoundsError, ([[1, 2]], [4], [3])),
        (ArgumentError, ([[1, 0]], [4], [2])),
        (ShapeError, ([1, 2, 1], [4], [2])),
        (ShapeError, ([[1, 2]], [4, 4], [2])),
        (DTypeError, ([[1.5]], [4], [1])),
    ],
)
def test_bad_arguments_are_refused(error, arguments):
    with pytest.raises(error, match="ctc_loss needs"):
        ag.ctc_loss(np.zeros((4, 1, 3), "f"), *arguments)


def test_an_exported_file_serves_other_sizes():
    axes = {"input_0": {0: "frames", 1: "batch"}, "input_1": {0: "batch", 1: "labels"}}
    axes |= {"input_2": {0: "batch"}, "input_3": {0: "batch"}}
    proto = onnx_io.to_onnx(ag.ctc_loss, [*map(Tensor, batch_of(12, 3, 4))], dynamic_axes=axes)
    other = batch_of(40, 5, 9)
    assert_close(run_in_onnxruntime(proto, other), ag.ctc_loss(*other))
