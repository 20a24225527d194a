"""All that is known about a file's stored floats: their roles, their other names and their ties."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import onnx_ir as ir

from onnx_io.importing.copies import (
    Tie,
    find_repeats,
    find_ties,
    restore_biases,
    separate_merged,
    stored_floats,
)
from onnx_io.importing.flow import Flow
from onnx_io.importing.formulas import is_uniform
from onnx_io.importing.records import Records
from onnx_io.importing.roles import PRODUCTS, Decision, Role, decide, feeds_layer, infer
from onnx_io.stored import array_of, is_large, stored_values, tensor_of
from singa_lite.training.summary import Remark


@dataclass(frozen=True, slots=True)
class Weights:
    """Everything goes by the names in the file."""

    decisions: dict[str, Decision]
    paths: dict[str, list[str]]
    """What the source's modules called each weight, such as "encoder.layer.5.dense.weight"."""
    ties: dict[str, Tie]
    """For each weight that is only a copy, how it follows from its original."""
    multiplied: frozenset[str]
    """The matrices that feed a MatMul or a Gemm."""
    former_names: dict[str, list[str]]
    """The other names under which a checkpoint of format 1 may hold a tensor."""
    newcomers: frozenset[str]
    """The weights that such a checkpoint may lack, since they were taken for constants."""

    def with_role(self, role: Role) -> list[str]:
        return [name for name, decision in self.decisions.items() if decision.role is role]

    def limited_to(self, names: Collection[str]) -> Self:
        """Without the tensors that no output depends on."""
        decisions = {name: each for name, each in self.decisions.items() if name in names}
        ties = {
            name: tie
            for name, tie in self.ties.items()
            if name in names and (tie.original in names or tie.repeated_axes)
        }
        former_names = {name: each for name, each in self.former_names.items() if name in names}
        newcomers = self.newcomers.intersection(names)
        return replace(
            self, decisions=decisions, ties=ties, former_names=former_names, newcomers=newcomers
        )

    def also_training(self, names: Collection[str]) -> Self:
        chosen = {
            name: Decision(Role.WEIGHT, "chosen with trainable=")
            for name, decision in self.decisions.items()
            if name in names and decision.role is not Role.WEIGHT
        }
        return replace(self, decisions=self.decisions | chosen)

    def aliases(self, ties: Mapping[str, Tie]) -> dict[str, list[str]]:
        """For each weight its paths. A parameter also has the names and paths of its copies."""
        found = {name: self.paths[name] for name in ties}
        for name in self.with_role(Role.WEIGHT):
            parameter = ties[name].original if name in ties else name
            known = [*found.get(parameter, ()), name, *self.paths.get(name, ())]
            found[parameter] = [alias for alias in dict.fromkeys(known) if alias != parameter]
        return found

    def remarks(self, model: ir.Model, ties: Mapping[str, Tie]) -> list[Remark]:
        """Each decision with its reason, for `summary` and `inspect`."""
        stored, remarks = stored_values(model.graph), []
        for name, (role, reason) in self.decisions.items():
            kind = "tied copy" if name in ties else role.value
            reason = f"follows {ties[name].original}" if name in ties else reason
            paths = [path for path in self.paths.get(name, ()) if path != name]
            shape = tuple(tensor_of(stored[name]).shape.numpy())
            remarks.append(Remark(name, kind, shape, reason, paths))
        return remarks


def find_weights(model: ir.Model) -> Weights:
    """It edits the model, to bring back the parameters that the exporter merged or dropped."""
    former_names, restored = separate_merged(model), restore_biases(model)
    flow, records, floats = Flow(model), Records(model), stored_floats(model)
    decisions = {name: decide(value, flow, records) for name, value in floats.items()}
    weights = {name: x for name, x in floats.items() if decisions[name].role is Role.WEIGHT}
    paths = {name: records.paths(value, flow) for name, value in weights.items()}
    ties = find_ties(weights, paths, records)
    tied = {*ties, *[tie.original for tie in ties.values()]}
    ties |= find_repeats(model, {n: x for n, x in weights.items() if n not in tied}, paths)
    multiplied = frozenset(name for name, value in floats.items() if _is_multiplied(value, flow))
    newcomers = frozenset(n for n, value in weights.items() if _is_newcomer(value, flow, records))
    return Weights(decisions, paths, ties, multiplied, former_names, newcomers.union(restored))


def _is_multiplied(value: ir.Value, flow: Flow) -> bool:
    uses = flow.uses(value) if array_of(value).ndim == 2 else []
    return any(use.node.op_type in PRODUCTS and use.position < 2 for use in uses)


def _is_newcomer(value: ir.Value, flow: Flow, records: Records) -> bool:
    """A layer's weights and large learned tables have always trained. The rest may not have."""
    values = array_of(value)
    if records.role(value):
        return True  # No file had such a note then, so this was a linear model's attribute.
    if infer(value, flow, records).role is not Role.WEIGHT:
        return True
    in_layer = values.ndim and any(feeds_layer(use, values, flow) for use in flow.uses(value))
    return not in_layer and (not is_large(values.shape) or is_uniform(values))
