"""The rows of the table, a file per family. Importing this package registers them."""

from onnx_io.operators import elementwise, layout, networks, reductions

__all__ = ["elementwise", "layout", "networks", "reductions"]
