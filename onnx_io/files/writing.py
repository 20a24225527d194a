"""Writing a model to disk, whole or not at all."""

import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import EncodeError
from onnx import helper

from onnx_io.files.conversion import to_proto
from onnx_io.graphs import name_of
from onnx_io.stored import is_large, set_tensor, stored_values, tensor_of
from singa_lite.files import abandoned_folders, draft_for, replacing

PROTOBUF_LIMIT = 2**31 - 2**20
"""The most bytes that fit in one file, less a margin."""
_WIDELY_READ_IR = 10
_ALIGNMENT = 4096  # Runtimes can map a tensor into memory if it starts on a page.


def as_one_file(model: ir.Model) -> bytes | None:
    """The model with its weights inside, or None if that is more than protobuf can hold."""
    if sum(tensor_of(value).nbytes for value in _large_values(model)) >= PROTOBUF_LIMIT:
        return None
    try:
        content: bytes = to_proto(model).SerializeToString()
    except EncodeError:  # The weights fit, but not together with the graph.
        return None
    return content if len(content) < PROTOBUF_LIMIT else None


def _large_values(model: ir.Model) -> list[ir.Value]:
    values = stored_values(model.graph).values()
    return [value for value in values if is_large(tensor_of(value).shape.numpy())]


def lowest_ir_version(model: ir.Model) -> int:
    """The oldest version of the file format that has the model's opsets."""
    opsets = [helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    return helper.find_min_ir_version_for(opsets, ignore_unknown=True)


def in_readable_version(model: ir.Model) -> None:
    """onnx stamps files with its newest format, which released runtimes refuse on sight."""
    model.ir_version = min(model.ir_version, max(lowest_ir_version(model), _WIDELY_READ_IR))


@contextmanager
def serialized(model: ir.Model) -> Iterator[bytes | str]:
    """The model as bytes, or as the path of a temporary file if it is too large for that."""
    if content := as_one_file(model):
        yield content
        return
    # Windows deletes no file that a runtime still has mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write(model, Path(folder, "model.onnx"))
        yield str(Path(folder, "model.onnx"))


def write(model: ir.Model, path: str | os.PathLike[str], external_data: bool = False) -> None:
    """Weights go to a second file if `external_data` says so, or if they must."""
    target = Path(path).resolve()
    # New data gets a new name, so that the old model stays whole until the new one replaces it.
    pattern = re.compile(rf"{re.escape(target.name)}(\.\d+)?\.data", re.IGNORECASE)
    earlier = {file for file in target.parent.glob("*.data") if pattern.fullmatch(file.name)}
    names = (f"{target.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    data = next(file for file in map(target.with_name, names) if not os.path.lexists(file))
    left_by_kills = [folder / target.name for folder in abandoned_folders(target)]
    ours = _mentioned(earlier, [target, *left_by_kills]) | {data}
    with draft_for(path) as note:
        # If this save is killed, the next one learns here which data files it may delete.
        note.write_bytes(b"\n".join(file.name.encode() for file in ours))
        try:
            with replacing(target) as draft:
                content = None if external_data else as_one_file(model)
                draft.write_bytes(content or to_proto(_write_data(model, data)).SerializeToString())
        finally:
            _delete_unused(ours, target)


def _delete_unused(data: set[Path], target: Path) -> None:
    """That is the old data or, after a failure, the new. A copy of the model may still need it."""
    models = target.parent.glob("*.[oO][nN][nN][xX]*")
    copies = (file for file in models if file.suffix != ".data")
    unused = data - _mentioned(data, [target])
    for file in unused - _mentioned(unused, copies):
        file.unlink(missing_ok=True)


def _write_data(model: ir.Model, data: Path) -> ir.Model:
    """Write the large tensors to `data`, and return a model that points at them."""
    pointing = model.clone()
    with replacing(data) as draft, draft.open("wb") as file:
        for value in _large_values(pointing):
            tensor = tensor_of(value)
            if tensor.dtype != ir.DataType.STRING:
                offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                place = data.name, offset, file.write(tensor.tobytes())
                shape, name = ir.Shape(tensor.shape.numpy()), name_of(value)
                set_tensor(value, ir.ExternalTensor(*place, tensor.dtype, shape=shape, name=name))
    return pointing


def _mentioned(files: set[Path], models: Iterable[Path]) -> set[Path]:
    """Those of the data `files` that exist and that one of the `models` refers to."""
    existing = {file for file in files if file.exists()}
    contents = (model.read_bytes() for model in models if existing and model.is_file())
    return {file for content in contents for file in existing if file.name.encode() in content}
