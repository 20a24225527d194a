"""Lets `einops.rearrange` and its kin take Tensors, if einops is installed.

`einops.array_api` needs only the namespace. The plain functions look among the subclasses of
their `AbstractBackend` for one that knows the tensor's type.
"""

from collections.abc import Sequence
from contextlib import suppress

from singa_lite import autograd as ag
from singa_lite.backend import NumpyArray
from singa_lite.core.tensor import Tensor
from singa_lite.dtypes import is_float

with suppress(ImportError):
    from einops._backends import AbstractBackend

    class Backend(AbstractBackend):
        framework_name = "singa_lite"

        def is_appropriate_type(self, tensor: object) -> bool:
            return isinstance(tensor, Tensor)

        def is_float_type(self, x: Tensor) -> bool:
            return is_float(x.dtype)

        def to_numpy(self, x: Tensor) -> NumpyArray:
            return x.numpy()

        def add_axis(self, x: Tensor, new_position: int) -> Tensor:
            return x.unsqueeze(new_position)

        def tile(self, x: Tensor, repeats: Sequence[int]) -> Tensor:
            return ag.tile(x, repeats)

        def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
            return ag.stack(tensors)

        def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
            return ag.cat(tensors, axis)

        def einsum(self, pattern: str, *x: Tensor) -> Tensor:
            return ag.einsum(pattern, *x)
