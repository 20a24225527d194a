"""Noticing probabilities that are taken for logits, as the output of an imported classifier can be.

The mark is on the Tensor object, so it costs no look at the values, and no break in graph mode.
"""

import warnings
from weakref import WeakValueDictionary

from singa_lite.callers import users_line
from singa_lite.core.tensor import Tensor

_marked: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def mark_as_probabilities(tensor: Tensor) -> None:
    _marked[id(tensor)] = tensor


def warn_if_probabilities(logits: object) -> None:
    if _marked.get(id(logits)) is logits:
        line = users_line()
        warnings.warn_explicit(
            "softmax_cross_entropy needs logits, but got the output of a file that ends in "
            "Softmax, so the loss is wrong and the model barely learns. Use cross_entropy, or cut "
            "the file before its Softmax with onnx_io.load(..., outputs=...).",
            UserWarning,
            *line,
            registry=globals().setdefault("__warningregistry__", {}),  # Once, not on every step.
        )
