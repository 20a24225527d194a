"""The Layer class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import wraps
from itertools import chain
from typing import Any, Self

import numpy as np

from singa_lite import dtypes
from singa_lite.autograd import Parameter, Tensor
from singa_lite.core import tree
from singa_lite.core.context import context
from singa_lite.core.tensor import SCALARS, FromArray
from singa_lite.errors import ArgumentError, StateError
from singa_lite.layer import first_call, hooks, named_tensors
from singa_lite.layer.modes import evaluation_modes

__all__ = ["Layer"]


class Layer:
    """A function with parameters. Subclass it and write `forward`.

    Parameters whose shapes depend on the input belong in `initialize`, which runs once, with the
    arguments of the first `forward`. Assigning a Parameter or a Layer to an attribute, alone or in
    a list or a dict, is all that it takes to register it. Other Tensors count as state.
    """

    _initialized = False
    _grown = False
    """Whether it has gained, since its last call, a layer that has no parameters yet."""
    _made_in_forward = False
    _first_call: str | None = None
    _training = True
    _path = ""
    """What goes before the name of a member: "block.conv." for a layer at `net.block.conv`."""
    _registered: Mapping[str, Layer] = {}
    _hooks: tuple[hooks.ForwardHook, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments.")
        layer = super().__new__(cls)
        if context.layer is not None:
            layer._made_in_forward = True
        return layer

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, wrap in _WRAPPERS.items():
            if name in vars(cls):
                setattr(cls, name, wrap(vars(cls)[name]))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("adapt", "members", "walk"):
            raise ArgumentError(f"{name} is a method of every Layer. Choose another name.")
        if isinstance(vars(self).get(name), Parameter) and _cannot_train(value):
            raise ArgumentError(
                f"{self._path}{name} is a Parameter, and would stop training. Assign a "
                f"Parameter(...), or write the values with `{name}.data = ...`."
            )
        if context.layer is not None and name in vars(self):
            old, new = ([x for _, x in _members([held])] for held in (vars(self)[name], value))
            first_call.check_not_remade(old, new, self)
        super().__setattr__(name, value)
        if (
            context.layer is None
        ):  # In `forward` it may be an input, which is only being remembered.
            first_call.adopt(value)
        if isinstance(value, Layer | Parameter):
            self._welcome(value, name)

    def _welcome(self, member: Layer | Tensor, name: str) -> None:
        named_tensors.give_name(member, self._path + name)
        if self._initialized and isinstance(member, Layer) and any(first_call.awaited_in(member)):
            self._grown = True

    def initialize(self, *args: Any, **kwargs: Any) -> None:
        """Create the parameters. Only the shapes and dtypes of the arguments should matter.

        It runs once: calling it by hand again keeps the parameters.
        """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. Arrays among the arguments arrive as Tensors."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    @property
    def training(self) -> bool:
        """Whether Dropout and BatchNorm act as in training. An evaluation sees False."""
        if context.evaluating:
            return (evaluation_modes.get() or {}).get(id(self), False)
        return self._training

    @training.setter
    def training(self, training: bool) -> None:
        if (modes := evaluation_modes.get()) is None:
            self._training = bool(training)
        else:
            modes[id(self)] = bool(training)

    def train(self, mode: bool = True) -> Self:
        """Put this layer and those inside it in training mode. Recording is not affected."""
        self.training = mode
        for _, member in self.members():
            if isinstance(member, Layer):
                member.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def members(self) -> Iterator[tuple[str, Layer | Tensor]]:
        """The layers and tensors that this layer holds itself, by name."""
        held = {name: value for name, value in vars(self).items() if name != "_registered"}
        return _members({**self._registered, **held})

    def register_layers(self, *layers: Layer | Mapping[str, Layer]) -> None:
        """Adopt layers that a closure holds, as "ClassName_index" or as a dict names them."""
        registered = dict(self._registered)
        for item in layers:
            named = {f"{type(item).__name__}_{len(registered)}": item}
            registered.update(item if isinstance(item, Mapping) else named)  # type: ignore[arg-type]
        self._registered = registered
        named_tensors.name_members(self)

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
        return named_tensors.get(self._created(), "states")

    def get_params(self) -> dict[str, Tensor]:
        """The live parameters, frozen ones included, by dotted name."""
        return named_tensors.get(self._created(), "params")

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Copy in Tensors or arrays by name. Nothing is copied unless all of them fit.

        Names that this layer lacks are ignored, as long as one is known.
        """
        named_tensors.put(self._created(), "states", states)

    def set_params(self, parameters: Mapping[str, Any]) -> None:
        """`set_states`, for the parameters alone."""
        named_tensors.put(self._created(), "params", parameters)

    @property
    def _awaits_first_call(self) -> bool:
        return not self._initialized and type(self).initialize is not Layer.initialize

    def _created(self) -> Self:
        """A layer that a call has passed over is unused, and does not count as waiting."""
        grown = (x for _, x in self.walk() if isinstance(x, Layer) and x._grown)
        due = grown if self._initialized and not self._grown else [self]
        for waiting in chain.from_iterable(map(first_call.awaited_in, due)):
            raise StateError(
                f"{type(waiting).__name__} creates its parameters on the first call. Call the "
                "model, or compile it, with an example input first."
            )
        return self

    def freeze(self, *patterns: str) -> Self:
        """Stop training the parameters whose names match a pattern, or all of them for none.

        A pattern is a dotted name, in which * stands for anything. A layer's name covers all that
        is inside it. BatchNorm's statistics follow `train` and `eval`, not this.
        """
        return self._set_trainable(patterns, False)

    def unfreeze(self, *patterns: str) -> Self:
        """Undo `freeze`, with patterns of the same kind."""
        return self._set_trainable(patterns, True)

    def _set_trainable(self, patterns: tuple[str, ...], trainable: bool) -> Self:
        parameters = self.get_params()
        for name in matching(parameters, patterns):
            parameters[name].requires_grad = trainable
        return self

    def register_forward_pre_hook(self, function: Callable[..., Any]) -> hooks.ForwardHook:
        """Call `function(layer, args)` before each `forward`. It may return new arguments.

        Gives a handle with a `remove` method.
        """
        return hooks.ForwardHook(self, function, before=True)

    def register_forward_hook(self, function: Callable[..., Any]) -> hooks.ForwardHook:
        """Call `function(layer, args, output)` after each `forward`. It may return a new output."""
        return hooks.ForwardHook(self, function, before=False)

    def device_check(self, *tensors: Tensor) -> None:
        """SINGA's way to bring tensors to one device. There is only one."""

    def dtype_check(self, *tensors: Tensor) -> None:
        """SINGA's way to bring tensors to one dtype. Operators do that themselves."""

    def adapt(self, value: Any) -> Any:
        """An array or nested lists of numbers as a Tensor, floats in the parameters' dtype.

        Anything else stays as it is.
        """
        if type(value) is Tensor:
            return value
        value = listed_array(value, least_ndim=2)
        is_array = isinstance(value, (np.ndarray, FromArray))
        return self.in_own_dtype(Tensor(value)) if is_array else value

    def _adapted(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """A flat list is data if it comes first. Further on it may be a setting, like a shape."""
        if args and isinstance(args[0], list):
            args = listed_array(args[0]), *args[1:]
        return tuple(map(self.adapt, args))

    def in_own_dtype(self, x: Tensor) -> Tensor:
        """A float x in the parameters' dtype. Any other stays as it is."""
        if not dtypes.is_float(x.dtype):
            return x
        parameters = (member for _, member in self.walk() if isinstance(member, Parameter))
        return x.astype(next((parameter.dtype for parameter in parameters), dtypes.float32))


def listed_array(value: Any, least_ndim: int = 1) -> Any:
    """Lists of numbers as an array. Anything else, ragged lists included, stays as it is."""
    first, ndim = value, 0
    while isinstance(first, list) and first:
        first, ndim = first[0], ndim + 1
    if ndim >= least_ndim and isinstance(first, SCALARS):
        with suppress(ValueError):
            if (array := np.array(value)).dtype.kind in "biuf":
                return array
    return value


def _cannot_train(value: object) -> bool:
    return isinstance(value, np.ndarray) or (type(value) is Tensor and not value.requires_grad)


def matching(names: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    """The names that a pattern matches or leads to, or all of them if there is no pattern."""
    names, chosen = list(names), set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(f"Give each pattern as a string of its own, but got {pattern!r}.")
        globs = pattern, f"{pattern}.*"
        hits = {n for n in names if n == pattern or any(fnmatchcase(n, glob) for glob in globs)}
        if not hits:
            raise ArgumentError(f"{pattern!r} matches nothing. The names start with {names[:5]}.")
        chosen |= hits
    return [name for name in names if name in chosen or not patterns]


def _managed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `forward` itself, because SINGA's models call it directly."""

    def run(self: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args = self._adapted(args)
        if kwargs:
            kwargs = {name: self.adapt(value) for name, value in kwargs.items()}
        outer, context.layer = context.layer, self
        try:
            if not self._initialized:
                first_call.initialize(self, args, kwargs)
                if outer is not None and not self._path and any(self.members()):
                    # It was put in a list, which no assignment announced.
                    named_tensors.name_members(outer)
                    first_call.check_kept(self, outer)
            if self._grown:
                self._grown = False
            return forward(self, *args, **kwargs)
        finally:
            context.layer = outer

    @wraps(forward)
    def managed(self: Layer, /, *args: Any, **kwargs: Any) -> Any:
        if self._hooks and type(self).forward is managed:  # Not again for `super().forward`.
            return hooks.around(self, lambda args: run(self, args, kwargs), args)
        return run(self, args, kwargs)

    return managed


def _once(initialize: Callable[..., None]) -> Callable[..., None]:
    @wraps(initialize)
    def once(self: Layer, /, *args: Any, **kwargs: Any) -> None:
        if type(self).initialize is not once:
            initialize(self, *args, **kwargs)
        elif not self._initialized:
            first_call.initialize(self, self._adapted(args), kwargs)

    vars(once)["body"] = initialize
    return once


_WRAPPERS = {
    "forward": _managed,
    "initialize": _once,
    **dict.fromkeys(named_tensors.METHODS, named_tensors.overriding),
}


def _members(container: Any, prefix: str = "") -> Iterator[tuple[str, Layer | Tensor]]:
    for key, value in (tree.children(container) or {}).items():
        if isinstance(value, (Layer, Tensor)):
            yield f"{prefix}{key}", value
        else:
            yield from _members(value, f"{prefix}{key}.")


def parameter_like(x: Tensor, values: Tensor) -> Parameter:
    """A parameter in float64 if x is, and otherwise in float32."""
    return Parameter(values, dtypes.float64 if x.dtype == dtypes.float64 else dtypes.float32)
