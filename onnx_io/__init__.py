"""ONNX models in and out of singa_lite."""

from onnx_io.errors import ExportError, InputError, ModelError
from onnx_io.exporting import save, to_onnx
from onnx_io.importing import ImportedModel, load

__all__ = ["ExportError", "ImportedModel", "InputError", "ModelError", "load", "save", "to_onnx"]
