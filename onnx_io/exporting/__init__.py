"""Writing models as ONNX."""

from onnx_io.exporting.api import save, to_onnx

__all__ = ["save", "to_onnx"]
