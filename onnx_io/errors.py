"""The errors of import and export."""

from singa_lite.errors import SingaError


def printable(text: str) -> str:
    """With control characters spelled out, so that none can steer the terminal or start a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class _QuotingError(SingaError, ValueError):
    """Its message may hold text from a file."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ModelError(_QuotingError):
    """An ONNX file cannot be read or run."""


class ExportError(_QuotingError):
    """A model cannot be written as ONNX."""


class InputError(ModelError):
    """A call's arguments are not the inputs that the file declares."""
