"""Respell convolutions in the forms that kernels take."""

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
    if primitive not in (backend.conv, backend.conv_transpose, backend.conv_weight_gradient):
        return None
    window: Window = value.settings["window"]
    (a, b), groups, bare = rewrite.inputs(value), value.settings["groups"], window.unpadded()
    w = value if primitive is backend.conv_weight_gradient else b
    y = {backend.conv: value, backend.conv_transpose: a}.get(primitive, b)
    if suits_winograd(w, y, window, groups):  # It pads for itself.
        return None
    depthwise = groups > 1 and w.shape[:2] == (groups, 1)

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


def _patches(x: Array, window: Window) -> Array:
    """An image that has a place of its own can be given the layout that windows want."""
    if not made_by(x, backend.embed):
        x = backend.embed(x, shape=x.shape, region=tuple(map(range, x.shape)), fill=0)
    return backend.unfold(x, window=window)


def _per_tap(w: Array) -> Array:
    return backend.reshape(w, shape=(w.shape[0], *[1] * (w.ndim - 2), *w.shape[2:]))


def _per_position(y: Array, window: Window) -> Array:
    return backend.reshape(y, shape=(*y.shape, *[1] * window.rank))
