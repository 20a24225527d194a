"""Reading ONNX files as Models."""

from onnx_io.importing.loading import load
from onnx_io.importing.model import ImportedModel

__all__ = ["ImportedModel", "load"]
