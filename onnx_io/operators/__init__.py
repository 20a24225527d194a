"""The rows of the table, a file per family. Importing this package registers them."""

from onnx_io.operators import (
    activations,
    attention,
    elementwise,
    layout,
    networks,
    normalization,
    recurrent,
    reductions,
    resize,
    selection,
)

__all__ = [
    "activations",
    "attention",
    "elementwise",
    "layout",
    "networks",
    "normalization",
    "recurrent",
    "reductions",
    "resize",
    "selection",
]
