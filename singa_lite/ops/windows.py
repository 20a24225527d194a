"""The settings that convolution and pooling share."""

from dataclasses import dataclass, replace
from typing import Any

from singa_lite.backend import Shape, Window
from singa_lite.errors import ArgumentError, ShapeError


@dataclass(frozen=True, kw_only=True)
class Sliding:
    """ONNX's attributes, one entry per spatial axis. None means ones, or for `pads` zeros.

    `pads` has all leading widths, then all trailing ones. `auto_pad` of "SAME_UPPER" or
    "SAME_LOWER" pads to ceil(size / stride) positions, with an odd cell at the end or the start.
    """

    strides: Shape | None = None
    dilations: Shape | None = None
    pads: Shape | None = None
    auto_pad: str = "NOTSET"

    def __post_init__(self) -> None:
        lists = {name: x for name, x in vars(self).items() if isinstance(x, list)}
        vars(self).update({name: tuple(x) for name, x in lists.items()})

    def window(self, kernel: Shape, shape: Shape) -> Window:
        """The window over an input of `shape`, (N, C, *size)."""
        rank = len(kernel)
        if not rank or len(shape) != rank + 2:
            raise ShapeError(
                f"needs an input of {max(rank, 1) + 2} axes (batch, channels, then the kernel's "
                f"{tuple(kernel)}), but got {shape}."
            )
        ones = (1,) * rank
        pads = self.pads or (0, 0) * rank
        window = Window(kernel, self.strides or ones, self.dilations or ones, pads)
        if self.auto_pad in ("NOTSET", "VALID"):
            return window
        if self.auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
            raise ArgumentError("needs 'NOTSET', 'VALID', 'SAME_UPPER' or 'SAME_LOWER' padding.")
        totals = [
            max((-(-n // stride) - 1) * stride + span - n, 0)
            for n, stride, span in zip(shape[2:], window.strides, window.spans)
        ]
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        return replace(window, pads=tuple(less + more if "UPPER" in self.auto_pad else more + less))


def settings_of(window: Window) -> dict[str, Any]:
    return {"strides": window.strides, "dilations": window.dilations, "pads": window.pads}
