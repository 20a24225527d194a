"""The errors of import and export."""

from singa_lite.errors import SingaError


class ModelError(SingaError, ValueError):
    """An ONNX file cannot be read or run."""


class ExportError(SingaError, ValueError):
    """A model cannot be written as ONNX."""


class InputError(ModelError):
    """A call's arguments are not the inputs that the file declares."""
