"""Getting a model ready for the weights of a checkpoint."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from singa_lite.autograd import Parameter, Tensor, no_grad
from singa_lite.backend import NumpyArray
from singa_lite.layer import first_call
from singa_lite.layer.base import Layer
from singa_lite.layer.ownership import closure_members, layers_in
from singa_lite.layer.weighted import Weighted


def create_parameters(
    model: Layer,
    first_calls: Mapping[str, str | None],
    uncalled: Collection[str],
    lenient: bool = False,
) -> list[str]:
    """Initialize each layer with the shapes that it saw in the saved run. Gives what went wrong.

    With `lenient`, the saved run may have left out the layers that only closures lead to.
    """
    problems: list[str | None] = []
    visited = set(uncalled)
    optional = {id(x) for x in _behind_closures(model)} if lenient else set()
    # A layer's `initialize` may make more layers.
    while layers := {p[:-1]: x for p, x in layers_in(model) if p[:-1] not in visited}:
        visited.update(layers)
        for name, layer in layers.items():
            if name in first_calls:
                problems.append(_repeat_first_call(name, layer, first_calls[name]))
            elif layer._awaits_first_call and id(layer) not in optional:
                problems.append(f"the layer {name!r} is missing")
    return [problem for problem in problems if problem]


def _repeat_first_call(name: str, layer: Layer, description: str | None) -> str | None:
    if description and not layer._initialized:
        try:
            args, kwargs = first_call.arguments(description)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            return f"the note on the first call of {name!r} is damaged"
        try:
            first_call.initialize(layer, args, kwargs)
        except (ValueError, TypeError, AttributeError) as error:
            return f"the layer {name!r} cannot take its saved first call ({error})"
    elif layer._awaits_first_call:
        return f"the layer {name!r} can be loaded only after the model's first call"
    else:
        layer._initialized, layer._grown = True, False
    return None


def complete_format_1(
    model: Layer, weights: Mapping[str, NumpyArray], uncalled: Collection[str]
) -> dict[str, NumpyArray]:
    """The `weights` of a format 1 file, under the names that the model's states have now.

    That format left out what only closures lead to, and the weights of a layer that had not been
    called. Those keep their values.
    """
    unsaved = {id(x) for x in _behind_closures(model)}
    for prefix, layer in layers_in(model):
        if isinstance(layer, Weighted) and prefix[:-1] in uncalled:
            unsaved.update(id(member) for _, member in layer.members())
    states = model.get_states().items()
    kept = {name: x.numpy() for name, x in states if id(x) in unsaved and name not in weights}
    return {**kept, **weights}


def settle_ties(model: Layer, weights: Mapping[str, NumpyArray]) -> dict[str, NumpyArray]:
    """`weights` without those that only repeat a tie. Where the saved two differ, it unties them.

    Format 1 stored a view of a frozen parameter as a state, and `merge_lora` unties a head.
    """
    weights = dict(weights)
    names = {id(state): name for name, state in model.get_states().items()}
    for prefix, layer in list(layers_in(model)):
        for name, tie in layer._ties.items():
            if (view := weights.get(prefix + name)) is None:
                continue
            source = weights.get(names.get(id(tie.parameter), ""))
            if source is None or source.shape != tie.parameter.shape:
                continue  # The caller reports it.
            with no_grad():
                is_tied = np.array_equal(tie.view_of(Tensor(source)), view)
            if is_tied:
                del weights[prefix + name]
            elif view.shape == getattr(layer, name).shape:
                first_call.restore_on_failure(layer)
                setattr(layer, name, Parameter(view, requires_grad=tie.parameter.requires_grad))
    return weights


def _behind_closures(model: Layer) -> Iterator[Layer | Tensor]:
    for _, layer in layers_in(model):
        for _, member in closure_members(layer):
            yield member
            if isinstance(member, Layer):
                yield from (inner for _, inner in member.walk())
