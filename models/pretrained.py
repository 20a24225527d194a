"""Reading published weights: a config.json and a model.safetensors, on the hub or in a folder."""

import json
import os
import re
from pathlib import Path
from typing import Any, TypeVar

import safetensors.numpy

from singa_lite import Tensor, model
from singa_lite.backend import NumpyArray
from singa_lite.errors import CheckpointError

Source = str | os.PathLike[str]
Arrays = dict[str, NumpyArray]
Net = TypeVar("Net", bound=model.Model)

_HUB_NAME = r"\w[\w.-]*/[\w.-]+"
_ENDINGS = {r"norm\.weight$": "norm.scale", r"\.weight$": ".W", r"(?<!norm)\.bias$": ".b"}


class Config(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise CheckpointError(f"The model's config.json does not give {key}.")


def read(source: Source) -> tuple[Config, Arrays]:
    """The config and the arrays. A folder of that name comes before the hub."""
    try:
        config = Config(json.loads(_file(source, "config.json").read_bytes()))
        return config, safetensors.numpy.load_file(_file(source, "model.safetensors"))
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot load {source}: {error}") from None


def _file(source: Source, name: str) -> Path:
    if isinstance(source, str) and not os.path.exists(source) and re.fullmatch(_HUB_NAME, source):
        from huggingface_hub import hf_hub_download  # Slow to import.

        return Path(hf_hub_download(source, name))
    if not Path(source, name).is_file():
        raise FileNotFoundError(f"{source} must be a folder with {name}, or owner/name on the hub.")
    return Path(source, name)


def require(config: Config, **allowed: list[object]) -> None:
    """Refuse a variant whose weights might fit, and would then give wrong results."""
    for key, values in allowed.items():
        if config.get(key) not in values:
            wanted = " or ".join(repr(value) for value in values if value is not None)
            raise CheckpointError(f"The model's {key} must be {wanted}, not {config.get(key)!r}.")


def renamed(arrays: Arrays, renames: dict[str, str]) -> Arrays:
    """Apply each substitution in turn, then turn PyTorch's endings into ours."""
    for pattern, replacement in (renames | _ENDINGS).items():
        arrays = {re.sub(pattern, replacement, name): array for name, array in arrays.items()}
    return arrays


def load(net: Net, example: Tensor, weights: Arrays, new: str | None = None) -> Net:
    """`net` in eval mode with all its states from `weights`, but those that start with `new`."""
    net.compile([example], is_train=False)
    wanted = [name for name in net.get_states() if not (new and name.startswith(new))]
    if missing := [name for name in wanted if name not in weights]:
        raise CheckpointError(f"The weights lack {len(missing)} arrays, such as {missing[:3]}.")
    net.set_states({name: weights[name].copy(order="C") for name in wanted})
    return net
