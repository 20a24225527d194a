"""The protocol that operators follow, and what happens when one is called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from singa_lite import autograd, dtypes
from singa_lite.backend import Array, NumpyArray, Spec
from singa_lite.core.context import mode, no_grad, switched
from singa_lite.core.eager_cache import Signature, signature_of
from singa_lite.core.eager_replay import ForBackward
from singa_lite.core.tape import Call, Edge, Node, nodes_behind
from singa_lite.core.tensor import SCALARS, Tensor, as_tensor
from singa_lite.errors import ArgumentError, DTypeError, GradientError, ShapeError
from singa_lite.ir.trace import active, host_call

__all__ = ["Composite", "Grads", "Operator"]

Inputs: TypeAlias = Sequence[Tensor | None]
Outputs: TypeAlias = tuple[Tensor, ...]
Edges: TypeAlias = list[Edge | None]
Grads: TypeAlias = Sequence[Tensor | None]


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

    cached: ClassVar[bool] = False
    """Whether it depends on its fields and inputs alone. Eager mode then traces both methods once
    for each form of the inputs, and replays them."""

    has_parts: ClassVar[bool] = False
    """Whether `forward` calls other operators."""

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
        arrays = arrays_of(inputs)
        return self._run_as_one(edges_of(inputs), arrays, signature_of(self, arrays))

    def _run_as_one(self, edges: Edges, arrays: list[Any], signature: Signature) -> Outputs:
        """The results as Tensors, with one call on the tape if any input needs a gradient."""
        results = (signature.forward or self.compute)(arrays)
        if any(edges):
            return outputs_of(Call(self, edges, arrays, results, signature), results)
        return tuple(map(Tensor.wrap, results[: len(results) - self.saved_outputs]))

    def on_arrays(self, arrays: Sequence[Array | None]) -> Sequence[Array]:
        """`compute`, by a replay where there is one."""
        return (signature_of(self, arrays).forward or self.compute)(arrays)

    def compute(self, arrays: Sequence[Array | None]) -> Sequence[Array]:
        """All the results of `forward`, as arrays."""
        if not self.traceable:
            return call_on_host(self._forward_untrusted, arrays)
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

    def _by_position(self, inputs: Sequence[Any], named: dict[str, Any]) -> Sequence[Any]:
        bound = inspect.signature(self.forward).bind(*inputs, **named)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"{self!r} takes tensors only as parameters that have a position.")
        return bound.args

    def __repr__(self) -> str:
        return type(self).__name__


def arrays_of(tensors: Inputs) -> list[Array | None]:
    return [None if x is None else x.array for x in tensors]


def edges_of(tensors: Inputs) -> Edges:
    return [None if x is None else x.edge for x in tensors] if mode.recording else []


def wrapped(arrays: Sequence[Array | None]) -> Inputs:
    return [None if x is None else Tensor.wrap(x) for x in arrays]


def outputs_of(call: Call, arrays: Sequence[Array]) -> Outputs:
    """The outputs that the caller sees, each with its edge if it carries a gradient."""
    carried = enumerate(call.signature.carry_gradients)
    return tuple([Tensor.wrap(arrays[i], (call, i) if carries else None) for i, carries in carried])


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
    traceable = cached = True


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

    keeps: ClassVar[tuple[str, ...]] = ("xs",)
    traceable = cached = has_parts = True
    materializes_gradients = False

    def __init_subclass__(cls) -> None:
        cls.cached &= cls.__module__.startswith("singa_lite.")  # A user's may depend on anything.

    def run(self, inputs: Inputs) -> Outputs:
        """Where its trace can be replayed, the whole body is one call on the tape."""
        if self.cached and mode.apply is None and active.trace is None:
            arrays, edges = arrays_of(inputs), edges_of(inputs)
            if (signature := signature_of(self, arrays, (*map(bool, edges),))).forward:
                return self._run_as_one(edges, arrays, signature)
        return self._body(inputs)

    def _body(self, inputs: Inputs) -> Outputs:
        result = self.forward(*inputs)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def compute(self, arrays: Sequence[Array | None]) -> Sequence[Array]:
        return [y.array for y in self._body(wrapped(arrays))]

    def compute_for_backward(self, wanted: Sequence[bool], arrays: Sequence[Any]) -> ForBackward:
        """`compute`, and what the parts keep for the gradients of the `wanted` inputs."""
        inputs = [
            x if x is None else Tensor.wrap(x, (Node([]), 0) if want else None)
            for x, want in zip(arrays, wanted)
        ]
        outputs = self._body(inputs)
        parts = [node for node in nodes_behind(edges_of(outputs)) if isinstance(node, Call)]
        kept = [x for call in parts for x in (*call.inputs, *call.outputs)]
        return ForBackward([y.array for y in outputs], kept)

    def backward(self, dy: Any, y: Any, *xs: Tensor | None) -> Grads:
        """For a call that ran as one: run the body again, and differentiate that.

        In a replay, the residuals stand in for the body's costly parts.
        """
        create_graph = mode.recording
        with switched(recording=True):
            inputs = [x if x is None else autograd.identity(x) for x in xs]
            outputs = self._body(inputs)
        dys = dy if isinstance(dy, tuple) else (dy,)
        seeds = [(y.edge, g) for y, g in zip(outputs, dys) if y.edge and g is not None]
        edges = [None if x is None else x.edge for x in inputs]
        ends = {*filter(None, edges)}
        found = dict(autograd.Pass(seeds, None, create_graph, ends, boundary=ends))
        return [found.get(edge) if edge else None for edge in edges]
