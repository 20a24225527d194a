"""`generate` for an imported file that is a decoder in Optimum's form."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir

from onnx_io.decoder_form import (
    HAS_PAST,
    IDS,
    LOGITS,
    LOGITS_KEPT,
    MASK,
    PAST,
    POSITIONS,
    PRESENT,
    SETTINGS,
)
from onnx_io.errors import ModelError
from onnx_io.graphs import Data, names_of
from onnx_io.importing.readers import (
    AppendingReader,
    FileReader,
    only_appends,
    past_names,
    wanted_outputs,
)
from onnx_io.importing.variants import GraphVariants
from onnx_io.rewrites.caching import with_our_cache
from singa_lite import Tensor
from singa_lite.backend import NumpyArray
from singa_lite.callers import users_line
from singa_lite.generation import Generative
from singa_lite.generation.cached import CachedReader
from singa_lite.generation.passes import Run
from singa_lite.generation.readers import ByLength, Reader, Rereader
from singa_lite.generation.rules import Config
from singa_lite.generation.texts import Texts
from singa_lite.layer import KeyValueCache
from singa_lite.layer.weight_list import WeightForm

_TOKEN_KEYS = ("eos_token_id", "pad_token_id")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "context_length")
_FED_INPUTS = {IDS, MASK, POSITIONS, HAS_PAST, LOGITS_KEPT}


class Settings(NamedTuple):
    """What generation needs to know of a decoder, and its graph does not say."""

    generation_config: Config
    max_length: int | None = None


def settings_of(model: ir.Model, path: Path | None) -> Settings:
    """From the file's metadata, or else from the configuration files in its folder.

    A model on the hub keeps its files in a folder "onnx", and those one level up.
    """
    if IDS not in names_of(model.graph.inputs) or LOGITS not in names_of(model.graph.outputs):
        return Settings({})
    try:
        if SETTINGS in model.metadata_props:
            return Settings(**json.loads(model.metadata_props[SETTINGS]))
        if path is None:
            return Settings({})
        folder = path.absolute().parent
        folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
        config = _json_in(folders, "genai_config.json").get("model", {})
        config |= _json_in(folders, "config.json")
        tokens = {key: config[key] for key in _TOKEN_KEYS if key in config}
        max_length = next((config[key] for key in _CONTEXT_KEYS if key in config), None)
        return Settings(tokens | _json_in(folders, "generation_config.json"), max_length)
    except (ValueError, TypeError, OSError) as error:  # The graph itself may be all that is wanted.
        message = (
            f"generate will lack the model's stop tokens, as its config is unreadable: {error}"
        )
        warnings.warn_explicit(message, UserWarning, *users_line())
        return Settings({})


def _json_in(folders: Sequence[Path], name: str) -> dict[str, Any]:
    found = [folder / name for folder in folders if (folder / name).is_file()]
    return dict(json.loads(found[0].read_bytes())) if found else {}


def laid_out_for_tokens(weight: NumpyArray, form: WeightForm) -> NumpyArray:
    """A generated token reads a matrix a fifth faster if each output's weights lie together."""
    return np.asfortranarray(weight) if form.kind == "matrix" and form.inputs_first else weight


class ImportedDecoder(Generative):
    """Any imported model has `generate`, which says so if the file is no decoder."""

    runner: GraphVariants
    _derived: dict[str, Any]
    slides = False

    def _outputs_of(
        self, declared: GraphVariants, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Data, ...]:
        raise NotImplementedError

    def _reader(self, texts: Texts, run: Run) -> Reader:
        names = self.runner.inputs.names
        _check_form(self.runner)
        if "with our cache" not in self._derived:
            model = with_our_cache(self.runner.model)
            self._derived["with our cache"] = None if model is None else GraphVariants(model)
        if graph := self._derived["with our cache"]:
            return CachedReader(run, partial(self._logits_by, graph), lambda logits: logits)

        kind = AppendingReader if only_appends(self.runner) else FileReader
        new_reader = partial(kind, cast(Callable[..., Any], self), self.runner, run)
        if not past_names(self.runner):
            rereader = Rereader(lambda ids: new_reader().next_logits(Texts.of(ids)), None)
            return ByLength(lambda: rereader, texts.padding)
        # GroupQueryAttention counts the mask's ones, and takes them all to be at the start.
        op_types = {node.op_type for node in self.runner.model.graph.all_nodes()}
        if MASK in names and POSITIONS in names and "GroupQueryAttention" not in op_types:
            return new_reader()
        return ByLength(new_reader, texts.padding)

    def _logits_by(self, graph: GraphVariants, ids: Tensor, cache: KeyValueCache) -> Tensor:
        given = {IDS: ids, POSITIONS: cache.positions, LOGITS_KEPT: Tensor(1)}
        inputs = {name: given.get(name, cache) for name in graph.inputs.needed}
        return cast(Tensor, self._outputs_of(graph, (), inputs)[0])


def _check_form(graph: GraphVariants) -> None:
    missing = [name for name in wanted_outputs(graph) if name not in graph.interpreter.outputs]
    missing += [] if IDS in graph.inputs.names else [IDS]
    known = {*_FED_INPUTS, *past_names(graph)}
    unknown = [name for name in graph.inputs.needed if name not in known]
    if missing or unknown:
        flaw = f"lacks {missing[0]!r}" if missing else f"also needs the input {unknown[0]!r}"
        raise ModelError(
            f"generate needs a decoder in Optimum's form, from {IDS} and {PAST}* to {LOGITS} and "
            f"{PRESENT}*, but this file {flaw}."
        )
