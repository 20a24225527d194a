"""The parts of complex numbers. They compute, but a gradient through one is refused."""

from numpy.typing import ArrayLike

from singa_lite import backend
from singa_lite.core.operator import Builtin, Grads
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.dtypes import is_complex
from singa_lite.ops.axes import filled

__all__ = ["conj", "imag", "real"]


class _OfComplex(Builtin):
    def backward(self, dy: Tensor, y: Tensor, x: Tensor) -> Grads:
        return (dy,)  # The tape refuses it, as it does any gradient for a complex tensor.


class Real(_OfComplex):
    forward = backend.real


class Imag(_OfComplex):
    forward = backend.imag


class Conjugate(_OfComplex):
    forward = backend.conjugate


def real(x: ArrayLike) -> Tensor:
    """The real parts. A real tensor is its own."""
    x = as_tensor(x)
    return Real()(x) if is_complex(x.dtype) else x


def imag(x: ArrayLike) -> Tensor:
    """The imaginary parts, which are zeros for a real tensor."""
    x = as_tensor(x)
    return Imag()(x) if is_complex(x.dtype) else filled(0, x, x.shape)


def conj(x: ArrayLike) -> Tensor:
    """The complex conjugates. A real tensor is its own."""
    x = as_tensor(x)
    return Conjugate()(x) if is_complex(x.dtype) else x
