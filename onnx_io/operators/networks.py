"""Products, convolution, pooling and dropout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx_io.table import Mapping, Node, add, reads, setting
from singa_lite import Tensor
from singa_lite import autograd as ag

if TYPE_CHECKING:
    pass

add(
    Mapping(ag.MatMul, "MatMul"),
    Mapping(ag.Gemm, "Gemm"),
    Mapping(ag.Conv, "Conv"),
    Mapping(ag.ConvTranspose, "ConvTranspose"),
    Mapping(ag.MaxPool, "MaxPool"),
    Mapping(ag.AveragePool, "AveragePool"),
    Mapping(ag.GlobalAveragePool, "GlobalAveragePool"),
)


@reads("Dropout")
def read_dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> Tensor:
    given = node["ratio"] if ratio is None else setting(ratio)
    return ag.dropout(x, 0.5 if given is None else given)
