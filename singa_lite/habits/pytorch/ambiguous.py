"""Calls that are valid both here and in PyTorch, but with different results.

Each check takes the arguments of the call that it watches. It refuses the form that PyTorch
shares, and names one that it does not, which is usually the same call with a keyword. Where
SINGA's scripts make the very same call, it warns instead, so that those still run.
"""

import dis
import sys
from collections.abc import Iterator
from typing import Any

from singa_lite.autograd import Parameter, Tensor
from singa_lite.callers import is_called_by_user, warn
from singa_lite.errors import ArgumentError
from singa_lite.layer import Linear
from singa_lite.layer.ownership import all_layers


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def split_method(x: Tensor, parts: object = None, /, *rest: object, **named: object) -> None:
    if _is_int(parts) and "axis" not in named:
        raise ArgumentError(
            f"split({parts}) would make {parts} pieces, where PyTorch makes pieces of size "
            f"{parts}. Write split(parts={parts}, axis=...) for that many, or list the sizes."
        )


def split(*args: object, **named: object) -> None:
    if len(args) == 3 and _is_int(args[2]):
        raise ArgumentError(
            "split takes (x, axis, parts), where PyTorch's takes (x, size, dim). Write "
            "x.split(parts=count, axis=axis), or list the sizes."
        )


def repeat_method(x: Tensor, *args: object, **named: object) -> None:
    if not named and args and (len(args) >= x.ndim or isinstance(args[0], tuple)):
        raise ArgumentError(
            "repeat repeats each element, as NumPy's does: write repeat(count, axis=axis). For "
            "PyTorch's, which repeats the whole tensor, write autograd.tile(x, repeats)."
        )


def gather(*args: object, **named: object) -> None:
    match args:
        case (Tensor() as x, _, Tensor() as indices) if 1 < x.ndim == indices.ndim:
            raise ArgumentError(
                "gather takes whole slices: write x.take(indices, axis) for those. For PyTorch's, "
                "which takes single elements, write autograd.take_along_axis(x, indices, axis)."
            )


def combining(name: str, *xs: object, **named: object) -> None:
    """For sum, mean, max and min, which combine several tensors element by element."""
    is_scalar = bool(xs) and isinstance(xs[0], Tensor) and xs[0].ndim == 0  # Both readings agree.
    if named or (len(xs) == 1 and not is_scalar):
        raise ArgumentError(
            f"autograd.{name} combines several tensors element by element. To reduce one, write "
            f"x.{name}() or x.{name}(axis=axis)."
        )


def transpose(*args: object, **named: object) -> None:
    if len(args) == 3:
        raise ArgumentError("transpose takes an order of all axes. Write x.swapaxes(a, b).")


def pad(*args: object, **named: object) -> None:
    if "pad" in named or (len(args) > 1 and not isinstance(args[1], str)):
        raise ArgumentError(
            'Write pad(x, "constant", pads), with the leading width of every axis and then the '
            "trailing ones. PyTorch's pairs go from the last axis back."
        )


def sizes(name: str, *args: object, **named: object) -> None:
    if len(args) > 1 and all(map(_is_int, args)):
        raise ArgumentError(f"{name} takes the shape as one argument. Write {name}({args}).")


def normal(*args: object, **named: object) -> None:
    if len(args) > 2:
        raise ArgumentError(
            "normal takes the std first, and PyTorch's the mean. Name them: std=..., mean=..."
        )


def weighted(
    x: object = None, W: object = None, b: object = None, *rest: object, **named: object
) -> None:
    """For the convolutions, whose third argument is often a layer's `bias`."""
    if isinstance(b, bool):
        raise ArgumentError("A layer's `bias` only says whether it has one. The tensor is its `b`.")


def linear(x: object = None, weight: object = None, bias: object = None, **named: object) -> None:
    weighted(x, weight, bias)
    # Only a square one would pass for its transpose.
    is_square = isinstance(weight, Parameter) and len({*weight.shape}) == 1
    if is_square and (getattr(weight, "name", None) or "").endswith("W"):
        linears = [layer for layer in all_layers.values() if isinstance(layer, Linear)]
        if any(vars(layer).get("W") is weight for layer in linears):
            raise ArgumentError(
                "linear takes a weight (out, in), but a Linear's W is (in, out). Pass W.T, or "
                "write x @ W.T if the transpose is meant."
            )


def extreme(x: Tensor, other: object = None, /, *rest: object, **named: object) -> None:
    if isinstance(other, Tensor) and other.ndim:
        raise ArgumentError("max and min take an axis. Write autograd.maximum or minimum(x, y).")


def activation(_: object = None, alpha: object = None, /, *rest: object, **named: object) -> None:
    if isinstance(alpha, bool):
        raise ArgumentError("This argument is `alpha`. There is no `inplace`, so leave it out.")


def hardsigmoid(*args: object, **named: object) -> None:
    activation(*args)
    if len(args) == 1 and "alpha" not in named:
        warn("hardsigmoid has SINGA's slope. Say alpha=0.2 for that, or alpha=1 / 6 for PyTorch's.")


def flatten(_: object = None, axis: object = 1, /, *end: object, **named: object) -> None:
    """For the function and for the layer's constructor."""
    advice = "For PyTorch's, which keeps the other axes, write x.flatten(start, end)."
    if end:
        raise ArgumentError(f"Flattening takes one axis, and always gives a matrix. {advice}")
    if axis != 1:
        warn(f"Flattening always gives a matrix: say axis={axis} if that is meant. {advice}")


def batch_norm(_: object, *args: Any, momentum: float | None = None, **named: object) -> None:
    given = [x for x in (*args[:2], momentum) if isinstance(x, float)]
    if given and given[0] < 0.5:
        raise ArgumentError(
            "BatchNorm takes (channels, momentum, epsilon), and its momentum weights the history, "
            f"so {given[0]} would keep almost none. For PyTorch's momentum=m write decay=1 - m, "
            "and for its eps write epsilon=."
        )


def instance_norm(_: object, *args: object, **named: object) -> None:
    if len(args) > 2 and isinstance(args[2], float):
        raise ArgumentError("InstanceNorm takes (channels, epsilon, affine), and has no momentum.")


def pool(layer: Any, *args: object, **named: object) -> None:
    padding = args[2] if len(args) > 2 else named.get("padding", 0)
    is_padded = any(padding) if isinstance(padding, tuple | list) else padding
    if is_padded and not layer.is_max and len(args) < 7 and "count_include_pad" not in named:
        warn(
            "This average leaves the padding out, as SINGA's does. Say count_include_pad=False for "
            "that, or count_include_pad=True for PyTorch's."
        )


NO_PAIR = "max, min and sort give the values alone, and argmax, argmin and argsort the indices."


class ValuesAlone(Tensor):
    """What `x.max(1)`, `x.min(1)` and `sort(x)` give the user.

    PyTorch's give (values, indices). Taken apart as that pair, this would give its first two rows.
    """

    __slots__ = ()
    _ADVICE = f"{NO_PAIR} To take rows of the values, name the axis, as in x.max(axis=1)."

    def __getitem__(self, index: object) -> Tensor:
        if _is_int(index) and index in (0, 1) and is_called_by_user():
            raise ArgumentError(self._ADVICE)
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Tensor]:
        # Only the caller's instruction tells `a, b = x` from a loop over x.
        caller = sys._getframe(1)
        code, argument = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if (dis.opname[code], argument) == ("UNPACK_SEQUENCE", 2):
            raise ArgumentError(self._ADVICE)
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, *super().__reduce__()[1:]

    def __repr__(self) -> str:
        return repr(Tensor.wrap(self.array, self.edge))


class ElementCount(int):
    """What `x.size` gives the user, so that `x.size(0)` can say what to write."""

    def __call__(self, *args: object, **named: object) -> None:
        raise TypeError("x.size is the number of elements. For the sizes, write x.shape[axis].")

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)
