"""Functions of square matrices."""

from onnx_io.builder import Builder
from onnx_io.table import Node, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag


@reads("Det")
def read_det(node: Node, x: Tensor) -> Tensor:
    return ag.det(x)


@writes(ag.Det, since=11)
def write_det(builder: Builder, op: ag.Det, x: str) -> str | None:
    runs_in_onnxruntime = builder.dtype(x) == dtypes.float32
    return builder.node("Det", x) if runs_in_onnxruntime else None
