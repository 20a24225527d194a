"""`save_states` and `load_states`, which are methods of Model.

A checkpoint is a safetensors file. Its tensors are "model/NAME", "optimizer/KEY",
"optimizer/SLOT/NAME" and "aux/NAME". An optimizer in another attribute has "optimizer.ATTRIBUTE"
for its first part. The rest is JSON, under "singa_lite" in its metadata.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import safetensors.numpy

from singa_lite import dtypes, files
from singa_lite.autograd import Tensor
from singa_lite.backend import NumpyArray
from singa_lite.core.transaction import transaction
from singa_lite.errors import ArgumentError, CheckpointError, StateError
from singa_lite.layer import first_call
from singa_lite.ops.random import Generator, generator
from singa_lite.opt import DistOpt, Optimizer
from singa_lite.training.modes import layers_of

if TYPE_CHECKING:
    from singa_lite.model import AnyOptimizer, Model

VERSION = 1
Path = str | os.PathLike[str]
Arrays = dict[str, NumpyArray]


class SavedOptimizer(NamedTuple):
    kind: str
    states: dict[str, Any]
    path: Path

    def restore(self, optimizer: AnyOptimizer) -> None:
        try:
            if _kind(optimizer) != self.kind:
                raise StateError(f"It was saved with {self.kind}, not {_kind(optimizer)}.")
            optimizer.set_states(self.states)
        except StateError as error:
            raise CheckpointError(
                f"{self.path} does not fit the optimizer. {error} To start a new one from these "
                "weights, use load_states(path, weights_only=True)."
            ) from None

    def offer(self, optimizer: AnyOptimizer) -> None:
        """For an optimizer that was set after the load. One of another kind starts afresh."""
        if _kind(optimizer) == self.kind:
            self.restore(optimizer)


def _kind(optimizer: AnyOptimizer) -> str:
    return type(getattr(optimizer, "opt", optimizer)).__name__


def _optimizers(model: Model) -> dict[str, AnyOptimizer]:
    """Its own, and any that it holds as a GAN does, by the first part of their tensors' names."""
    found = {} if model._optimizer is None else {"optimizer": model._optimizer}
    held = [(f"optimizer.{name}", value) for name, value in vars(model).items()]
    for prefix, value in held:
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            held += [(f"{prefix}.{k}", x) for k, x in items if isinstance(x, Optimizer | DistOpt)]
        elif isinstance(value, Optimizer | DistOpt) and value not in found.values():
            found[prefix] = value
            if value.params is None:  # Only the model can then name what it trains.
                value.state.model = model
    return found


def _restore_optimizers(model: Model, saved: Mapping[str, SavedOptimizer]) -> None:
    with ExitStack() as undo:
        for prefix, optimizer in _optimizers(model).items():
            if prefix in saved:
                before = optimizer.get_states()
                saved[prefix].restore(optimizer)
                undo.callback(optimizer.set_states, before)
        undo.pop_all()


def save_states(model: Model, fpath: Path, aux_states: Mapping[str, Any] | None = None) -> None:
    """Write the weights, the optimizer's state and the random state, all at once or not at all.

    `aux_states` holds your own arrays, Tensors and JSON values, which `load_states` returns.
    """
    tensors: dict[str, Any] = {f"model/{name}": t for name, t in model.get_states().items()}
    optimizer, notes = model._optimizer, {}
    optimizers = _optimizers(model)
    for prefix, each in optimizers.items():
        for key, value in each.get_states().items():
            by_name = value if isinstance(value, dict) else {None: value}
            tensors |= {"/".join(filter(None, (prefix, key, n))): t for n, t in by_name.items()}
    for name, value in (aux_states or {}).items():
        if isinstance(value, Tensor | np.ndarray) and value.dtype.kind not in "OUS":
            tensors[f"aux/{name}"] = value
        else:
            notes[name] = value
    arrays = {
        key: np.asarray(x.array if isinstance(x, Tensor) else x) for key, x in tensors.items()
    }
    layers = layers_of(model)
    header = {
        "version": VERSION,
        "optimizer": None if optimizer is None else _kind(optimizer),
        "optimizers": {prefix: _kind(each) for prefix, each in optimizers.items()},
        "others": [key for key in tensors if not key.startswith("model/")],
        "first_calls": {name: x._first_call for name, x in layers.items() if x._initialized},
        "uncalled": [name for name, x in layers.items() if not x._initialized],
        "orders": {key: _order(x) for key, x in arrays.items() if not x.flags.c_contiguous},
        "random": generator.get_state(),
        "aux": notes,
    }
    metadata = {"singa_lite": json.dumps(header, default=_as_json)}
    # safetensors reads the memory as it lies, whatever the strides.
    arrays = {key: np.asarray(x, order="C") for key, x in arrays.items()}
    with files.replacing(fpath) as draft:
        try:
            safetensors.numpy.save_file(arrays, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {fpath}: {error}") from None


def _order(array: NumpyArray) -> list[int]:
    """The axes as they lie in memory. Sums follow that order, so it decides the last bits."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _in_order(array: NumpyArray, order: list[int] | None) -> NumpyArray:
    if order is None or len(order) != array.ndim:
        return array
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def _as_json(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray | Tensor):
        raise ArgumentError(
            f"aux_states can hold arrays, Tensors and JSON values, but no {type(value).__name__}."
        )
    return value.tolist()


def load_states(model: Model, fpath: Path, *, weights_only: bool = False) -> dict[str, Any]:
    """Go back to a checkpoint, and return its `aux_states`. Nothing changes unless all of it fits.

    The model need not have been called, and the optimizer may be set afterwards. `weights_only`
    leaves the optimizer and the random state alone, as fine-tuning wants.
    """
    header, arrays = _read(fpath)
    weights, kinds = _under("model/", arrays), header["optimizers"]
    saved = {
        prefix: SavedOptimizer(kind, _nested(_under(f"{prefix}/", arrays)), fpath)
        for prefix, kind in (kinds | {"optimizer": header["optimizer"]}).items()
        if kind and not weights_only
    }
    random = generator.get_state()
    try:
        with transaction():
            others = [key for key in arrays if not key.startswith("model/")]
            problems = [
                *_create_parameters(model, header),
                *_missing_and_extra(header["others"], others),
            ]
            if problems := problems or list(_misfits(model.get_states(), weights)):
                more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
                raise CheckpointError(
                    f"{fpath} does not fit this {type(model).__name__}, so nothing was loaded: "
                    f"{'; '.join(problems[:10])}{more}."
                )
            _restore_optimizers(model, saved)
    finally:
        generator.set_state(random)  # Creating the parameters drew from it.
    model.set_states({name: Tensor.wrap(array) for name, array in weights.items()})
    model._remembered.optimizer = saved.get("optimizer") if model._optimizer is None else None
    if not weights_only:
        generator.set_state(header["random"])
    return {**header["aux"], **_under("aux/", arrays)}


_HEADER = {"others": list, "first_calls": dict, "uncalled": list, "aux": dict, "optimizer": object}


def _read(path: Path) -> tuple[dict[str, Any], Arrays]:
    open(path, "rb").close()  # Its errors name the file and the cause, and safetensors' do not.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "singa_lite" not in metadata:
                raise ValueError("save_states did not write it. Give plain weights to set_states")
            header = json.loads(metadata["singa_lite"])
            if header["version"] > VERSION:
                raise ValueError(f"its format {header['version']} needs a newer singa_lite")
            if not all(isinstance(header[key], kind) for key, kind in _HEADER.items()):
                raise ValueError("its header is damaged")
            header["optimizers"] = dict(header.get("optimizers", {}))
            Generator().set_state(header["random"])
            orders, keys = dict(header.get("orders", {})), file.keys()
            return header, {key: _in_order(file.get_tensor(key), orders.get(key)) for key in keys}
    except safetensors.SafetensorError as error:
        cause = f"it is cut short, or is no safetensors file ({error})"
    except (KeyError, TypeError, OverflowError):
        cause = "its header is damaged"
    except ValueError as error:
        cause = str(error)
    raise CheckpointError(f"Cannot load {path}: {cause}.")


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


def _nested(arrays: Arrays) -> dict[str, Any]:
    states: dict[str, Any] = {}
    for key, array in arrays.items():
        slot, slash, name = key.partition("/")
        states[slot] = states.get(slot, {}) | {name: array} if slash else array
    return states


def _create_parameters(model: Model, header: dict[str, Any]) -> Iterator[str]:
    """Initialize layers with the shapes that they saw in the saved run. Yields what goes wrong."""
    calls, visited = header["first_calls"], set(header["uncalled"])
    # A layer's `initialize` may make more layers.
    while layers := {name: x for name, x in layers_of(model).items() if name not in visited}:
        visited.update(layers)
        for name, layer in layers.items():
            description = calls.get(name)
            if description and not layer._initialized:
                first_call.initialize(layer, *first_call.arguments(description))
            elif layer._awaits_first_call:
                yield (
                    f"the layer {name!r} can be loaded only after the model's first call"
                    if name in calls
                    else f"the layer {name!r} is missing"
                )
            elif name in calls:
                layer._initialized, layer._grown = True, False


def _missing_and_extra(wanted: Any, found: Any) -> Iterator[str]:
    wanted, found = dict.fromkeys(wanted), dict.fromkeys(found)
    yield from (f"{name!r} is missing" for name in wanted if name not in found)
    yield from (f"{name!r} is extra" for name in found if name not in wanted)


def _misfits(states: Mapping[str, Tensor], weights: Arrays) -> Iterator[str]:
    yield from _missing_and_extra(states, weights)
    for name, state in states.items():
        saved = weights.get(name, state)
        if saved.shape != state.shape:
            yield f"{name!r} has shape {saved.shape}, but the model's has {state.shape}"
        elif dtypes.is_float(saved.dtype) != dtypes.is_float(state.dtype):
            yield f"{name!r} is {saved.dtype}, but the model's is {state.dtype}"
