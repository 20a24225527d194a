"""The Layer class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any, Self

import numpy as np

from singa_lite import dtypes
from singa_lite.autograd import Parameter, Tensor, as_tensor, no_grad
from singa_lite.autograd.modes import mode, switched
from singa_lite.autograd.tensor import FromArray
from singa_lite.errors import ShapeError, StateError
from singa_lite.graph.trace import untraced, watch
from singa_lite.layer import first_call

__all__ = ["Layer"]


class Layer:
    """A function with parameters. Subclass it and write `forward`.

    Parameters whose shapes depend on the input belong in `initialize`, which runs once, with the
    arguments of the first `forward`. Assigning a Parameter or a Layer to an attribute, alone or in
    a list or a dict, is all that it takes to register it. Other Tensors count as state.
    """

    _initialized = False
    _first_call: str | None = None
    _training = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "forward" in vars(cls):
            cls.forward = _managed(vars(cls)["forward"])  # type: ignore[method-assign]

    def initialize(self, *args: Any, **kwargs: Any) -> None:
        """Create the parameters. Only the shapes and dtypes of the arguments should matter."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    @property
    def training(self) -> bool:
        """Whether Dropout and BatchNorm act as in training. An export sees False."""
        return self._training and mode.exported_shape is None

    @training.setter
    def training(self, training: bool) -> None:
        watch(self)
        self._training = bool(training)

    def train(self, mode: bool = True) -> Self:
        """Put this layer and those inside it in training mode. Recording is not affected."""
        self.training = mode
        for _, member in self.members():
            if isinstance(member, Layer):
                member.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def members(self) -> Iterator[tuple[str, Layer | Tensor]]:
        """The layers and tensors that this layer holds itself, by name."""
        return _members(vars(self))

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Layer | Tensor]]:
        """Every layer and tensor inside, by dotted name. A shared one comes once."""
        seen = {id(self)}

        def inside(layer: Layer, prefix: str) -> Iterator[tuple[str, Layer | Tensor]]:
            for name, member in layer.members():
                if id(member) not in seen:
                    seen.add(id(member))
                    yield prefix + name, member
                    if isinstance(member, Layer):
                        yield from inside(member, f"{prefix}{name}.")

        return inside(self, prefix)

    def get_states(self) -> dict[str, Tensor]:
        """The live parameters and other state, such as running statistics, by dotted name."""
        members = [("", self), *self.walk()]
        waiting = [member for _, member in members if _awaits_first_call(member)]
        if waiting and not self._initialized:
            raise StateError(
                f"{type(waiting[0]).__name__} creates its parameters on the first call. Call the "
                "model, or compile it, with an example input first."
            )
        return {name: t for name, t in members if isinstance(t, Tensor) and not t.creator}

    def get_params(self) -> dict[str, Tensor]:
        """The live parameters, frozen ones included, by dotted name."""
        return {name: t for name, t in Layer.get_states(self).items() if isinstance(t, Parameter)}

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Copy in Tensors or arrays by name. Nothing is copied unless all of them fit."""
        _copy_in(self.get_states(), states)

    def set_params(self, parameters: Mapping[str, Any]) -> None:
        _copy_in(self.get_params(), parameters)

    def adapt(self, value: Any) -> Any:
        """An array as a Tensor, floats in the parameters' dtype. Anything else stays as it is."""
        is_array = isinstance(value, np.ndarray | FromArray)
        return self.in_own_dtype(Tensor(value)) if is_array else value

    def in_own_dtype(self, x: Tensor) -> Tensor:
        if not dtypes.is_float(x.dtype):
            return x
        parameters = (member for _, member in self.walk() if isinstance(member, Parameter))
        return x.astype(next((parameter.dtype for parameter in parameters), dtypes.float32))


def _managed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `forward` itself, because SINGA's models call it directly."""

    @wraps(forward)
    def managed(self: Layer, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(self.adapt, args))
        kwargs = {name: self.adapt(value) for name, value in kwargs.items()}
        outer, mode.layer = mode.layer, self
        try:
            if not self._initialized:
                _initialize(self, args, kwargs)
            watch(self)
            return forward(self, *args, **kwargs)
        finally:
            mode.layer = outer

    return managed


def _initialize(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with untraced(), switched(apply=None, exported_shape=None):
        layer.initialize(*args, **kwargs)
    layer._initialized, layer._first_call = True, first_call.describe(args, kwargs)
    for _, member in layer.members():
        if type(member) is Tensor and member.requires_grad and not member.creator:
            member.__class__ = Parameter  # Otherwise it would get gradients and never train.


def _awaits_first_call(member: Layer | Tensor) -> bool:
    if not isinstance(member, Layer) or member._initialized:
        return False
    return type(member).initialize is not Layer.initialize


def _members(container: Any, prefix: str = "") -> Iterator[tuple[str, Layer | Tensor]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, Layer | Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, list | tuple | dict):
            yield from _members(value, f"{prefix}{key}.")


def _copy_in(targets: dict[str, Tensor], given: Mapping[str, Any]) -> None:
    values = {name: as_tensor(value) for name, value in given.items() if name in targets}
    if given and not values:
        raise StateError(f"None of the names {list(given)[:5]} is among {list(targets)[:5]}...")
    for name, value in values.items():
        if value.shape != targets[name].shape:
            raise ShapeError(f"{name} has shape {targets[name].shape}, but got {value.shape}.")
    with no_grad():
        fitted = {
            name: value.astype(targets[name].dtype).detach() for name, value in values.items()
        }
        for name, value in fitted.items():
            targets[name].assign(value)


def parameter_like(x: Tensor, values: Tensor) -> Parameter:
    """A parameter in float64 if x is, and otherwise in float32."""
    return Parameter(values, dtypes.float64 if x.dtype == dtypes.float64 else dtypes.float32)
