"""`load`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from onnx_io.errors import ModelError
from onnx_io.files.contents import Contents
from onnx_io.files.reading import Source, blamed_on, read
from onnx_io.importing.model import ImportedModel
from onnx_io.importing.weights import Role, roles_of, separate_equal_weights
from onnx_io.protos.flow import Flow
from onnx_io.rewrites import dequantizing
from onnx_io.rewrites.cutting import cut

Patterns = str | Sequence[str]


def load(
    source: Source,
    outputs: str | Sequence[str] | None = None,
    *,
    trainable: Patterns = (),
    frozen: Patterns = (),
    dequantize: bool = False,
) -> ImportedModel:
    """A trainable Model, in eval mode, from a path, bytes, an open file or a ModelProto.

    `outputs` cuts the graph at the values so named. The file's weights train and its other floats
    do not, except those whose names match the patterns in `trainable` or in `frozen`, such as
    "encoder.*". `dequantize` turns a quantized file's weights and operators into float ones.
    """
    model = read(source)
    with blamed_on(source):
        if outputs is not None:
            cut(model, _listed(outputs))
        if dequantize:
            dequantizing.dequantize(model)
        contents = Contents.from_ir(model)
        separate_equal_weights(contents)
        roles = roles_of(Flow(contents.proto), contents.stored())
        thawed, held = _matching(roles, trainable), _matching(roles, frozen)
        net = ImportedModel(contents, roles | dict.fromkeys(thawed, Role.WEIGHT))
    for name in (held - thawed) & net.states.keys():
        net.states[name].requires_grad = False
    return net.eval()


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _matching(names: Collection[str], patterns: Patterns) -> set[str]:
    matched = set()
    for pattern in _listed(patterns):
        found = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            raise ModelError(
                f"The pattern {pattern!r} matches no stored float tensor. Their names start with "
                f"{list(names)[:5]}."
            )
        matched |= found
    return matched
