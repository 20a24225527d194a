"""The errors that singa_lite raises. Each is also the built-in error that Python would use."""


class SingaError(Exception):
    """The base of every error below."""


class ShapeError(SingaError, ValueError):
    """Shapes do not fit an operator, or each other."""


class DTypeError(SingaError, TypeError):
    """An operator cannot work on this dtype."""


class BoundsError(SingaError, IndexError):
    """An index or a label is out of range."""


class ArgumentError(SingaError, ValueError):
    """A setting has a value that means nothing."""


class GradientError(SingaError, RuntimeError):
    """A gradient cannot be computed, or would be wrong."""


class StateError(SingaError, RuntimeError):
    """An object is not ready for what was asked of it."""


class NonFiniteError(SingaError, FloatingPointError):
    """A value became NaN or infinite."""


class CheckpointError(SingaError, ValueError):
    """A checkpoint cannot be read, or does not fit the model."""


class DistributedError(SingaError, RuntimeError):
    """The processes of a job cannot work together."""


class EagerFallbackWarning(UserWarning):
    """A compiled function runs in eager mode, which is slower and gives the same result."""
