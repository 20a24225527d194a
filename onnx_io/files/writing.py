"""Writing a model to disk, whole or not at all."""

import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from onnx_io.files.contents import Contents, fill, is_large, writable_tensors
from singa_lite.files import replacing

PROTOBUF_LIMIT = 2**31 - 2**20
"""The most bytes that fit in one file, less a margin for the framing of each tensor."""
_WIDELY_READ_IR = 10
_ALIGNMENT = 4096  # Runtimes can map a tensor into memory if it starts on a page.


def fits_in_one_file(contents: Contents) -> bool:
    weights = sum(array.nbytes for array in contents.arrays.values())
    return bool(contents.proto.ByteSize() + weights < PROTOBUF_LIMIT)


def in_readable_version(model: onnx.ModelProto) -> None:
    """onnx stamps files with its newest format, which released runtimes refuse on sight."""
    needed = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(needed, _WIDELY_READ_IR))


@contextmanager
def serialized(contents: Contents) -> Iterator[bytes | str]:
    """The model as bytes, or as the path of a temporary file if it is too large for that."""
    if fits_in_one_file(contents):
        yield contents.filled().SerializeToString()
        return
    # Windows deletes no file that a runtime still has mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write(contents, Path(folder, "model.onnx"))
        yield str(Path(folder, "model.onnx"))


def write(contents: Contents, path: str | os.PathLike[str], external_data: bool = False) -> None:
    """Weights go to a second file if `external_data` says so, or if they must."""
    target = Path(path).resolve()
    # New data gets a new name, so that the old model stays whole until the new one replaces it.
    pattern = re.compile(rf"{re.escape(target.name)}(\.\d+)?\.data", re.IGNORECASE)
    earlier = {file for file in target.parent.glob("*.data") if pattern.fullmatch(file.name)}
    names = (f"{target.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    data = next(file for file in map(target.with_name, names) if not os.path.lexists(file))
    ours = _mentioned(earlier, [target]) | {data}
    try:
        with replacing(target) as draft:
            apart = external_data or not fits_in_one_file(contents)
            proto = _write_data(contents, data) if apart else contents.filled()
            draft.write_bytes(proto.SerializeToString())
    finally:
        # What is left over is the old data or, after a failure, the new. A copy may still need it.
        models = target.parent.glob("*.[oO][nN][nN][xX]*")
        copies = (file for file in models if file.suffix != ".data")
        ours -= _mentioned(ours, [target])
        for file in ours - _mentioned(ours, copies):
            file.unlink(missing_ok=True)


def _write_data(contents: Contents, data: Path) -> onnx.ModelProto:
    """Write the large tensors to `data`, and return the model that points at them."""
    proto = contents.copy().proto
    with replacing(data) as draft, draft.open("wb") as file:
        for name, tensor in writable_tensors(proto.graph, contents.arrays):
            array = contents.arrays[name]
            if not is_large(array.shape) or array.dtype.kind == "O":
                fill(tensor, array)
                continue
            whole = numpy_helper.from_array(array)
            offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            place = {"location": data.name, "offset": offset, "length": file.write(whole.raw_data)}
            tensor.data_type, tensor.dims[:] = whole.data_type, whole.dims
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
    return proto


def _mentioned(files: set[Path], models: Iterable[Path]) -> set[Path]:
    """Those of the data `files` that exist and that one of the `models` refers to."""
    existing = {file for file in files if file.exists()}
    contents = (model.read_bytes() for model in models if existing and model.is_file())
    return {file for content in contents for file in existing if file.name.encode() in content}
