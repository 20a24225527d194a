"""A fully connected layer as a function."""

from numpy.typing import ArrayLike

from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import ShapeError

__all__ = ["linear"]


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Tensor:
    """x @ weight.T + bias, for a weight (out_features, in_features), as in PyTorch.

    An Embedding's table has that layout. `layer.Linear` holds the transpose, so pass its `W.T`.
    """
    x, weight = as_tensor(x), as_tensor(weight)
    if weight.ndim not in (1, 2) or x.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            f"linear needs a weight (out_features, in_features) for x {x.shape}, but got "
            f"{weight.shape}. For a layer.Linear's W, pass W.T or write x @ W + b."
        )
    return x @ weight.T if bias is None else x @ weight.T + bias
