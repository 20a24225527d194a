"""Respell convolutions in the forms that kernels take."""

import math
from dataclasses import replace
from operator import attrgetter

from singa_lite import backend
from singa_lite.backend import Array, Window
from singa_lite.backend.sizes import Dim, is_multiple, same, varies
from singa_lite.cpu.kernels import depthwise, winograd
from singa_lite.cpu.kernels.products.bfloat16 import has_dot_product
from singa_lite.cpu.language import target
from singa_lite.cpu.lowering.passes import three_by_three
from singa_lite.cpu.lowering.passes.images import patches, placed
from singa_lite.cpu.lowering.passes.pixel_runs import Runs
from singa_lite.cpu.runtime.varying import typical
from singa_lite.cpu.runtime.views import View
from singa_lite.dtypes import DType, float32, is_bfloat16, is_half
from singa_lite.ir.passes.rewrite import Rewrite
from singa_lite.ir.value import Value

FEW_CHANNELS = 12
_RESPELLING_PERCENT = 85
"""The rest of the direct method's time is allowed for rearranging the images and the weights."""
_LEAST_PRODUCTS = 1 << 18
"""Any smaller, and a convolution takes less time than rearranging its weights."""


def winograd_flag(x: DType, w: Array | View, y: Array | View, window: Window, groups: int) -> Dim:
    """1 at the sizes for which Winograd's method is used, and 0 at the others.

    It multiplies in float32, even where the dtype `x` of the image lets the direct one go faster.
    """
    plain = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    fits = plain and groups == 1 and _is_float(x)
    return winograd.pays_off(y.shape, w.shape[1], _direct_percent(x, w)) if fits else 0


def _is_float(x: DType) -> bool:
    return x == float32 or is_half(x)


def _direct_percent(x: DType, w: Array | View) -> int:
    """How long the direct method takes beside float32. Ragged channels cost pairs more copies."""
    if not (is_bfloat16(x) and has_dot_product()):
        return 100
    return 55 if all(is_multiple(n, 16) for n in w.shape[:2]) else 80


def _respelling(
    x: Array, w: Array, y: Array, window: Window, groups: int
) -> three_by_three.Respelling | None:
    """For another window than the plain 3x3, if Winograd's method gains on it all the same."""
    if window.rank != 2 or groups != 1 or not _is_float(x.dtype) or varies(x.shape[1:] + w.shape):
        return None
    respelling, is_dilated = three_by_three.Respelling(window, y.shape), max(window.dilations) > 1
    if varies(window.pads) or (max(window.strides) > 1 if is_dilated else respelling.pieces == 1):
        return None
    shape, taps = respelling.new_shape, math.prod(window.kernel)
    new_work = max(typical(math.prod(shape)), 1) * 9 * respelling.pieces
    percent = (
        _direct_percent(x.dtype, w)
        * typical(y.size)
        * taps
        // new_work
        * _RESPELLING_PERCENT
        // 100
    )
    return respelling if winograd.pays_off(shape, respelling.pieces * w.shape[1], percent) else None


def _runs(w: Array, y: Array, window: Window, groups: int) -> Runs | None:
    """Where the filters of a group leave most of a vector empty, and filling it saves enough."""
    if varies(w.shape) or window.dilations[-1] > 1:
        return None
    products = typical(y.size) * math.prod(w.shape[1:])
    if depthwise.suits(w.shape, groups) or products < _LEAST_PRODUCTS:
        return None
    lanes = target.current().lanes(float32 if is_half(w.dtype) else w.dtype)
    lengths = range(2, lanes * groups // w.shape[0] + 1)
    options = [Runs(window, groups, y.shape, length) for length in lengths]
    most = typical(y.shape[-1]) * window.kernel[-1] * _RESPELLING_PERCENT // 100
    worthwhile = [runs for runs in options if runs.multiplications <= most]
    return min(worthwhile, key=attrgetter("multiplications"), default=None)


def _suits_winograd(x: DType, w: Array, y: Array, window: Window, groups: int) -> bool:
    return not same(winograd_flag(x, w, y, window, groups), 0)


def rule(value: Value, rewrite: Rewrite) -> Array | None:
    """Make padding a step of its own, which the producer of the image can then absorb."""
    primitive, inputs, settings = value.primitive, rewrite.inputs(value), value.settings
    if not inputs:
        return None
    a, b = inputs[0], inputs[-1]
    if primitive is backend.unfold:
        return patches(a, settings["window"])
    if primitive is backend.take and a.ndim > 3 and settings["axis"] > 1:
        return primitive(placed(a), b, **settings)
    if primitive is backend.conv:
        if opposite := _opposite_for_few_filters(a, value, **settings):
            return _added_into_patches(a, _flipped(b, 1), value, opposite, 1)
        return _conv(a, b, value, **settings)
    if primitive is backend.conv_transpose:
        return _conv_transpose(a, b, value, settings["window"], settings["groups"])
    if primitive is backend.conv_weight_gradient:
        if opposite := _opposite_for_few_filters(a, b, **settings):
            patched = backend.pad(b, opposite.array_pads)
            swapped = primitive(patched, a, window=opposite.unpadded(), groups=1)
            return _flipped(swapped, 1)
        return _weight_gradient(a, b, value, **settings)
    return None


def _opposite(window: Window) -> Window | None:
    """The window that, with flipped weights, takes a convolution's output back to its input."""
    pads = tuple(span - 1 - pad for span, pad in zip(window.spans * 2, window.pads))
    return replace(window, pads=pads) if set(window.strides) == {1} and min(pads) >= 0 else None


def _opposite_for_few_filters(x: Array, y: Array, window: Window, groups: int) -> Window | None:
    """Vectors run along the filters. Where those are few, x and y had better change places."""
    filters, channels, row = y.shape[1], x.shape[1], window.kernel[-1]
    has_rows = groups == 1 and row > 1 and window.dilations[-1] == 1
    pays_off = has_rows and 2 * filters <= min(channels, target.current().lanes(x.dtype))
    wastes_little = typical(x.size) * filters < 2 * typical(y.size) * channels
    return _opposite(window) if pays_off and wastes_little else None


def _padded(x: Array, window: Window) -> tuple[Array, Window]:
    return backend.pad(x, window.array_pads), window.unpadded()


def _conv(x: Array, w: Array, y: Value, window: Window, groups: int) -> Array:
    if small := _respelling(x, w, y, window, groups):
        x, w = small.image(x), small.weights(w)
        return small.result(backend.conv(x, w, window=three_by_three.WINDOW, groups=1))
    if not _suits_winograd(x.dtype, w, y, window, groups):  # That pads for itself.
        if runs := _runs(w, y, window, groups):
            x, window = _padded(x, runs.new_window)
            return runs.result(backend.conv(x, runs.weights(w), window=window, groups=groups))
        x, window = _padded(x, window)
    return backend.conv(x, w, window=window, groups=groups)


def _weight_gradient(x: Array, y: Array, w: Value, window: Window, groups: int) -> Array:
    if small := _respelling(x, w, y, window, groups):
        x, y = small.image(x), small.gradient(y)
        gradient = backend.conv_weight_gradient(x, y, window=three_by_three.WINDOW, groups=1)
        return small.weight_gradient(gradient)
    if not _suits_winograd(x.dtype, w, y, window, groups):
        if runs := _runs(w, y, window, groups):
            (x, window), y = _padded(x, runs.new_window), runs.gradient(y)
            gradient = backend.conv_weight_gradient(x, y, window=window, groups=groups)
            return runs.weight_gradient(gradient)
        x, window = _padded(x, window)
    return backend.conv_weight_gradient(x, y, window=window, groups=groups)


def _conv_transpose(y: Array, w: Array, x: Value, window: Window, groups: int) -> Array:
    """Without strides it is a convolution with flipped weights, and adds nothing into patches."""
    # Adding into patches fills vectors better where the image has very few channels, but its
    # stores need enough filters to share their cost.
    suits_patches = groups == 1 and x.shape[1] < FEW_CHANNELS <= y.shape[1]
    wastes_nothing = not suits_patches and same(x.shape[2:], y.shape[2:])
    worthwhile = wastes_nothing or _suits_winograd(y.dtype, w, y, window, groups)
    if worthwhile and (opposite := _opposite(window)):
        return _conv(y, _flipped(w, groups), x, opposite, groups)
    return _added_into_patches(y, w, x, window, groups)


def _added_into_patches(y: Array, w: Array, x: Value, window: Window, groups: int) -> Array:
    bare = window.unpadded()
    size = window.padded_size(x.shape[2:])
    if depthwise.suits(w.shape, groups):
        padded = backend.fold(_for_each_tap(y, w), window=bare, size=size)
    else:
        padded = backend.conv_transpose(y, w, window=bare, groups=groups, size=size)
    return backend.crop(padded, window.array_pads)


def _for_each_tap(y: Array, w: Array) -> Array:
    """y times each tap of a depthwise w, as patches."""
    rank = w.ndim - 2
    # Flattening copies the weights so that their channels are innermost, unless they are already.
    flat = backend.reshape(backend.transpose(w, axes=(*range(2, w.ndim), 0, 1)), shape=(w.size,))
    taps = backend.reshape(flat, shape=(*w.shape[2:], w.shape[0], *[1] * rank))
    taps = backend.transpose(taps, axes=(*range(rank, taps.ndim), *range(rank)))
    pixels = backend.reshape(y, shape=(*y.shape, *[1] * rank))
    a, b = (backend.cast(x, dtype=float32) if is_half(x.dtype) else x for x in (pixels, taps))
    return a * b


def _flipped(w: Array, groups: int) -> Array:
    """With the taps reversed, and each group's filters and channels changing places."""
    filters, channels, *kernel = w.shape
    w = backend.reshape(w, shape=(groups, filters // groups, channels, *kernel))
    w = backend.transpose(w, axes=(0, 2, 1, *range(3, w.ndim)))
    w = backend.reshape(w, shape=(groups * channels, filters // groups, *kernel))
    backwards = [backend.Span(n - 1, n, -1) for n in kernel]
    return backend.slice(w, region=(*backend.whole(w.shape[:2]), *backwards))
