"""Operators that raise for bad values. A compiled step makes these checks without leaving it."""

from dataclasses import dataclass

from singa_lite import backend
from singa_lite.backend import Array
from singa_lite.core.operator import Builtin, Grads
from singa_lite.core.tensor import Tensor

__all__ = ["Check", "CheckBounds"]


@dataclass(frozen=True)
class Check(Builtin):
    """x, or `error` if the bools `holds` are not all true. "{}" in `message` shows the culprit."""

    error: type[Exception]
    message: str

    def forward(self, x: Array, holds: Array) -> Array:
        return backend.check(x, holds, error=self.error, message=self.message)

    def backward(self, dy: Tensor, y: Tensor, x: Tensor, holds: Tensor) -> Grads:
        return dy, None


@dataclass(frozen=True)
class CheckBounds(Builtin):
    """The indices as int64, negative ones counted back from `high`; or an IndexError.

    `subject` starts the error's message, as in "Gather needs indices". It must name no size,
    since one plan serves them all.
    """

    low: int
    high: int
    subject: str
    size_fields = ("low", "high")

    def forward(self, indices: Array) -> Array:
        return backend.check_bounds(indices, low=self.low, high=self.high, subject=self.subject)
