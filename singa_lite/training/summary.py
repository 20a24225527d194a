"""`summary`, which is a method of Model."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, TextIO

from singa_lite.autograd import Parameter, Tensor, no_grad
from singa_lite.data import leaves
from singa_lite.layer import Layer, first_call
from singa_lite.training.modes import in_mode, layers_of
from singa_lite.training.steps import map_outputs


def summary(model: Layer, inputs: Any = None, *, file: TextIO | None = None) -> None:
    """Print each layer with its output's shape, and each parameter with its own, and the counts.

    `inputs` is an example for `forward`, or a list of them. It defaults to the first call's shapes.
    """
    shapes: dict[int, str] = {}
    if inputs is not None:
        shapes = _output_shapes(model, inputs if isinstance(inputs, list | tuple) else [inputs], {})
    elif model._first_call:
        shapes = _output_shapes(model, *first_call.arguments(model._first_call))
    parameters = model.get_params().values()

    rows = [("Name", "Type", "Shape", "Parameters")]
    for name, member in [("(model)", model), *model.walk()]:
        # A name from a file could hold a terminal's control codes.
        name = name if name.isprintable() else repr(name)
        if isinstance(member, Layer):
            count = sum(p.size for _, p in member.walk() if isinstance(p, Parameter))
            rows.append((name, type(member).__name__, shapes.get(id(member), ""), f"{count:,}"))
        elif isinstance(member, Parameter):
            kind = f"{member.dtype}{'' if member.requires_grad else ', frozen'}"
            rows.append((f"  {name}", kind, str(member.shape), f"{member.size:,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    for *texts, number in rows:
        print(*map(str.ljust, texts, widths), number.rjust(widths[-1]), sep="  ", file=file)
    total = sum(p.size for p in parameters)
    trainable = sum(p.size for p in parameters if p.requires_grad)
    megabytes = sum(p.nbytes for p in parameters) / 1e6
    print(f"{total:,} parameters ({megabytes:.1f} MB), {trainable:,} of them trainable", file=file)


def _output_shapes(model: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, str]:
    """By the layer's id, from a traced call, which computes nothing and changes no state."""
    shapes: dict[int, str] = {}

    def note(layer: Layer, args: Any, output: Any) -> None:
        outputs = leaves(map_outputs(Tensor.detach, output))
        text = " ".join(str(y.shape) for y in outputs if isinstance(y, Tensor))
        shapes.setdefault(id(layer), text)

    with ExitStack() as hooks, in_mode(model, training=False):
        for layer in layers_of(model).values():
            hooks.enter_context(layer.register_forward_hook(note))
        with no_grad():
            first_call.rehearse(model, args, kwargs)
    return shapes
