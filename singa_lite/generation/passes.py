"""The compiled passes of a model, which all its calls of `generate` share."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol, TypeVar

from singa_lite.core.context import as_one_call, switched
from singa_lite.layer import Layer
from singa_lite.training.modes import graph_mode_allowed
from singa_lite.transforms.jit import Compiled
from singa_lite.transforms.jit.arguments import are_arrays, flattened
from singa_lite.transforms.jit.compiled import Series

T = TypeVar("T")
_SETTINGS = (int, float, str)
_BOOKKEEPING = {"_derived", *vars(Layer)} - {"_hooks", "_ties"}
"""Attributes of every layer that have no bearing on what it computes in eval mode."""


class Run(Protocol):
    """Gives `function(*arguments)` in eval mode, with no gradients. `name` tells functions apart.

    The arguments are tensors or None, alone or in containers.
    """

    def __call__(self, name: Hashable, function: Callable[..., T], *arguments: object) -> T: ...


class Passes:
    """A pass skips the model's Python, which would take longer than a small model's token.

    The weights are looked up once in each call of `generate`: a token pushes all else out of the
    caches, so visiting hundreds of tensors again would add a tenth to it. All else that the layers
    hold is compared once too, and if anything has changed the plans are made again.
    """

    def __init__(self) -> None:
        self._structure: list[object] = []
        self._compiled: dict[Hashable, Compiled] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Passes, ()

    def runner(self, net: Layer, use_graph: bool) -> Run:
        if use_graph and not self._is_current(net):
            self._structure, self._compiled = _structure_of(net), {}
        return partial(self._run, net, use_graph, Series())

    def _is_current(self, net: Layer) -> bool:
        new, old = _structure_of(net), self._structure
        return len(new) == len(old) and all(map(_is_same, new, old))

    def _run(
        self,
        net: Layer,
        use_graph: bool,
        series: Series,
        name: Hashable,
        function: Callable[..., T],
        *arguments: object,
    ) -> T:
        with switched(evaluating=True, recording=False, layer=net):
            if not use_graph:
                with graph_mode_allowed(False):
                    return function(*arguments)
            if name in self._compiled:
                return _call(self._compiled[name], series, function, arguments)
            was_current = self._is_current(net)
            self._compiled[name] = compiled = Compiled(as_one_call, warns=False)
            result = _call(compiled, series, function, arguments)
        if was_current:  # Layers settle their sizes on a first call, and the plan has seen that.
            self._structure = _structure_of(net)
        return result


def _call(
    compiled: Compiled, series: Series, function: Callable[..., T], arguments: tuple[Any, ...]
) -> T:
    if are_arrays(arguments):  # Looking for containers would add 2% to a small model's token.
        return compiled.as_one_call(None, function, *arguments, series=series)
    key, of_tensors, tensors = flattened(function, arguments, {})
    result: T = compiled.as_one_call(key, of_tensors, *tensors, series=series)
    return result


def _structure_of(net: Layer) -> list[object]:
    """Its members, with the settings and hooks of those that are layers."""
    structure: list[object] = []
    for member in (net, *[member for _, member in net.walk()]):
        structure.append(member)
        if isinstance(member, Layer):
            structure += [x for name, x in vars(member).items() if name not in _BOOKKEEPING]
    return structure


def _is_same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, _SETTINGS) and type(a) is type(b) and a == b)
