"""Changing an image's size. Each axis in turn becomes a weighted sum of gathered neighbours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from singa_lite import dtypes
from singa_lite.backend import NumpyArray, Shape
from singa_lite.core.composite import Composite
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.activations import clip
from singa_lite.ops.indexing import Gather
from singa_lite.ops.logic import where
from singa_lite.ops.tiling import repeat
from singa_lite.ops.unary import rounde

__all__ = ["Resize", "interpolate", "upsample"]

_ROUNDINGS: dict[str, Callable[[NumpyArray], NumpyArray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Resize(Composite, cached=True):
    """ONNX's Resize: to `sizes`, or else by `scales`, with one entry for every axis.

    Given both, `sizes` is the result's shape and `scales` places the samples. `mode` is "nearest",
    "linear" or "cubic". The other settings are ONNX's too.
    """

    scales: tuple[float, ...] | None = None
    sizes: Shape | None = None
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    roi: tuple[float, ...] | None = None
    extrapolation_value: float = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if self.mode not in ("nearest", "linear", "cubic") or self.nearest_mode not in _ROUNDINGS:
            raise ArgumentError(
                "needs a mode of 'nearest', 'linear' or 'cubic', and a nearest_mode among "
                f"{', '.join(_ROUNDINGS)}."
            )
        y, blanks = x, []
        for axis, (length, size, scale) in enumerate(self.extents(x.held.shape)):
            if length == size and scale == 1 and self._region(axis) == (0, 1):
                continue
            sources = self._sources(axis, length, size, scale)
            y = self._resampled(y, axis, sources, scale)
            if self.coordinate_transformation_mode == "tf_crop_and_resize":
                blanks.append(_along((sources < 0) | (sources > length - 1), axis, x))
        if y.dtype != x.dtype and not dtypes.is_float(x.dtype):
            y = rounded_to(x.dtype, y)
        for blank in blanks:
            y = where(blank, self.extrapolation_value, y)
        return y.astype(x.dtype)

    def extents(self, shape: Shape) -> list[tuple[int, int, float]]:
        """For each axis: its length before and after, and the scale."""
        asked = self.sizes and tuple(map(int, self.sizes))  # While exporting, they may be Sizes.
        given: Sequence[float] = self.scales or asked or ()
        if len(given) != len(shape) or len(self.roi or shape * 2) != 2 * len(shape):
            raise ShapeError(f"needs a scale or a size for each axis of {shape}.")
        if not all(0 < n < math.inf or (n == 0 == length) for n, length in zip(given, shape)):
            raise ArgumentError("needs positive scales or sizes.")
        # In float32, as a file's scales are: 10 * 0.7 must not round down to 6.
        sizes = asked or [float(np.float32(n) * np.float32(s)) for n, s in zip(shape, given)]
        if any(size and not n for n, size in zip(shape, sizes)):
            raise ShapeError(f"needs elements to resample, but got {shape}.")
        scales = self.scales or [size / n if n else 1 for n, size in zip(shape, sizes)]
        return list(zip(shape, map(int, sizes), scales))

    def _region(self, axis: int) -> tuple[float, ...]:
        crops = self.roi and self.coordinate_transformation_mode == "tf_crop_and_resize"
        return self.roi[axis :: len(self.roi) // 2] if self.roi and crops else (0, 1)

    def _sources(self, axis: int, length: int, size: int, scale: float) -> NumpyArray:
        """Where each output position lies among the input's."""
        i, (start, end) = np.arange(size, dtype=np.float64), self._region(axis)
        centred, fraction = (i + 0.5) / scale - 0.5, i / max(size - 1, 1)
        placements = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (length - size / scale) / 2,
            "pytorch_half_pixel": centred * (size > 1),
            "tf_half_pixel_for_nn": centred + 0.5,
            "align_corners": fraction * (length - 1),
            "asymmetric": i / scale,
            "tf_crop_and_resize": (start + (fraction + (size == 1) / 2) * (end - start))
            * (length - 1),
        }
        if self.coordinate_transformation_mode not in placements:
            raise ArgumentError(f"needs a coordinate mode among {', '.join(placements)}.")
        # Snap to whole and half positions, so that rounding error cannot pick another neighbour.
        sources = placements[self.coordinate_transformation_mode]
        halves = np.rint(2 * sources) / 2
        return np.where(np.isclose(sources, halves, rtol=1e-7, atol=1e-7), halves, sources)

    def _resampled(self, x: Tensor, axis: int, sources: NumpyArray, scale: float) -> Tensor:
        length = x.held.shape[axis]
        if self.mode == "nearest":
            nearest = _ROUNDINGS[self.nearest_mode](sources).clip(0, length - 1).astype(np.int64)
            times = len(nearest) // length
            if np.array_equal(nearest, np.arange(length).repeat(times)):
                return repeat(x, times, axis)  # Its gradient is a sum rather than a scatter.
            return Gather(axis)(x, nearest)
        stretch = min(scale, 1) if self.antialias and len(sources) else 1
        reach = math.ceil((2 if self.mode == "cubic" else 1) / stretch)
        taps = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, 1 + reach)
        weights = self._kernel(np.abs(taps - sources[:, None]) * stretch)
        if self.exclude_outside:
            weights *= (taps >= 0) & (taps < length)
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-30)
        x = x if dtypes.is_float(x.dtype) else x.astype(dtypes.float32)
        neighbours = Gather(axis)(x, taps.clip(0, length - 1))
        return (neighbours * _along(weights.astype(x.dtype), axis, x)).sum(axis + 1)

    def _kernel(self, distance: NumpyArray) -> NumpyArray:
        """The triangle, or Keys's cubic."""
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        a, far = self.cubic_coeff_a, np.minimum(distance, 2)
        near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
        return np.where(distance <= 1, near, a * (far - 1) * (far - 2) ** 2)


def rounded_to(dtype: dtypes.DType, x: Tensor) -> Tensor:
    """The nearest values that an integer `dtype` can hold."""
    return clip(rounde(x), *map(float, dtypes.extremes(dtype))).astype(dtype)


def _along(values: NumpyArray, axis: int, x: Tensor) -> Tensor:
    """`values` shaped to broadcast from `axis` of x."""
    return Tensor(values.reshape(*values.shape, *[1] * (x.ndim - axis - 1)))


def upsample(x: ArrayLike, mode: str, scales: Sequence[float]) -> Tensor:
    """SINGA's and ONNX's Upsample: one scale for every axis, with the first samples aligned."""
    return Resize(tuple(map(float, scales)), None, mode, "asymmetric", "floor")(x)


def interpolate(
    x: ArrayLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """Resize the spatial axes of x (N, C, *size) as PyTorch does, to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear" or "cubic". "bilinear", "trilinear" and "bicubic"
    mean the last two.
    """
    x = as_tensor(x)
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate needs either a size or a scale_factor.")
    scales = sizes = None
    if size is not None:
        given = sizes_of([size])
        sizes = (*x.shape[:2], *(given * (x.ndim - 2) if len(given) == 1 else given))
    else:
        factors = np.atleast_1d(np.asarray(scale_factor, float)).tolist()
        scales = (1.0, 1.0, *(factors * (x.ndim - 2) if len(factors) == 1 else factors))
    if mode == "nearest":
        return Resize(scales, sizes, mode, "asymmetric", "floor")(x)
    if mode == "nearest-exact":
        return Resize(scales, sizes, nearest_mode="round_prefer_ceil")(x)
    return Resize(
        scales,
        sizes,
        mode.removeprefix("bi").removeprefix("tri"),
        "align_corners" if align_corners else "half_pixel",
        cubic_coeff_a=-0.5 if antialias else -0.75,
        exclude_outside=antialias,
        antialias=antialias,
    )(x)
