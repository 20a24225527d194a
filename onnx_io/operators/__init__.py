"""The rows of the table, a file per family. Importing this package registers them."""

from onnx_io.operators import (
    activations,
    attention,
    elementwise,
    gradients,
    layout,
    networks,
    normalization,
    recurrent,
    reductions,
    resize,
    selection,
    sizes,
)

__all__ = [
    "activations",
    "attention",
    "elementwise",
    "gradients",
    "layout",
    "networks",
    "normalization",
    "recurrent",
    "reductions",
    "resize",
    "selection",
    "sizes",
]
