"""The determinant."""

from onnx_io.errors import ModelError
from onnx_io.operators.axes import filled, positions
from onnx_io.table import Node, reads
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.ops.normalization import widened


@reads("Det")
def read_det(node: Node, x: Tensor) -> Tensor:
    """By elimination. Pivoting on the largest entry keeps a singular matrix's gradient right."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ModelError(f"It needs square matrices, but got {x.shape}.")
    rest, batch = widened(x), x.shape[:-2]
    product = filled(1, rest, (*batch, 1, 1))
    for n in range(x.shape[-1], 0, -1):
        largest = abs(rest).reshape(*batch, 1, n * n).argmax(-1, keepdims=True)
        for axis, chosen in (-2, largest // n), (-1, largest % n):
            own = positions(n, axis, 2)
            swapped = ag.where(own == 0, chosen, ag.where(own == chosen, 0, own))
            rest = ag.take_along_axis(rest, swapped.broadcast_to(rest.shape), axis)
            product = ag.where(chosen == 0, product, -product)
        pivot = rest[..., :1, :1]
        product = product * pivot
        rest = rest[..., 1:, 1:] - rest[..., 1:, :1] * rest[..., :1, 1:] / (pivot + (pivot == 0))
    return product.reshape(batch).astype(x.dtype)
