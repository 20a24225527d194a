"""Matching a call's arguments to the inputs that a file declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_io import graphs
from onnx_io.errors import InputError, printable
from onnx_io.graphs import free_inputs, name_of, names_of
from onnx_io.limits import check_size
from onnx_io.protos.graphs import dims_of, dtype_of
from singa_lite import Tensor, backend, dtypes
from singa_lite.backend import NumpyArray, Shape
from singa_lite.errors import DTypeError, ShapeError


class Inputs:
    """`needed` names those that the outputs depend on. A caller may leave out the others."""

    __slots__ = ("dims", "names", "needed", "types")

    def __init__(self, graph: ir.Graph, needed: Collection[str]) -> None:
        self.types = {name_of(x): ir.serde.serialize_value(x).type for x in graph.inputs}
        self.dims = {name_of(x): graphs.dims_of(x) for x in graph.inputs}
        self.names = names_of(free_inputs(graph))
        self.needed = [name for name in self.names if name in needed]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, as Tensors. Their dtypes are checked, and not yet converted."""
        if unknown := [name for name in kwargs if name not in self.types]:
            raise InputError(f"The model has no input {unknown[0]!r}. Its inputs are {self.names}.")
        order = self.needed if len(args) + len(kwargs) == len(self.needed) else self.names
        given = dict(zip(order, args))
        if len(args) > len(order):
            raise InputError(f"The model takes the inputs {order}, but got {len(args)} arguments.")
        if twice := [name for name in kwargs if name in given]:
            raise InputError(f"The input {twice[0]!r} was given both by position and by name.")
        given |= kwargs
        given |= {n: None for n in self.needed if n not in given and self._is_optional(n)}
        if missing := [name for name in self.needed if name not in given]:
            raise InputError(f"The model takes the inputs {self.names}, but got no {missing}.")
        values = {name: _as_declared(name, x, self.types[name]) for name, x in given.items()}
        for name, x in values.items():
            if isinstance(x, Tensor):
                self._check_shape(name, x.held.shape)
        return values

    def _is_optional(self, name: str) -> bool:
        return bool(self.types[name].HasField("optional_type"))

    def _check_shape(self, name: str, shape: Shape) -> None:
        dims = self.dims[name]
        if dims is None:
            return
        if len(dims) != len(shape):
            reason = f"{len(dims)} axes"
        else:
            wrong = [a for a, n in enumerate(dims) if isinstance(n, int) and n and n != shape[a]]
            if not wrong or (wrong == [0] and dims[0] == 1):
                return
            reason = f"size {dims[wrong[-1]]} on axis {wrong[-1]}"
        raise ShapeError(
            f"The input {name!r} needs {reason}, as in {shape_text(self.types[name])}, but got "
            f"shape {shape}."
        )

    def converted(self, name: str, value: Any) -> Any:
        """`value` in the dtype that the file declares."""
        dtype = dtype_of(self.types[name]) if name in self.types else None
        if not isinstance(value, Tensor) or dtype is None:
            return value
        if {value.dtype.kind, dtype.kind} <= {"i", "u"} and dtype.itemsize < value.dtype.itemsize:
            span, subject = np.iinfo(dtype), f"The input {name!r} needs {dtype} values"
            backend.check_bounds(value.array, low=span.min, high=span.max + 1, subject=subject)
        return value.astype(dtype)

    def example(self, name: str, shape: Shape, rng: np.random.Generator) -> NumpyArray:
        """Random values. Integers are 0 or 1, which serve as tokens, masks and indices alike."""
        dtype = dtype_of(self.types[name])
        if dtype is None or dtype.kind == "O":
            raise InputError(f"No example can be made up for the input {name!r}. Give the inputs.")
        check_size(shape, dtype)
        values = rng.standard_normal(shape) if dtypes.is_float(dtype) else rng.integers(0, 2, shape)
        return np.asarray(values).astype(dtype)

    def examples(self) -> dict[str, NumpyArray]:
        """Random values for all inputs. A free leading axis gets size 2, and any other 32."""
        rng = np.random.default_rng(0)
        shapes = {
            name: tuple(
                n if isinstance(n, int) else 32 if axis else 2
                for axis, n in enumerate(self.dims[name] or ())
            )
            for name in self.names
        }
        return {name: self.example(name, shape, rng) for name, shape in shapes.items()}


def shape_text(kind: onnx.TypeProto) -> str:
    dims = dims_of(kind)
    sizes = ["..."] if dims is None else ["?" if n is None else str(n) for n in dims]
    return printable(f"({', '.join(sizes)})")


def _as_declared(name: str, value: Any, kind: onnx.TypeProto) -> Any:
    if kind.HasField("optional_type"):
        return None if value is None else _as_declared(name, value, kind.optional_type.elem_type)
    if kind.HasField("sequence_type"):
        element = kind.sequence_type.elem_type
        items, dtype = [_as_declared(name, item, element) for item in value], dtype_of(element)
        return items if dtype is None else [item.astype(dtype) for item in items]
    if (dtype := dtype_of(kind)) is None:
        return value
    if dtype.kind == "O":
        return Tensor(np.asarray(value, object))
    try:
        tensor = value if isinstance(value, Tensor) else Tensor(np.asarray(value))
    except ValueError as error:
        raise ShapeError(f"The input {name!r} needs {dtype} in one shape: {error}") from None
    drops_fractions = dtypes.is_float(tensor.dtype) and dtype.kind in "iu" and tensor.held.size
    drops_imaginary = tensor.dtype.kind == "c" != dtype.kind
    if tensor.dtype.kind in "OUS" or drops_fractions or drops_imaginary:
        raise DTypeError(
            f"The input {name!r} needs {dtype}, but got {tensor.dtype}. Convert it with astype."
        )
    return tensor
