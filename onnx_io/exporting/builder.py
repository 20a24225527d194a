"""The builder's former place."""

from onnx_io.builder import Builder, NewerOpsetNeeded

__all__ = ["Builder", "NewerOpsetNeeded"]
