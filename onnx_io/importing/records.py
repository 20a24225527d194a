"""What exporters leave in a file about where its stored tensors came from.

Our own exports note each tensor's role. PyTorch's newer exporter lists the module's parameters and
buffers, notes which of them each folded tensor was computed from, and keeps the call behind each
node. Its older exporter, Paddle's and TensorFlow's leave only names.
"""

import re
from collections.abc import Sequence

import onnx_ir as ir

from onnx_io.graphs import name_of
from onnx_io.importing.flow import Flow, Use
from onnx_io.stored import ROLE_KEY, stored_values, tensor_of

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_SIGNATURE_LINE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.M)
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SCOPES = "pkg.torch.onnx.name_scopes"
_CALL = "pkg.torch.onnx.fx_node"

_LITERAL = re.compile(r"^/(.*/)?Constant(_\d+)?_output_0$")
"""What PyTorch's older exporter calls a tensor that no module holds."""
_ATTRIBUTE = re.compile(r"(?!(val_)?\d+$)\w+(\.\w+)*")
_VARIABLE = re.compile(r"\.(weight|bias|[wb]_\d+)$|ReadVariableOp(_\d+)?(:0)?$")
"""How PyTorch's layers, Paddle and TensorFlow name their parameters."""
_RECURRENT_NAMES = {1: "weight_ih", 2: "weight_hh", 3: "bias"}


class Records:
    """`kinds` has "PARAMETER", "BUFFER" or "CONSTANT_TENSOR" for each path that PyTorch lists."""

    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        lines = _SIGNATURE_LINE.findall(graph.metadata_props.get(_SIGNATURE, ""))
        self.kinds: dict[str, str] = {path: kind for _, kind, path in lines}
        self._arguments: dict[str, str] = {argument: path for argument, _, path in lines}
        self.is_pytorchs = model.producer_name == "pytorch"
        self._names_intermediates = any((node.name or "").startswith("node_") for node in graph)
        stored = stored_values(graph).values()
        self._names_weights = any(self.is_attribute(x) or self.is_variable(x) for x in stored)
        self._whole = {paths[0] for paths in map(self._mentioned, stored) if len(paths) == 1}

    def role(self, value: ir.Value) -> str | None:
        """What our own exporter noted."""
        return tensor_of(value).metadata_props.get(ROLE_KEY)

    def sources(self, value: ir.Value) -> list[str] | None:
        """The paths of the module's tensors that it was made from, or None if that is not known."""
        if not self.kinds or not (value.name in self.kinds or _FOLDED_FROM in value.metadata_props):
            return None
        # A tensor is also mentioned where only its shape mattered.
        paths = self._mentioned(value)
        return [path for path in paths if path not in self._whole] or paths

    def _mentioned(self, value: ir.Value) -> list[str]:
        names = _quoted(value.metadata_props.get(_FOLDED_FROM, repr(value.name)))
        return [name for name in names if name in self.kinds]

    def correct_sources(self, value: ir.Value, paths: Sequence[str]) -> None:
        """Change the record, for a tensor that was taken out of a merged one."""
        if self.sources(value) != list(paths):
            value.metadata_props[_FOLDED_FROM] = repr(list(paths))

    def passed_to_call(self, node: ir.Node) -> list[str]:
        """The paths of the tensors in the call behind the node, a weight before its bias."""
        call = node.metadata_props.get(_CALL, "")
        names = [name for name in re.findall(r"%(\w+)", call) if name in self._arguments]
        return [self._arguments[name] for name in (names[::-1] if "aten.addmm" in call else names)]

    def passed_to(self, use: Use) -> str | None:
        """The path of the tensor that the module passed here, before equal ones were merged."""
        paths = self.passed_to_call(use.node)
        if len(paths) < 2:
            return paths[0] if paths else None
        # A layer's call lists its weight, then its bias, then any statistics, as ONNX nodes do.
        index = {"Add": 1, "Mul": 0}.get(use.node.op_type, use.position - 1)
        is_recurrent = use.node.op_type in ("GRU", "LSTM", "RNN")
        return paths[index] if 0 <= index < len(paths) and not is_recurrent else None

    def is_call_without_tensors(self, node: ir.Node) -> bool:
        """Whether the call behind a norm's node had nothing but its input and plain numbers."""
        arguments = node.metadata_props.get(_CALL, "").partition("(args")[2]
        return node.op_type.endswith("Normalization") and arguments.count("%") == 1

    def is_attribute(self, value: ir.Value) -> bool:
        """Whether its name is that of a PyTorch module's parameter or buffer."""
        name = name_of(value)
        is_path = bool(_ATTRIBUTE.fullmatch(name)) and (
            "." in name or not self._names_intermediates
        )
        maker = value.producer()
        return self.is_pytorchs and is_path and (maker is None or maker.op_type == "Identity")

    def is_variable(self, value: ir.Value) -> bool:
        """Whether its name is one that a framework gives to parameters."""
        return bool(_VARIABLE.search(name_of(value)))

    def is_literal(self, value: ir.Value) -> bool:
        """Whether PyTorch met it in `forward`. In a frozen module the weights are met there too."""
        is_node = self.is_pytorchs and not value.is_initializer()
        is_unowned = is_node or bool(_LITERAL.search(name_of(value)))
        return self._names_weights and is_unowned and not self.is_variable(value)

    def is_made_up(self, value: ir.Value, uses: Sequence[Use]) -> bool:
        """Whether an exporter may have supplied it, as the scale of a norm that has none."""
        in_norm = any(use.node.op_type.endswith("Normalization") for use in uses)
        name = name_of(value)
        return bool(_LITERAL.search(name) or (in_norm and re.fullmatch(r"val_\d+(_\d+)?", name)))

    def paths(self, value: ir.Value, flow: Flow) -> list[str]:
        """What the module called the parameters in it, as far as the file shows."""
        uses = flow.uses(value)
        if sources := self.sources(value):
            known = [*sources, *filter(None, map(self._tied_away, uses))]
            return [path for path in dict.fromkeys(known) if self.kinds[path] == "PARAMETER"]
        if self.is_attribute(value) or self.is_variable(value):
            return [name_of(value)]
        found = [self.passed_to(use) or self._beside_bias(use, flow) for use in uses]
        if not any(found):
            found = [*map(_in_scope, uses[:1])]
        return [path for path in dict.fromkeys(found) if path]

    def _tied_away(self, use: Use) -> str | None:
        """A tied weight is listed under each of its paths, but is passed under only one."""
        for module in _quoted(use.node.metadata_props.get(_SCOPES, ""))[-2:-1]:
            path, is_own = f"{module}.weight", (self.passed_to(use) or "").startswith(f"{module}.")
            is_matrix = use.slot in {("Gather", 0), ("MatMul", 1), ("Gemm", 1), ("Conv", 1)}
            if is_matrix and path in self.kinds and not is_own:
                return path
        return None

    def _beside_bias(self, use: Use, flow: Flow) -> str | None:
        """A transposed matrix loses its name, but the bias that goes with it does not."""
        added = [u for u in flow.next_uses(use.node) if u.node.op_type == "Add"]
        biases = [*use.node.inputs[2:3], *[bias for u in added for bias in u.partners]]
        for name in map(name_of, biases if use.position == 1 else []):
            if use.node.op_type in ("Conv", "Gemm", "MatMul") and re.search(
                r"(\.|_proj_)bias$", name
            ):
                return name.removesuffix("bias") + "weight"
        return None


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


def _in_scope(use: Use) -> str | None:
    """The node /layer1/layer1.0/conv/Conv belongs to the module layer1.0.conv."""
    name, op_type = use.node.name or "", use.node.op_type
    scopes = name.split("/")[1:-1] if name.startswith("/") else []
    # A numbered module repeats the name of the list that holds it.
    kept = [a for a, b in zip(scopes, [*scopes[1:], ""]) if not b.startswith(f"{a}.")]
    leaf = "bias" if op_type == "Add" or use.position == 2 else "weight"
    if op_type in ("GRU", "LSTM", "RNN"):
        leaf = _RECURRENT_NAMES.get(use.position, "state")
    return ".".join([*kept, leaf]) if kept else None
