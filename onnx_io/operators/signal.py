"""Fourier transforms."""

from onnx_io.builder import Builder
from onnx_io.errors import ModelError
from onnx_io.table import Node, number, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.spectrogram import frame_spectra


@reads("DFT")
def read_dft(
    node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None
) -> Tensor:
    if not dtypes.is_float(x.dtype):
        raise ModelError(f"It needs floats, but got {x.dtype}.")
    along = number(axis, -2) if node.opset >= 20 else node["axis"]
    return ag.dft(x, number(length), along, bool(node["inverse"]), bool(node["onesided"]))


@writes(ag.DFT, since=17)
def write_dft(builder: Builder, op: ag.DFT, x: str) -> str | None:
    """Runtimes take a one-sided transform only forwards, and only of a real signal."""
    if op.onesided and (op.inverse or builder.inputs[0].shape[-1] == 2):
        return None
    length, axis = builder.setting(op.length), op.axis % builder.rank(x)
    flags = {"inverse": op.inverse, "onesided": op.onesided}
    if builder.opset >= 20:
        return builder.node("DFT", x, length, builder.setting(axis), **flags)
    return builder.node("DFT", x, length, axis=axis, **flags)


@reads("STFT")
def read_stft(
    node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    x = x.unsqueeze(2) if x.ndim == 2 else x  # PyTorch leaves that axis out for a real signal.
    n = number(length, x.shape[1] if window is None else window.size)
    return frame_spectra(x, n, number(step), window, bool(node["onesided"]))
