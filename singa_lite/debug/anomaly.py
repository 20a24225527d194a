"""Finding the operator that makes the first NaN."""

import numpy as np

from singa_lite import dtypes
from singa_lite.callers import SourceLine, users_line
from singa_lite.core.observers import Event, Observer
from singa_lite.core.operator import Grads
from singa_lite.debug.watcher import Watcher
from singa_lite.errors import NonFiniteError

__all__ = ["detect_anomaly"]


class _AnomalyDetector(Watcher):
    needs_values = True

    def locate(self) -> SourceLine:
        return users_line()

    def outermost_finished(self, event: Event, results: Grads) -> None:
        if _has_nan(results):
            op, line = self.source
            subject = f"The backward of {op!r}" if event.call else repr(op)
            verb = "was given" if _has_nan(event.inputs) else "made"
            place = f"at {line}" if line else "before detect_anomaly() began"
            raise NonFiniteError(f"{subject} {verb} the first NaN. It was called {place}.")


def _has_nan(tensors: Grads) -> bool:
    arrays = [x.held for x in tensors if x is not None and dtypes.is_float(x.dtype)]
    return any(isinstance(array, np.ndarray) and np.isnan(array).any() for array in arrays)


def detect_anomaly() -> Observer:
    """Raise NonFiniteError at the first NaN, forward or backward, naming the operator and line.

    It is a context. Compiled functions keep no values to look at, so they run eagerly meanwhile.
    """
    return _AnomalyDetector()
