"""Normalisation."""

import math
from dataclasses import dataclass

from singa_lite import backend
from singa_lite.autograd.operator import Composite, Floating, Grads
from singa_lite.autograd.reductions import mean
from singa_lite.autograd.tensor import Tensor
from singa_lite.backend import Array, Shape
from singa_lite.dtypes import is_float
from singa_lite.errors import DTypeError, ShapeError

__all__ = ["BatchNorm", "Standardize"]


@dataclass(frozen=True)
class Standardize(Floating):
    """The core of every normalisation: (x - mean) / sqrt(variance + epsilon) over `axes`.

    It returns that, then the mean and the biased variance with `axes` left as size 1.
    """

    axes: Shape
    epsilon: float = 1e-5
    keeps = ("outputs",)
    materializes_gradients = False

    def forward(self, x: Array) -> tuple[Array, ...]:
        axes = backend.normalize_axes(self.axes, x.ndim)
        centre = mean(x, axes)
        centred = x - centre
        variance = mean(centred * centred, axes)
        scale = backend.divide(1, backend.sqrt(backend.add(variance, self.epsilon)))
        return centred * scale, centre, variance

    def backward(self, gradients: Grads, outputs: tuple[Tensor, ...], x: Tensor) -> Grads:
        (dy, d_mean, d_variance), (y, _, variance) = gradients, outputs
        count = math.prod(x.shape[axis] for axis in self.axes)
        deviation = (variance + self.epsilon).sqrt()
        terms = []
        if dy is not None:
            along_y = (dy * y).mean(self.axes, keepdims=True)
            terms.append((dy - dy.mean(self.axes, keepdims=True) - y * along_y) * (1 / deviation))
        if d_mean is not None:
            terms.append((d_mean / count).broadcast_to(x.shape))
        if d_variance is not None:
            terms.append(y * (d_variance * deviation * 2 / count))
        return (sum(terms[1:], terms[0]),)


@dataclass(frozen=True)
class BatchNorm(Composite):
    """Normalise each channel of x (N, C, ...), then apply `scale` and `bias`, all (C,).

    With `training`, it uses the batch's own statistics and also returns the new running mean and
    variance, in which `momentum` weights the old ones. `unbiased` corrects the batch's variance
    for that update, as SINGA and PyTorch do and ONNX does not.
    """

    epsilon: float = 1e-5
    momentum: float = 0.9
    training: bool = False
    unbiased: bool = False

    def forward(
        self, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
    ) -> Tensor | tuple[Tensor, ...]:
        if not is_float(x.dtype):
            raise DTypeError(f"needs floats, but got {x.dtype}. Convert it with astype.")
        shapes = [t.shape for t in (scale, bias, mean, variance)]
        if x.ndim < 2 or any(shape != x.shape[1:2] for shape in shapes):
            raise ShapeError(
                f"needs (batch, channels, ...) with {scale.size} channels, and one value per "
                f"channel in the rest, but got {x.shape} and {', '.join(map(str, shapes))}."
            )

        def per_channel(t: Tensor) -> Tensor:
            return t.astype(x.dtype).reshape(t.size, *[1] * (x.ndim - 2))

        if not self.training:
            factor = scale / (variance + self.epsilon).sqrt()
            return (x - per_channel(mean)) * per_channel(factor) + per_channel(bias)
        count = math.prod((x.shape[0], *x.shape[2:]))
        if count < 1 + self.unbiased:
            raise ShapeError(f"needs more values per channel to train on, but got {x.shape}.")
        y, centre, spread = Standardize((0, *range(2, x.ndim)), self.epsilon).apply(x)
        spread = spread * count / (count - 1) if self.unbiased else spread
        return (
            y * per_channel(scale) + per_channel(bias),
            mean * self.momentum + centre.flatten() * (1 - self.momentum),
            variance * self.momentum + spread.flatten() * (1 - self.momentum),
        )

    def tracking(
        self, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
    ) -> Tensor:
        """The normalised x. New running statistics are written into `mean` and `variance`."""
        y, *statistics = self.apply(x, scale, bias, mean, variance)
        for running, new in zip((mean, variance), statistics):
            running.data = new
        return y
