"""Opening a checkpoint in which other tensors of the file trained than do now.

That is so after `trainable=`, and for checkpoints of format 1, which were written when the weights
were told apart otherwise. Every saved value is kept: a constant that has changed becomes a state
that does not train, and tied copies that have drifted apart become separate parameters.
"""

import copy
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_io.importing.copies import Tie
from onnx_io.importing.roles import Role
from onnx_io.importing.weights import Weights
from onnx_io.stored import array_of, stored_values
from singa_lite import Parameter, Tensor, layer
from singa_lite.backend import NumpyArray


class Reconciled(NamedTuple):
    weights: dict[str, NumpyArray]
    """The checkpoint's values under the model's names."""
    saved_as: dict[str, str]
    """For each parameter, the name under which an optimizer's state for it was saved."""
    added: dict[Tensor, Tensor]
    """For each new parameter, the one that it was tied to."""


class Match(NamedTuple):
    weights: dict[str, NumpyArray]
    saved_as: dict[str, str]
    parted: list[str]
    """The tied copies that need a parameter of their own."""
    changed_constants: list[str]


def match_checkpoint(
    saved: Mapping[str, NumpyArray],
    version: int,
    model: ir.Model,
    weights: Weights,
    states: Collection[str],
    ties: Mapping[str, Tie],
    first_values: Mapping[str, NumpyArray],
) -> Match:
    """What is missing or left over after this stays so, and makes the checkpoint a misfit."""
    saved_as = (
        _names_in_format_1(saved, weights) if version == 1 else {name: name for name in saved}
    )
    values = {name: saved[old] for name, old in saved_as.items()}
    if version == 1:
        values = dict(first_values) | values

    parted = []
    for name, tie in weights.ties.items():
        if tie.repeated_axes and name in values and values[name].shape == tie.shape:
            values.setdefault(tie.original, tie.first_of(values[name]))
        if (expected := _copy_in(values, tie)) is None:
            continue
        if name in ties and (name not in saved_as or np.array_equal(values[name], expected)):
            values.pop(name, None)
            continue
        if name in ties:
            parted.append(name)
        if name not in saved_as:
            values[name] = expected
        if tie.repeated_axes:
            del values[tie.original]

    stored, changed = stored_values(model.graph), []
    for name in weights.with_role(Role.CONSTANT):
        in_file = array_of(stored[name])
        if name in states:
            values.setdefault(name, in_file)
        elif name in values and np.array_equal(values[name], in_file):
            del values[name]
        elif name in values and values[name].shape == in_file.shape:
            changed.append(name)
    return Match(values, saved_as, parted, changed)


def _names_in_format_1(saved: Collection[str], weights: Weights) -> dict[str, str]:
    """For each tensor that was saved, its name then."""
    renamed, gone = dict[str, str](), set[str]()
    for name, former in weights.former_names.items():
        if name not in saved and (old := next(filter(saved.__contains__, former), None)):
            parts = _adapter(saved, old)
            renamed |= {name: old} | {f"adapters.{name}.{p}": key for p, key in parts.items()}
            if old not in weights.decisions:
                gone |= {old, *parts.values()}
    return {name: name for name in saved if name not in gone} | renamed


def with_constants_adapted(
    saved: Mapping[str, NumpyArray], weights: Weights, like: layer.Layer
) -> dict[str, NumpyArray]:
    """Merge the adapter of each matrix that is now a constant. `like` supplies the settings."""
    result = dict(saved)
    for name in weights.with_role(Role.CONSTANT):
        if name in saved and (parts := _adapter(saved, name)):
            adapter = copy.deepcopy(like)
            for part, key in parts.items():
                setattr(adapter, part, Parameter(result.pop(key)))
            result[name] = adapter(Tensor(saved[name])).numpy()
    return result


def _adapter(saved: Collection[str], name: str) -> dict[str, str]:
    """The keys of a weight's adapter, by the adapter's own names for them."""
    prefix = f"adapters.{name}."
    return {key.removeprefix(prefix): key for key in saved if key.startswith(prefix)}


def _copy_in(values: Mapping[str, NumpyArray], tie: Tie) -> NumpyArray | None:
    """What the copy is if it has not drifted, or None if its original does not fit."""
    original = values.get(tie.original)
    sizes = [n for axis, n in enumerate(tie.shape) if n != 1 and axis not in tie.repeated_axes]
    if original is None or sorted(n for n in original.shape if n != 1) != sorted(sizes):
        return None
    return tie.copy_of(Tensor.wrap(original)).numpy()
