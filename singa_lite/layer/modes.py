"""Training mode as one thread sees it while it evaluates."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

evaluation_modes: ContextVar[dict[int, bool] | None] = ContextVar("evaluation_modes", default=None)
"""During `predict` and `evaluate`, what this thread has assigned to `training`, by layer id."""


@contextmanager
def lasting_modes() -> Iterator[None]:
    """A mode that is assigned inside goes to the layer itself, even during an evaluation."""
    token = evaluation_modes.set(None)
    try:
        yield
    finally:
        evaluation_modes.reset(token)
