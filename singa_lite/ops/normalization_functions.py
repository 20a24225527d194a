"""Normalisation as functions. A `scale` that is left out is ones, and a `bias` zeros."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from singa_lite.backend import Shape
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.axes import filled
from singa_lite.ops.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


def _or_filled(given: ArrayLike | None, value: float, x: Tensor, shape: Shape) -> Tensor:
    return filled(value, x, shape) if given is None else as_tensor(given)


def _per_channel(x: Tensor, scale: ArrayLike | None, bias: ArrayLike | None) -> list[Tensor]:
    return [_or_filled(scale, 1, x, x.shape[1:2]), _or_filled(bias, 0, x, x.shape[1:2])]


def _last_axes(x: Tensor, normalized_shape: int | Sequence[int]) -> Shape:
    shape = sizes_of([normalized_shape])
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"Normalising over {shape} needs those sizes at the end of {x.shape}.")
    return shape


def batch_norm(
    x: ArrayLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    *,
    decay: float = 0.9,
    epsilon: float = 1e-5,
) -> Tensor:
    """Normalise each channel of x (N, C, ...) by the running statistics.

    With `training` it uses the batch's own, and updates any running ones in place. `decay` weights
    their old values: it is `layer.BatchNorm`'s momentum, and 1 less PyTorch's.
    """
    x = as_tensor(x)
    op, affine = BatchNorm(epsilon, decay, training, unbiased=True), _per_channel(x, scale, bias)
    if running_mean is None and running_var is None and training:
        ones, zeros = _per_channel(x, None, None)
        return BatchNorm(epsilon, training=True).apply(x, *affine, zeros, ones)[0]
    if running_mean is None or running_var is None:
        raise ArgumentError("batch_norm needs both running statistics, or in training neither.")
    if training and not (isinstance(running_mean, Tensor) and isinstance(running_var, Tensor)):
        raise ArgumentError("batch_norm updates its running statistics, so they must be Tensors.")
    return op.tracking(x, affine[0], affine[1], running_mean, running_var)


def layer_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardise x over its last axes, whose sizes are `normalized_shape`."""
    x = as_tensor(x)
    shape = _last_axes(x, normalized_shape)
    return LayerNorm(-len(shape), epsilon)(x, _or_filled(scale, 1, x, shape), bias)


def rms_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    scale: ArrayLike | None = None,
    epsilon: float = 2.0**-23,
) -> Tensor:
    """Divide x by its root mean square over the last axes, whose sizes are `normalized_shape`."""
    x = as_tensor(x)
    shape = _last_axes(x, normalized_shape)
    return RMSNorm(-len(shape), epsilon)(x, _or_filled(scale, 1, x, shape))


def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardise each sample of x (N, C, ...) over each of `num_groups` groups of channels."""
    x = as_tensor(x)
    return GroupNorm(num_groups, epsilon)(x, *_per_channel(x, scale, bias))


def instance_norm(
    x: ArrayLike,
    *,  # PyTorch's next two arguments are running statistics.
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardise each channel of each sample of x (N, C, *size)."""
    x = as_tensor(x)
    return InstanceNorm(epsilon)(x, *_per_channel(x, scale, bias))
