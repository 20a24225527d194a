"""Errors that give our spelling to someone who has typed PyTorch's. None of its names works.

A missing name is explained where its lookup has already failed, which costs other lookups nothing.
A keyword or an ambiguous form needs a wrapper, so only constructors and the functions that have
such a form get one. Arithmetic, indexing, reshaping and the calls of most layers have none.
"""

# ruff: noqa: B010
# `setattr` attaches what a type checker should not see.

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import ModuleType
from typing import Any

from singa_lite import autograd, data, initializer, layer, opt, tensor
from singa_lite.autograd import Tensor
from singa_lite.callers import is_called_by_user
from singa_lite.habits.pytorch import ambiguous
from singa_lite.habits.pytorch.ambiguous import ElementCount, ValuesAlone
from singa_lite.habits.pytorch.renamings import RENAMINGS, hint
from singa_lite.layer.pooling import Pool

Function = Callable[..., Any]

_MODULES = autograd, tensor, initializer, layer, opt, data
_CONFIGURED = layer.Layer, opt.Optimizer, data.DataLoader
_MASKED = layer.MultiHeadAttention, layer.TransformerEncoderLayer, layer.TransformerDecoderLayer
_RENAMED_PARAMETERS = {"axis", "epsilon", "group", "ratio", "end"}
_CHECKS: dict[Function, Function] = {
    Tensor.split: ambiguous.split_method,
    Tensor.repeat: ambiguous.repeat_method,
    Tensor.max: ambiguous.extreme,
    Tensor.min: ambiguous.extreme,
    autograd.selu: ambiguous.activation,
    layer.SELU.__init__: ambiguous.activation,
    autograd.split: ambiguous.split,
    autograd.gather: ambiguous.gather,
    autograd.transpose: ambiguous.transpose,
    autograd.linear: ambiguous.linear,
    **{
        getattr(autograd, f"conv{kind}{n}d"): ambiguous.weighted
        for kind in ("", "_transpose")
        for n in (1, 2, 3)
    },
    autograd.pad: ambiguous.pad,
    autograd.flatten: ambiguous.flatten,
    autograd.hardsigmoid: ambiguous.hardsigmoid,
    initializer.normal: ambiguous.normal,
    layer.BatchNorm.__init__: ambiguous.batch_norm,
    layer.InstanceNorm.__init__: ambiguous.instance_norm,
    layer.Flatten.__init__: ambiguous.flatten,
    Pool.__init__: ambiguous.pool,
    **{f: partial(ambiguous.sizes, f.__name__) for f in (tensor.zeros, tensor.ones)},
    **{
        f: partial(ambiguous.combining, f.__name__)
        for f in (autograd.sum, autograd.mean, autograd.max, autograd.min)
    },
}
_GIVE_PAIRS: dict[Function, int] = {Tensor.max: 2, Tensor.min: 2, autograd.sort: 1}
"""PyTorch's give (values, indices) when they have at least this many arguments."""


def _explaining(function: Function) -> Function:
    """`function`, with its check for ambiguous forms, and with hints for PyTorch's keywords."""
    check, pair_from = _CHECKS.get(function), _GIVE_PAIRS.get(function)

    @wraps(function)
    def explaining(*args: Any, **named: Any) -> Any:
        if check and is_called_by_user():
            check(*args, **named)
        try:
            result = function(*args, **named)
        except TypeError as error:
            _add_keyword_hints(error, function, named)
            raise
        is_like_pair = pair_from and len(args) >= pair_from and "axis" not in named
        if is_like_pair and type(result) is Tensor and is_called_by_user():
            result.__class__ = ValuesAlone
        return result

    return explaining


def _add_keyword_hints(error: TypeError, function: Function, named: dict[str, Any]) -> None:
    known = inspect.signature(function).parameters
    if hints := "".join(hint("keyword", name) for name in named if name not in known):
        if function in _GIVE_PAIRS:
            hints += f" Here {ambiguous.NO_PAIR}"
        error.args = (f"{error}.{hints}",)


def _needs_wrapper(function: object) -> bool:
    if not inspect.isfunction(function):
        return False
    code = function.__code__  # `inspect.signature` of them all would slow down the import.
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return function in _CHECKS or not _RENAMED_PARAMETERS.isdisjoint(parameters)


def _public(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name, member in list(vars(module).items()):
        if name[0] != "_" and getattr(member, "__module__", "").startswith("singa_lite"):
            yield name, member


def _explain_calls() -> None:
    wrappers: dict[Function, Function] = {}
    classes: set[type] = set()
    for module in _MODULES:
        for name, member in _public(module):
            if _needs_wrapper(member):
                wrapper = wrappers.setdefault(member, _explaining(member))
                setattr(module, name, wrapper)
                # pickle finds a function by its home module, and wants the same object there.
                setattr(sys.modules[member.__module__], member.__name__, wrapper)
            elif inspect.isclass(member) and issubclass(member, _CONFIGURED):
                classes.update(member.__mro__[:-1])
    for cls in classes:
        if "__init__" in vars(cls):
            setattr(cls, "__init__", _explaining(vars(cls)["__init__"]))
    for cls in Tensor.__mro__[:-1]:
        for name, member in list(vars(cls).items()):
            if name[0] != "_" and _needs_wrapper(member):
                setattr(cls, name, _explaining(member))
    for cls in _MASKED:
        setattr(cls, "__call__", _call_with_masks)


def _call_with_masks(self: layer.Layer, *args: Any, **named: Any) -> Any:
    try:
        return self.forward(*args, **named)
    except TypeError as error:
        _add_keyword_hints(error, self.forward, named)
        raise


class _Absent:
    """A name that its class lacks. A `__getattr__` would slow down every other attribute."""

    def __init__(self, place: str, name: str) -> None:
        self.message = f"{place} has no attribute {name!r}.{hint(place, name)}"

    def __get__(self, instance: object, owner: type) -> "_Absent":
        if instance is None:
            return self
        raise AttributeError(self.message)


def _dir_without_absent(self: object) -> list[str]:
    names = object.__dir__(self)
    return [name for name in names if not isinstance(getattr(type(self), name, None), _Absent)]


def _hinting(look_up: Function, place: str) -> Function:
    """A `__getattr__`, whose last argument is the name."""

    def hinting(*args: Any) -> Any:
        try:
            return look_up(*args)
        except AttributeError as error:
            if advice := hint(place, args[-1]):
                error.args = (f"{error}.{advice}",)
            raise

    return hinting


def _refuse(module: str, name: str) -> None:
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _explain_names() -> None:
    for cls in Tensor, opt.Optimizer:
        setattr(cls, "__dir__", _dir_without_absent)
        for name in RENAMINGS[cls.__name__]:
            if not hasattr(cls, name):
                setattr(cls, name, _Absent(cls.__name__, name))
    for module in autograd, tensor, initializer, layer, opt:
        look_up = vars(module).get("__getattr__", partial(_refuse, module.__name__))
        vars(module)["__getattr__"] = _hinting(look_up, module.__name__.rpartition(".")[2])
    setattr(layer.Layer, "__getattr__", _hinting(vars(layer.Layer)["__getattr__"], "Layer"))


def _explain_size() -> None:
    count_of = vars(Tensor)["size"].fget

    @wraps(count_of)
    def size(self: Tensor) -> Any:
        count = count_of(self)
        return ElementCount(count) if type(count) is int and is_called_by_user() else count

    setattr(Tensor, "size", property(size))


def install() -> None:
    _explain_calls()
    _explain_names()
    _explain_size()
