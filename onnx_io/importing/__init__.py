"""Reading ONNX files as Models."""

from onnx_io.importing.model import ImportedModel
from onnx_io.importing.sources import load

__all__ = ["ImportedModel", "load"]
