"""The arguments that convolution and pooling take, as layers and as functions."""

from collections.abc import Sequence
from typing import Any

from singa_lite.backend import Shape
from singa_lite.core.tensor import sizes_of
from singa_lite.errors import ArgumentError

Sizes = int | Sequence[int]


def per_axis(name: str, value: Sizes, rank: int) -> Shape:
    sizes = sizes_of([value])
    if len(sizes) not in (1, rank):
        raise ArgumentError(f"{name} needs one number or {rank}, but got {value}.")
    return sizes * (rank // len(sizes))


def window_settings(
    rank: int, stride: Sizes, padding: Sizes, dilation: Sizes, pad_mode: str
) -> dict[str, Any]:
    """As operators take them. Two paddings per axis go by axis: top, bottom, left, right."""
    if isinstance(padding, str):
        raise ArgumentError(f"padding takes numbers. For {padding!r}, see pad_mode='SAME_UPPER'.")
    widths = sizes_of([padding])
    if len(widths) == 2 * rank:
        pads = widths[::2] + widths[1::2]
    else:
        pads = per_axis("padding", widths, rank) * 2
    if pad_mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ArgumentError(f"pad_mode must be 'SAME_UPPER' or 'SAME_LOWER', not {pad_mode!r}.")
    if pad_mode != "NOTSET" and any(pads):
        raise ArgumentError(f"Give either padding or pad_mode, but got {padding} and {pad_mode!r}.")
    return {
        "strides": per_axis("stride", stride, rank),
        "dilations": per_axis("dilation", dilation, rank),
        **({"pads": pads} if pad_mode == "NOTSET" else {"auto_pad": pad_mode}),
    }
