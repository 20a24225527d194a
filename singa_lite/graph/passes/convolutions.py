"""Respell convolutions in the forms that kernels take."""

from dataclasses import replace

from singa_lite import backend
from singa_lite.backend import Array, Window
from singa_lite.dtypes import float32
from singa_lite.graph.passes.rewrite import Rewrite
from singa_lite.graph.passes.simplify import made_by
from singa_lite.graph.value import Value
from singa_lite.native import winograd
from singa_lite.native.views import View


def suits_winograd(w: Array | View, y: Array | View, window: Window, groups: int) -> bool:
    plain = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    return plain and groups == 1 and y.dtype == float32 and winograd.pays_off(y.shape, w.shape[1])


def rule(value: Value, rewrite: Rewrite) -> Array | None:
    """Make padding a step of its own, which the producer of the image can then absorb."""
    primitive = value.primitive
    if primitive is backend.unfold:
        return _patches(rewrite.inputs(value)[0], value.settings["window"])
    if primitive is backend.take and value.inputs[0].ndim > 3 and value.settings["axis"] > 1:
        image, indices = rewrite.inputs(value)
        return primitive(_placed(image), indices, **value.settings)
    if primitive not in (backend.conv, backend.conv_transpose, backend.conv_weight_gradient):
        return None
    window: Window = value.settings["window"]
    (a, b), groups, bare = rewrite.inputs(value), value.settings["groups"], window.unpadded()
    w = value if primitive is backend.conv_weight_gradient else b
    y = {backend.conv: value, backend.conv_transpose: a}.get(primitive, b)
    if suits_winograd(w, y, window, groups):  # It pads for itself.
        return None
    depthwise = groups > 1 and w.shape[:2] == (groups, 1)

    if primitive is backend.conv_transpose and _keeps_size(window, a, value, groups):
        # Then it is a convolution with the weights flipped, and needs no adding into patches.
        swapped = window.pads[window.rank :] + window.pads[: window.rank]
        primitive, b, window = backend.conv, _flipped(b, depthwise), replace(window, pads=swapped)
    if primitive is backend.conv_transpose:
        size = window.padded_size(value.shape[2:])
        if depthwise:
            padded = backend.fold(_per_position(a, bare) * _per_tap(b), window=bare, size=size)
        else:
            padded = primitive(a, b, window=bare, groups=groups, size=size)
        return backend.crop(padded, window.array_pads)

    x = backend.pad(a, window.array_pads)
    if not depthwise:
        return primitive(x, b, window=bare, groups=groups)
    # With one channel to a filter there is no matrix product, only a loop for the fuser.
    patches = _patches(x, bare)
    if primitive is backend.conv:
        total = backend.sum(patches * _per_tap(b), axes=window.tap_axes)
    else:
        total = backend.sum(patches * _per_position(b, bare), axes=(0, *range(2, b.ndim)))
    return backend.reshape(total, shape=value.shape)


def _keeps_size(window: Window, y: Array, x: Array, groups: int) -> bool:
    """Whether each position gives one cell, and the channels fill vectors as they are."""
    wide = groups == x.shape[1] == y.shape[1] or (groups == 1 and x.shape[1] % 16 == 0)
    return wide and set(window.strides) == {1} and x.shape[2:] == y.shape[2:]


def _flipped(w: Array, depthwise: bool) -> Array:
    w = w if depthwise else backend.transpose(w, axes=(1, 0, *range(2, w.ndim)))
    region = tuple(range(n)[:: -1 if axis > 1 else 1] for axis, n in enumerate(w.shape))
    return backend.slice(w, region=region)


def _patches(x: Array, window: Window) -> Array:
    return backend.unfold(_placed(x), window=window)


def _placed(x: Array) -> Array:
    """An image that has a place of its own can be given the layout that sampling it wants."""
    if made_by(x, backend.embed):
        return x
    return backend.embed(x, shape=x.shape, region=tuple(map(range, x.shape)), fill=0)


def _per_tap(w: Array) -> Array:
    return backend.reshape(w, shape=(w.shape[0], *[1] * (w.ndim - 2), *w.shape[2:]))


def _per_position(y: Array, window: Window) -> Array:
    return backend.reshape(y, shape=(*y.shape, *[1] * window.rank))
