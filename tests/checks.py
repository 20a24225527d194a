"""Comparisons that many tests share."""

import numpy as np
import onnxruntime

from singa_lite import autograd
from singa_lite.debug.gradcheck import gradients_of as gradients_of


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


def check_gradient(function, tensors, order=1):
    if any(x.requires_grad for x in tensors):
        autograd.gradcheck(function, tensors, order=order, rtol=1e-5, fast_mode=True)
