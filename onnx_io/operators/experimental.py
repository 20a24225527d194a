"""Operators that ONNX listed as experimental until opset 10, and that early converters wrote.

onnxruntime still runs them. They have no schema any more, so their defaults are given here.
"""

from onnx_io.errors import ModelError
from onnx_io.operators.layout import read_slice
from onnx_io.table import Node, reads
from singa_lite import Tensor
from singa_lite import autograd as ag

reads("DynamicSlice")(read_slice)


@reads("Affine")
def read_affine(node: Node, x: Tensor) -> Tensor:
    return ag.add(x * node.attributes.get("alpha", 1.0), node.attributes.get("beta", 0.0))


@reads("Scale", "ImageScaler")
def read_scale(node: Node, x: Tensor) -> Tensor:
    """ImageScaler adds a bias for each channel."""
    y = ag.mul(x, node.attributes.get("scale", 1.0))
    return y + Tensor(list(node["bias"]), x.dtype).reshape(-1, 1, 1) if node["bias"] else y


@reads("ScaledTanh", "ParametricSoftplus")
def read_scaled_activation(node: Node, x: Tensor) -> Tensor:
    activation = ag.tanh if node.op_type == "ScaledTanh" else ag.softplus
    return ag.mul(activation(x * float(node["beta"])), float(node["alpha"]))


@reads("Crop")
def read_crop(node: Node, x: Tensor) -> Tensor:
    """`scale` is the result's height and width. Without it, `border` comes off all four sides."""
    left, top, right, bottom = node["border"]
    _, _, height, width = x.shape
    rows, columns = node["scale"] or (height - top - bottom, width - left - right)
    if min(left, top, rows, columns) < 0 or top + rows > height or left + columns > width:
        raise ModelError(f"Its border and scale do not fit images of shape {x.shape}.")
    return x[:, :, top : top + rows, left : left + columns]
