"""Comparisons that many tests share."""

import numpy as np
import onnxruntime

from singa_lite import Tensor, autograd


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_close(got, want, tolerance=2e-5):
    """Equal shapes, and values within `tolerance` of the largest finite one, or of 1."""
    got, want = as_list(got), as_list(want)
    assert len(got) == len(want)
    for a, b in zip(map(np.asarray, got), map(np.asarray, want)):
        assert a.shape == b.shape
        if a.dtype.kind in "iub" and b.dtype.kind in "iub":
            np.testing.assert_array_equal(a, b)
        else:
            a, b = a.astype(np.float64), b.astype(np.float64)
            scale = np.abs(b[np.isfinite(b)]).max(initial=1.0)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def run_in_onnxruntime(proto, arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {value.name: x for value, x in zip(session.get_inputs(), arrays)})


def weighted_sum(outputs):
    """One number that every differentiable output has its own effect on, or None."""
    rng = np.random.default_rng(1)
    terms = [
        (y * rng.standard_normal(y.held.shape).astype(y.dtype)).sum()
        for y in as_list(outputs)
        if y is not None and y.dtype.kind == "f"
    ]
    return sum(terms[1:], terms[0]) if terms else None


def gradients_of(function, create_graph=False):
    """The gradients of `weighted_sum(function(...))`, with zeros where none arrives."""

    def gradients(*xs):
        wanted = [x for x in xs if x.requires_grad]
        total = weighted_sum(function(*xs))
        found = [None] * len(wanted)
        if total is not None and total.requires_grad:
            found = autograd.grad(total, wanted, create_graph=create_graph, allow_unused=True)
        return [
            Tensor(np.zeros(x.shape, x.dtype)) if g is None else g for x, g in zip(wanted, found)
        ]

    return gradients


def check_gradient(function, tensors, order=1):
    """Compare with central differences along a random direction, then repeat on the gradient."""
    rng, step = np.random.default_rng(2), 1e-6
    wanted = [i for i, x in enumerate(tensors) if x.requires_grad]
    if weighted_sum(function(*tensors)) is None:
        return
    for i, gradient in zip(wanted, gradients_of(function)(*tensors)):
        direction = rng.standard_normal(tensors[i].shape)

        def value_at(distance, i=i, direction=direction):
            moved = Tensor(tensors[i].numpy() + distance * direction, np.float64, None, True)
            return weighted_sum(function(*tensors[:i], moved, *tensors[i + 1 :])).item()

        assert gradient.shape == tensors[i].shape and gradient.dtype == tensors[i].dtype
        slope = (value_at(step) - value_at(-step)) / (2 * step)
        np.testing.assert_allclose((gradient.numpy() * direction).sum(), slope, 1e-5, 1e-6)
    if order > 1:
        check_gradient(gradients_of(function, create_graph=True), tensors, order - 1)
