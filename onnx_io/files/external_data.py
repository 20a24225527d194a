"""Reading the tensors that a model keeps in files beside it, and from nowhere else."""

import os
from collections import Counter
from pathlib import Path, PureWindowsPath

import onnx

from onnx_io import limits
from onnx_io.errors import ModelError

_MOST_LINKS = 40


class ExternalData:
    """`path` is the model's file, or None if it came from memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._bytes_read: Counter[tuple[int, int]] = Counter()

    def bring_in(self, tensor: onnx.TensorProto) -> None:
        """Put the tensor's values inside it."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        subject = f"The tensor {tensor.name!r} is stored in {entries.get('location', '')!r}"
        file = self._file(entries.get("location", ""), subject)
        status = file.stat()
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", status.st_size - offset))
        except ValueError:
            raise ModelError(f"{subject}, at an offset or length that is no number.") from None
        if not 0 <= offset <= offset + length <= status.st_size:
            raise ModelError(
                f"{subject} at bytes {offset:,} to {offset + length:,}, but that external data "
                f"file has {status.st_size:,}. It is truncated, or belongs to another model."
            )
        self._bytes_read[status.st_dev, status.st_ino] += length
        limits.check_rereading(self._bytes_read[status.st_dev, status.st_ino], status.st_size)
        with file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
        tensor.ClearField("external_data")

    def _file(self, location: str, subject: str) -> Path:
        if self.path is None:
            raise ModelError(
                f"{subject}. Load the model by its path, so that external data is found."
            )
        # A download cache makes both files links into one other folder.
        first, *others = (hop.parent for hop in _hops(self.path))
        folders = [first, *[folder for folder in others if not _is_shared_store(folder.parent)]]
        # On Windows, merely resolving an absolute path can connect to another machine.
        is_relative = "\0" not in location and not PureWindowsPath(location).anchor
        routes = [_hops(folder / location) for folder in folders] if is_relative else []
        inside = [route[-1] for route in routes if _belongs_to_model(route, folders)]
        if not inside:
            raise ModelError(
                f"{subject}, which is outside the model's folder. External data is only read from "
                f"inside {folders[0]}."
            )
        for file in inside:
            if os.path.isfile(file):
                return file
        raise ModelError(f"{subject}, but that external data is missing. Put it in {folders[0]}.")


def _hops(path: Path) -> list[Path]:
    """`path`, each link that it leads through, and last the real file."""
    hops: list[Path] = []
    while os.path.islink(path) and len(hops) < _MOST_LINKS:
        hops.append(Path(os.path.realpath(path.parent), path.name))
        path = hops[-1].parent / os.readlink(path)
    return [*hops, Path(os.path.realpath(path))]


def _belongs_to_model(route: list[Path], folders: list[Path]) -> bool:
    """Whether the file is in the model's `folders`, or is a shared blob of its own repository.

    huggingface_hub keeps the large files of all repositories in one store, so lying there proves
    nothing. The link from the repository does:
    CACHE/REPOSITORY/snapshots/REVISION/NAME -> CACHE/REPOSITORY/blobs/ETAG -> CACHE/blobs/AB/HASH
    """
    *links, file = route
    if any(map(file.is_relative_to, folders)):
        return True
    if not links:
        return False
    blobs, store = links[-1].parent, file.parent.parent
    is_own = blobs in folders and blobs.name == "blobs"
    return is_own and store == blobs.parent.parent / "blobs" and _is_shared_store(store)


def _is_shared_store(folder: Path) -> bool:
    return os.path.isfile(folder / ".huggingface-shared-blobs")
