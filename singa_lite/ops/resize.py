"""Changing an image's size. Each axis in turn becomes a weighted sum of gathered neighbours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from singa_lite import backend, dtypes
from singa_lite.backend import Array, Shape, Size, same
from singa_lite.core.composite import Composite
from singa_lite.core.context import context
from singa_lite.core.tensor import Tensor, as_tensor, sizes_of
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.activations import clip
from singa_lite.ops.indexing import Gather
from singa_lite.ops.logic import where
from singa_lite.ops.tiling import repeat
from singa_lite.ops.unary import rounde

__all__ = ["Resize", "interpolate", "upsample"]

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: backend.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: backend.floor(x + 0.5),
    "floor": backend.floor,
    "ceil": backend.ceil,
}
_EVENLY_PLACED = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
"""With a whole scale, these place each input's samples alike, whatever the length."""


class Extent(NamedTuple):
    """What happens to one axis. `scale` is None where the two lengths decide it."""

    length: int
    size: int
    scale: float | None

    def times(self) -> int | None:
        """The scale, if it is a whole number at every length."""
        times = backend.hint(self.size) // max(backend.hint(self.length), 1)
        is_whole = self.scale in (None, times) and same(self.size, times * self.length)
        return times if is_whole else None

    def ratio(self) -> Array:
        if self.scale is not None:
            return _number(self.scale)
        return _number(self.size) / _number(self.length)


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
    size_fields = ("sizes",)

    def forward(self, x: Tensor) -> Tensor:
        if self.mode not in ("nearest", "linear", "cubic") or self.nearest_mode not in _ROUNDINGS:
            raise ArgumentError(
                "needs a mode of 'nearest', 'linear' or 'cubic', and a nearest_mode among "
                f"{', '.join(_ROUNDINGS)}."
            )
        y, blanks = x, []
        for axis, extent in enumerate(self.extents(x.held.shape)):
            is_kept = extent.scale in (None, 1) and extent.length == extent.size
            if is_kept and self._region(axis) == (0, 1):
                continue
            y = self._resampled(y, axis, extent)
            if self.coordinate_transformation_mode == "tf_crop_and_resize":
                sources = self._sources(axis, extent)
                outside = (sources < 0) | (sources > _number(extent.length - 1))
                blanks.append(_along(outside, axis, x))
        if y.dtype != x.dtype and not dtypes.is_float(x.dtype):
            y = rounded_to(x.dtype, y)
        for blank in blanks:
            y = where(blank, self.extrapolation_value, y)
        return y.astype(x.dtype)

    def extents(self, shape: Shape) -> list[Extent]:
        given: Sequence[float] = self.scales or self.sizes or ()
        if len(given) != len(shape) or len(self.roi or shape * 2) != 2 * len(shape):
            raise ShapeError(f"needs a scale or a size for each axis of {shape}.")
        if not all(0 < n < math.inf or (n == 0 == length) for n, length in zip(given, shape)):
            raise ArgumentError("needs positive scales or sizes.")
        sizes = self.sizes or [*map(_scaled, shape, given)]
        if context.interpreter.exporting:  # Its tables are constants in the file.
            sizes = backend.resolved(sizes)
        if any(size and not n for n, size in zip(shape, sizes)):
            raise ShapeError(f"needs elements to resample, but got {shape}.")
        return [*map(Extent, shape, sizes, self.scales or [None] * len(shape))]

    def _region(self, axis: int) -> tuple[float, ...]:
        crops = self.roi and self.coordinate_transformation_mode == "tf_crop_and_resize"
        return self.roi[axis :: len(self.roi) // 2] if self.roi and crops else (0, 1)

    def _sources(self, axis: int, extent: Extent) -> Array:
        """Where each output position lies among the input's."""
        length, size, scale = extent.length, extent.size, extent.ratio()
        i, last = backend.iota(length=size, dtype=dtypes.float64), _number(length - 1)
        centred, fraction = (i + 0.5) / scale - 0.5, i / _number(max(size - 1, 1))
        start, end = self._region(axis)
        placements: dict[str, Callable[[], Array]] = {
            "half_pixel": lambda: centred,
            "half_pixel_symmetric": lambda: centred + (_number(length) - _number(size) / scale) / 2,
            "pytorch_half_pixel": lambda: centred * float(size > 1),
            "tf_half_pixel_for_nn": lambda: centred + 0.5,
            "align_corners": lambda: fraction * last,
            "asymmetric": lambda: i / scale,
            "tf_crop_and_resize": lambda: (
                (start + (fraction + (size == 1) / 2) * (end - start)) * last
            ),
        }
        if self.coordinate_transformation_mode not in placements:
            raise ArgumentError(f"needs a coordinate mode among {', '.join(placements)}.")
        # Snap to whole and half positions, so that rounding error cannot pick another neighbour.
        sources = placements[self.coordinate_transformation_mode]()
        halves = backend.rint(2 * sources) / 2
        is_close = backend.absolute(sources - halves) <= 1e-7 * (1 + backend.absolute(halves))
        return backend.where(is_close, halves, sources)

    def _nearest(self, axis: int, extent: Extent) -> Array:
        return _inside(_ROUNDINGS[self.nearest_mode](self._sources(axis, extent)), extent.length)

    def _only_repeats(self, axis: int, times: int) -> bool:
        """Whether the nearest neighbours are each input, `times` over. A short axis shows it."""
        if self.coordinate_transformation_mode not in _EVENLY_PLACED:
            return False
        nearest = np.asarray(self._nearest(axis, Extent(3, 3 * times, times)))
        return np.array_equal(nearest, np.arange(3).repeat(times))

    def _resampled(self, x: Tensor, axis: int, extent: Extent) -> Tensor:
        if self.mode == "nearest":
            if (times := extent.times()) and self._only_repeats(axis, times):
                return repeat(x, times, axis)  # Its gradient is a sum rather than a scatter.
            return Gather(axis)(x, Tensor.wrap(self._nearest(axis, extent)))
        stretch = 1.0
        if self.antialias and extent.size:  # The count of taps then depends on the lengths.
            stretch = min(extent.scale or int(extent.size) / int(extent.length), 1)
        reach = math.ceil((2 if self.mode == "cubic" else 1) / stretch)
        sources = backend.reshape(self._sources(axis, extent), shape=(extent.size, 1))
        taps = backend.floor(sources) + np.arange(1.0 - reach, 1.0 + reach)
        weights = self._kernel(backend.absolute(taps - sources) * stretch)
        if self.exclude_outside:
            weights = backend.where((taps >= 0) & (taps < _number(extent.length)), weights, 0)
        weights = weights / backend.maximum(backend.sum(weights, axes=(1,)), 1e-30)
        x = x if dtypes.is_float(x.dtype) else x.astype(dtypes.float32)
        neighbours = Gather(axis)(x, Tensor.wrap(_inside(taps, extent.length)))
        return (neighbours * _along(backend.cast(weights, dtype=x.dtype), axis, x)).sum(axis + 1)

    def _kernel(self, distance: Array) -> Array:
        """The triangle, or Keys's cubic."""
        if self.mode == "linear":
            return backend.maximum(1 - distance, 0)
        a, far = self.cubic_coeff_a, backend.minimum(distance, 2)
        near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
        return backend.where(distance <= 1, near, a * (far - 1) * (far - 2) ** 2)


def _scaled(length: int, scale: float) -> int:
    """Rounded down in float32, as a file's scales are: 10 * 0.7 must not give 6."""
    numerator, denominator = float(np.float32(scale)).as_integer_ratio()
    if denominator == 1 or (isinstance(length, Size) and length * numerator < 2**24):
        return length * numerator // denominator  # float32 holds the product exactly.
    return int(np.float32(length) * np.float32(scale))


def _number(n: float) -> Array:
    return backend.scalar(n, dtypes.float64)


def _inside(positions: Array, length: int) -> Array:
    """Whole-numbered floats as indices, moved onto the axis where they lie beyond it."""
    clamped = backend.minimum(backend.maximum(positions, 0), length - 1)
    return backend.cast(clamped, dtype=dtypes.int64)


def rounded_to(dtype: dtypes.DType, x: Tensor) -> Tensor:
    """The nearest values that an integer `dtype` can hold."""
    return clip(rounde(x), *map(float, dtypes.extremes(dtype))).astype(dtype)


def _along(values: Array, axis: int, x: Tensor) -> Tensor:
    """`values` shaped to broadcast from `axis` of x."""
    return Tensor.wrap(backend.reshape(values, shape=(*values.shape, *[1] * (x.ndim - axis - 1))))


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
