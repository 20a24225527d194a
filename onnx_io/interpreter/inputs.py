"""Matching a call's arguments to the inputs that a file declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_io.errors import InputError, printable
from onnx_io.graphs import Data, Dims, dims_of, dtype_of, free_inputs, name_of, names_of
from onnx_io.limits import check_size
from singa_lite import Tensor, backend, dtypes
from singa_lite.backend import NumpyArray, Shape, Size
from singa_lite.core.context import context
from singa_lite.errors import DTypeError, ShapeError

_BATCH_AXES = 0, 1
"""Recurrent states and time-major sequences have the batch second."""


class OtherBatch(NamedTuple):
    """A call whose batch is not, or may not be, the one that the file declares."""

    declared: int
    given: int
    axes: dict[str, int]
    """For each input that holds the batch, its axis."""


class Inputs:
    """`needed` names those that the outputs depend on. A caller may leave out the others."""

    __slots__ = ("dims", "dtypes", "names", "needed", "types")

    def __init__(self, graph: ir.Graph, needed: Collection[str]) -> None:
        self.types = {name_of(x): x.type for x in graph.inputs}
        self.dtypes = {name_of(x): dtype_of(x) for x in graph.inputs}
        self.dims = {name_of(x): dims_of(x) for x in graph.inputs}
        self.names = names_of(free_inputs(graph))
        self.needed = [name for name in self.names if name in needed]

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Data]:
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
                self._check_shape(name, x)
        return values

    def _is_optional(self, name: str) -> bool:
        return isinstance(self.types[name], ir.OptionalType)

    def _check_shape(self, name: str, x: Tensor) -> None:
        """One axis may differ, if it could be a batch."""
        dims = self.dims[name]
        if dims is not None and len(dims) != x.ndim:
            raise ShapeError(
                f"The input {name!r} needs {len(dims)} axes, as in {shape_text(dims)}, but got "
                f"shape {x.held.shape}."
            )
        wrong = self._wrong_axes(name, x)
        if len(wrong) > 1 or (wrong and wrong[0] not in _BATCH_AXES):
            raise ShapeError(self.size_complaint(name, wrong[-1], x))

    def _wrong_axes(self, name: str, x: Tensor) -> list[int]:
        sizes = enumerate(zip(self.dims[name] or (), x.held.shape))
        return [axis for axis, (want, n) in sizes if isinstance(want, int) and want and want != n]

    def size_complaint(self, name: str, axis: int, x: Data) -> str:
        dims, shape = self.dims[name] or [], x.held.shape if isinstance(x, Tensor) else None
        return (
            f"The input {name!r} needs size {dims[axis]} on axis {axis}, as in {shape_text(dims)}, "
            f"but got shape {shape}."
        )

    def batch_in(self, values: Mapping[str, Data]) -> OtherBatch | None:
        """None if the bound `values` fit the file as it is."""
        tensors = {n: x for n, x in values.items() if isinstance(x, Tensor) and self.dims[n]}
        axes = {name: axis for name, x in tensors.items() for axis in self._wrong_axes(name, x)}
        leading = {name: (self.dims[name] or [])[0] for name in tensors}
        if not axes and context.interpreter.exporting:  # There, a Size stands for any size.
            fixed = [name for name, n in leading.items() if isinstance(n, int) and n]
            free = [name for name in fixed if isinstance(tensors[name].shape[0], Size)]
            axes = {name: 0 for name in free if leading[name] == leading[free[0]]}
        if not axes:
            return None
        declared = {name: (self.dims[name] or [])[axis] for name, axis in axes.items()}
        given = {name: int(tensors[name].held.shape[axis]) for name, axis in axes.items()}
        first = next(iter(axes))
        for name, axis in axes.items():
            if declared[name] != declared[first]:
                raise ShapeError(self.size_complaint(name, axis, tensors[name]))
        if len(set(given.values())) > 1:
            raise InputError(f"The inputs need one batch size, but got {given}.")
        for name, n in leading.items():
            if not isinstance(n, int) and tensors[name].held.shape[0] == given[first]:
                axes.setdefault(name, 0)
        return OtherBatch(int(declared[first] or 0), given[first], axes)

    def converted(self, name: str, value: Any) -> Any:
        """`value` in the dtype that the file declares."""
        dtype = self.dtypes.get(name)
        if isinstance(value, list) and isinstance(kind := self.types.get(name), ir.SequenceType):
            return _as_declared(name, value, kind)
        if not isinstance(value, Tensor) or dtype is None:
            return value
        if {value.dtype.kind, dtype.kind} <= {"i", "u"} and dtype.itemsize < value.dtype.itemsize:
            span, subject = np.iinfo(dtype), f"The input {name!r} needs {dtype} values"
            backend.check_bounds(value.array, low=span.min, high=span.max + 1, subject=subject)
        return value.astype(dtype)

    def example(self, name: str, shape: Shape, rng: np.random.Generator) -> NumpyArray:
        """Random values. Integers are 0 or 1, which serve as tokens, masks and indices alike."""
        dtype = self.dtypes[name]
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


def shape_text(dims: Dims | None) -> str:
    sizes = ["..."] if dims is None else ["?" if n is None else str(n) for n in dims]
    return printable(f"({', '.join(sizes)})")


def _as_declared(name: str, value: Any, kind: ir.TypeProtocol | None) -> Any:
    if isinstance(kind, ir.OptionalType):
        return None if value is None else _as_declared(name, value, kind.elem_type)
    if isinstance(kind, ir.SequenceType):
        items = [_as_declared(name, item, kind.elem_type) for item in value]
        dtype = dtype_of(ir.Value(type=kind.elem_type))
        return items if dtype is None else [item.astype(dtype) for item in items]
    if (dtype := dtype_of(ir.Value(type=kind))) is None:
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
