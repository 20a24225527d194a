"""The protocol that operators follow, and what happens when one is called."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias

import numpy as np

from singa_lite import autograd, dtypes
from singa_lite.autograd.modes import mode, no_grad, switched
from singa_lite.autograd.tape import Call, Unkept
from singa_lite.autograd.tensor import SCALARS, Tensor, as_tensor
from singa_lite.backend import Array, NumpyArray, Spec, Symbol
from singa_lite.errors import ArgumentError, DTypeError, GradientError, ShapeError
from singa_lite.graph import standalone
from singa_lite.graph.standalone import Function
from singa_lite.graph.trace import active, host_call

__all__ = ["Composite", "Grads", "Operator"]

Inputs: TypeAlias = Sequence[Tensor | None]
Outputs: TypeAlias = tuple[Tensor, ...]
Grads: TypeAlias = Sequence[Tensor | None]

LARGE, LARGE_PRODUCT = 1 << 15, 1 << 13
"""Values of `compiles_from`. A product or a window does more work for each element."""


class Operator:
    """A function of tensors with a gradient. Subclass it and write two methods:

    - `forward(self, *inputs)` takes NumPy arrays and returns one array, or a tuple of them.
    - `backward(self, dy, y, *inputs)` takes Tensors and returns one gradient per input, or None
      for "no gradient". With several outputs, `dy` and `y` are tuples and it runs once. An input's
      `requires_grad` says whether its gradient is wanted. A gradient with broadcast axes is
      summed back to the input's shape.
    """

    keeps: ClassVar[tuple[str, ...] | None] = None
    """The parameters of `backward` whose values it needs; the rest arrive as shape and dtype
    only. None keeps them all."""

    saved_outputs: ClassVar[int] = 0
    """How many of the last outputs are for `backward` alone, and hidden from the caller."""

    non_differentiable: ClassVar[tuple[int, ...]] = ()
    """The positions of float outputs that carry no gradient."""

    materializes_gradients: ClassVar[bool] = True
    """Whether `backward` sees zeros, rather than None, for an output that got no gradient."""

    traceable: ClassVar[bool] = False
    """Whether `forward` uses only backend primitives and both methods are pure. Graph mode then
    compiles the operator; otherwise it calls both methods on every step."""

    compiles_from: ClassVar[float] = math.inf
    """In eager mode, inputs with this many elements in all get a kernel in place of NumPy."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{self!r} defines no forward.")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        raise GradientError(f"{self!r} defines no backward, so no gradient can pass through it.")

    def __call__(self, *inputs: Any, **named: Any) -> Tensor:
        """The output. With several, their tuple, which `apply` returns with a truer type."""
        outputs = self.apply(*(self._by_position(inputs, named) if named else inputs))
        return outputs[0] if len(outputs) == 1 else outputs  # type: ignore[return-value]

    def apply(self, *inputs: Any) -> Outputs:
        """All the outputs. Inputs are Tensors, values that can become one, or None."""
        try:
            tensors = self.prepare(inputs)
            return self.run(tensors) if mode.apply is None else mode.apply(self, tensors)
        except (ShapeError, DTypeError, ArgumentError) as error:
            # Rules word their complaint as a predicate, and leave the subject to the operator.
            message = str(error)
            joint = " " if message[:1].islower() else ": "
            error.args = (f"{self!r}{joint}{message}",)
            raise

    def prepare(self, inputs: Sequence[Any]) -> Inputs:
        return [x if x is None or isinstance(x, Tensor) else as_tensor(x) for x in inputs]

    def run(self, inputs: Inputs) -> Outputs:
        arrays = [None if x is None else x.array for x in inputs]
        return self.record(inputs, arrays, self.compute(arrays))

    def record(self, inputs: Inputs, arrays: list[Array | None], results: Sequence[Any]) -> Outputs:
        """The results as Tensors, on the tape if any input needs a gradient."""
        shown = results[: len(results) - self.saved_outputs]
        edges = [None if x is None else x.edge for x in inputs] if mode.recording else []
        if not any(edges):
            return tuple(map(Tensor.wrap, shown))
        call = Call(self, edges, *self._kept(arrays, list(results)))
        return tuple(output_of(call, position, y) for position, y in enumerate(shown))

    def compute(self, arrays: Sequence[Array | None]) -> list[Array]:
        if not self.traceable:
            return call_on_host(self._forward_untrusted, arrays)
        return (self.compiled("forward", self._forward, arrays) or self._forward)(*arrays)

    def compiled(self, what: object, function: Function, arrays: Sequence[Any]) -> Any:
        """`function` of `arrays` as native code, if they are real and large enough; else None."""
        if sum([x.size for x in arrays if x is not None]) < self.compiles_from or active.trace:
            return None
        if any(isinstance(x, Symbol) for x in arrays):
            return None
        if vars(self) and not hasattr(self, "__dataclass_fields__"):
            return None  # Its repr would not tell it from one with other settings.
        return standalone.compiled((type(self), repr(self), what), function, arrays)

    def _forward(self, *arrays: Array | None) -> list[Array]:
        with np.errstate(all="ignore"):
            result = self.forward(*arrays)
        results = result if isinstance(result, tuple) else (result,)
        return [np.asarray(y) if isinstance(y, np.generic) else y for y in results]

    def _forward_untrusted(self, *arrays: NumpyArray | None) -> list[Array]:
        """Tensors share arrays, so users' code may neither write to ours nor hand us its own."""
        frozen = [x if x is None else np.broadcast_to(x, x.shape) for x in arrays]
        with no_grad():
            result = self.forward(*frozen)
        return [Tensor(y).held for y in (result if isinstance(result, tuple | list) else [result])]

    def _kept(
        self, inputs: list[Array | None], outputs: list[Array]
    ) -> tuple[list[Array | None], list[Array]]:
        if self.keeps is None or mode.exported_shape:
            return inputs, outputs
        keeps_outputs, *keeps_input = _kept_parameters(self.__class__.backward, self.keeps)
        keeps_input += keeps_input[-1:] * len(inputs) or [False] * len(inputs)
        return (
            [
                x if k or x is None else Unkept(x.shape, x.dtype)
                for x, k in zip(inputs, keeps_input)
            ],
            outputs if keeps_outputs else [Unkept(y.shape, y.dtype) for y in outputs],
        )

    def _by_position(self, inputs: Sequence[Any], named: dict[str, Any]) -> Sequence[Any]:
        bound = inspect.signature(self.forward).bind(*inputs, **named)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"{self!r} takes tensors only as parameters that have a position.")
        return bound.args

    def __repr__(self) -> str:
        return type(self).__name__


@cache
def _kept_parameters(backward: Callable[..., Any], keeps: tuple[str, ...]) -> tuple[bool, ...]:
    """For `y` and each parameter after it, whether it is kept."""
    names = list(inspect.signature(backward).parameters)[2:] or ["y"]
    if unknown := set(keeps) - set(names):
        raise TypeError(f"`keeps` lists {sorted(unknown)}, which {backward.__qualname__} lacks.")
    return tuple(name in keeps for name in names)


def output_of(call: Call, position: int, array: Array) -> Tensor:
    op = call.op
    hidden = position >= len(call.outputs) - op.saved_outputs
    carries = dtypes.is_float(array.dtype) and position not in op.non_differentiable and not hidden
    return Tensor.wrap(array, (call, position) if carries else None)


def call_on_host(
    function: Callable[..., Sequence[Any]],
    arrays: Sequence[Array | None],
    returns: Sequence[Spec] | None = None,
) -> list[Any]:
    """`host_call`, for arguments of which some may be None."""
    present = [x is not None for x in arrays]

    def with_gaps(*given: NumpyArray) -> Sequence[Any]:
        rest = iter(given)
        return function(*[next(rest) if here else None for here in present])

    return list(host_call(with_gaps, [x for x in arrays if x is not None], returns))


class Builtin(Operator):
    """An operator written in backend primitives. Its settings are frozen dataclass fields."""

    keeps: ClassVar[tuple[str, ...]] = ()
    traceable = True
    compiles_from: ClassVar[float] = LARGE


class Promoting(Builtin):
    """Its inputs are brought to one dtype first."""

    def result_dtype(self, dtype: dtypes.DType) -> dtypes.DType:
        return dtype

    def prepare(self, inputs: Sequence[Any]) -> Inputs:
        if inputs and isinstance(inputs[0], Tensor):
            dtype = inputs[0].held.dtype
            for x in inputs:
                if not isinstance(x, Tensor) or x.held.dtype is not dtype:
                    break
            else:
                if self.result_dtype(dtype) is dtype:  # The usual case, in a fifth of the time.
                    return inputs
        return promoted(inputs, self.result_dtype)


class Floating(Promoting):
    """Integer inputs become float32."""

    def result_dtype(self, dtype: dtypes.DType) -> dtypes.DType:
        return dtype if dtypes.is_float(dtype) or dtype.kind not in "iub" else dtypes.float32


def promoted(
    values: Sequence[Any], adjust: Callable[[dtypes.DType], dtypes.DType] = lambda dtype: dtype
) -> list[Tensor | None]:
    """Tensors of one dtype. Scalars have a say in its kind, but never widen it."""
    operands = [x if x is None or isinstance(x, SCALARS) else as_tensor(x) for x in values]
    strong = [x.dtype for x in operands if isinstance(x, Tensor)]
    dtype = dtypes.promote(*strong) if strong else dtypes.bool_
    for x in operands:
        if isinstance(x, SCALARS):
            dtype = dtypes.promote_scalar(dtype, x)
    dtype = adjust(dtype)
    return [x if x is None else as_tensor(x, like=dtype).astype(dtype) for x in operands]


class Composite(Operator):
    """A named function of other operators: `forward` takes Tensors, and needs no `backward`.

    Export keeps the name where ONNX has it, and otherwise writes out the body.
    """

    traceable = True
    materializes_gradients = False

    def __init_subclass__(cls) -> None:
        # Ours depend on their fields alone, so their kernels can be cached. A user's may not.
        ours = cls.__module__.startswith("singa_lite.")
        cls.compiles_from = min(cls.compiles_from, LARGE) if ours else math.inf

    def run(self, inputs: Inputs) -> Outputs:
        """On large arrays the whole body is one kernel, and one call on the tape."""
        arrays = [None if x is None else x.array for x in inputs]
        if mode.apply is None and (fused := self.compiled("forward", self._forward, arrays)):
            return self.record(inputs, arrays, fused(*arrays))
        return self._body(inputs)

    def _body(self, inputs: Inputs) -> Outputs:
        result = self.forward(*inputs)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def _forward(self, *arrays: Array | None) -> list[Array]:
        return [y.array for y in self._body([x if x is None else Tensor.wrap(x) for x in arrays])]

    def backward(self, dy: Any, y: Any, *xs: Tensor | None) -> Grads:
        """For a call that was fused: run the body again, and differentiate that."""
        create_graph = mode.recording
        with switched(recording=True):
            inputs = [x if x is None else autograd.identity(x) for x in xs]
            outputs = self._body(inputs)
        dys = dy if isinstance(dy, tuple) else (dy,)
        seeds = [(y.edge, g) for y, g in zip(outputs, dys) if y.edge and g is not None]
        edges = [None if x is None else x.edge for x in inputs]
        ends = {*filter(None, edges)}
        found = dict(autograd.engine.Pass(seeds, None, create_graph, ends, boundary=ends))
        return [found.get(edge) if edge else None for edge in edges]
