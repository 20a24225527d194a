"""Restoring which stored tensors are one parameter, where exporters have blurred that.

They merge parameters that happen to be equal, such as untrained LayerNorm scales, and those are
separated here. They also store one parameter twice, such as an embedding and its transpose, or
repeat it for each sample of a fixed batch. Those copies are tied to one original.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_io.graphs import dims_of, free_inputs, name_of, names_in, remove_nodes
from onnx_io.importing.flow import INITIAL_STATES, Flow, Use
from onnx_io.importing.formulas import is_uniform
from onnx_io.importing.records import Records
from onnx_io.importing.roles import STATISTICS, Role, decide
from onnx_io.rewrites.uniformity import repeats_along
from onnx_io.stored import array_of, attributes_of, is_stored, store, stored_values
from singa_lite import Tensor
from singa_lite.backend import NumpyArray, Shape
from singa_lite.dtypes import is_float


@dataclass(frozen=True)
class Tie:
    """How a stored copy of `shape` follows from the parameter `original`."""

    original: str
    shape: Shape
    transposed: bool = False
    repeated_axes: tuple[int, ...] = ()
    """Along these the copy repeats an original of size 1, which the file itself does not hold."""

    def copy_of(self, original: Tensor) -> Tensor:
        if self.repeated_axes:
            return original.broadcast_to(self.shape)
        if self.transposed:
            original = original.reshape([n for n in original.shape if n != 1]).T
        return original.reshape(self.shape)

    def first_of(self, copy: NumpyArray) -> NumpyArray:
        """The original of a copy that repeats it."""
        for axis in self.repeated_axes:
            copy = copy.take([0], axis)
        return copy


def stored_floats(model: ir.Model) -> dict[str, ir.Value]:
    values = stored_values(model.graph).items()
    return {name: value for name, value in values if is_float(array_of(value).dtype)}


def restore_biases(model: ir.Model) -> list[str]:
    """PyTorch's newer exporter drops a bias that is still all zeros. Returns the restored ones."""
    records, names, restored = Records(model), names_in(model.graph), dict[str, ir.Value]()
    for node in model.graph:
        paths = records.passed_to_call(node)
        if node.op_type not in ("Conv", "Gemm") or len(node.inputs) != 2 or len(paths) != 2:
            continue
        weight, path = node.inputs[1], paths[1]
        if weight is None or not is_stored(weight) or not path.endswith("bias"):
            continue
        if path not in restored and path not in names.taken:
            values = array_of(weight)
            rows = node.op_type == "Conv" or attributes_of(node).get("transB")
            zeros = np.zeros(values.shape[0 if rows else 1], values.dtype)
            restored[path] = store(model, path, zeros)
        if path in restored:
            node.resize_inputs(3)
            node.replace_input_with(2, restored[path])
    return list(restored)


def separate_merged(model: ir.Model) -> dict[str, list[str]]:
    """Give each parameter a stored tensor of its own.

    Returns, for each new tensor, the names under which a checkpoint may hold it: by the number of
    its reader, or else as the tensor that it was merged into.
    """
    flow, records = Flow(model), Records(model)
    shared = [
        value
        for value in stored_floats(model).values()
        if len(value.uses()) > 1 or any(node.op_type == "Identity" for node in value.consumers())
        if records.sources(value) or decide(value, flow, records).role is not Role.CONSTANT
    ]
    aliases = _separate_aliases(model, shared, flow, records)
    former = {name_of(alias): [name_of(source)] for alias, source in aliases.items()}
    return former | _separate_readers(model, [*shared, *aliases], records)


def _separate_aliases(
    model: ir.Model, shared: Iterable[ir.Value], flow: Flow, records: Records
) -> dict[ir.Value, ir.Value]:
    """PyTorch's older exporter leaves an Identity node with the name of each tensor it merges."""
    pairs = [(source, alias) for source in shared for alias in _aliases_of(source)]
    cloned = _cloned_modules([(a, b) for a, b in pairs if not is_uniform(array_of(a))], records)
    separated = {}
    for source, alias in pairs:
        values, node = array_of(source), alias.producer()
        is_merged = (values.ndim and is_uniform(values)) or _are_clones(source, alias, records)
        if is_merged or any(path.startswith(cloned) for path in records.paths(alias, flow)):
            assert node is not None and node.graph is not None
            own = store(model, name_of(alias), values)
            alias.replace_all_uses_with(own)
            remove_nodes(node.graph, [node])
            separated[own] = source
    return separated


def _aliases_of(source: ir.Value) -> list[ir.Value]:
    found = [source]
    for value in found:
        nodes = [n for n in value.consumers() if n.op_type == "Identity" and len(n.inputs) == 1]
        found += [
            y for node in nodes for y in node.outputs[:1] if y.name and not y.is_graph_output()
        ]
    return found[1:]


def _separate_readers(
    model: ir.Model, shared: Iterable[ir.Value], records: Records
) -> dict[str, list[str]]:
    """Its newer one has all readers share a tensor, as does an optimizer that removes Identity."""
    order = {node: position for position, node in enumerate(model.graph.all_nodes())}
    names, former = names_in(model.graph), {}
    for value in shared:
        name, values, sources = name_of(value), array_of(value), records.sources(value)
        uses = sorted(
            (Use(*use) for use in value.uses()), key=lambda u: (order[u.node], u.position)
        )
        if not any(use.slot in STATISTICS for use in uses):
            # Several slices are the parts of one weight, such as a packed projection's bias.
            uses = [u for u in uses if not u.is_setting and u.node.op_type != "Slice"]
            uses = uses if records.is_pytorchs else []
        is_filled = values.ndim > 0 and is_uniform(values)
        for use in uses[1:]:
            path = records.passed_to(use) if sources else None
            if is_filled and not _is_later_call(use.node, uses[0].node):
                numbered = names.claim(name)
            elif path and path != (records.passed_to(uses[0]) or path):
                numbered = name
            else:
                continue
            own_name = numbered
            if (path and path not in names.taken) or numbered == name:
                own_name = names.claim(path or name)
            own = store(model, own_name, values)
            use.node.replace_input_with(use.position, own)
            former[own_name] = [numbered, name]
            if sources:
                records.correct_sources(own, _sources_at(use, sources, records))
        if sources and len(uses) > 1:
            records.correct_sources(value, _sources_at(uses[0], sources, records))
    return former


def _sources_at(use: Use, merged: Sequence[str], records: Records) -> Sequence[str]:
    """A norm that was passed nothing reads a filler, which got merged with a real parameter."""
    if path := records.passed_to(use):
        return [path]
    return [] if records.is_call_without_tensors(use.node) else merged


def _is_later_call(node: ir.Node, first: ir.Node) -> bool:
    """The older exporter names the calls of one module /norm/Mul, /norm_1/Mul and so on."""
    parts, first_parts = (node.name or "").split("/"), (first.name or "").split("/")
    is_alike = all(a in (b, re.sub(r"_\d+$", "", b)) for a, b in zip(first_parts, parts))
    return len(parts) == len(first_parts) > 2 and parts[:-1] != first_parts[:-1] and is_alike


def _are_clones(first: ir.Value, second: ir.Value, records: Records) -> bool:
    """Whether equal tensors are the same parameter of two modules, as `deepcopy` leaves them.

    PyTorch names a tied parameter once, unless the file was joined from an encoder and a decoder.
    """
    if not (records.is_attribute(first) and records.is_attribute(second)):
        return False
    ours, theirs = (
        {node.op_type for node in x.consumers()} - {"Identity"} for x in (first, second)
    )
    return ours == theirs and "Gather" not in ours


def _cloned_modules(
    pairs: Iterable[tuple[ir.Value, ir.Value]], records: Records
) -> tuple[str, ...]:
    """The paths of modules that are clones of another, given pairs of equal tensors."""
    prefixes = set()
    for first, second in pairs:
        if _are_clones(first, second, records):
            ours, theirs = name_of(first).split("."), name_of(second).split(".")
            while len(ours) > 1 and len(theirs) > 1 and ours[-1] == theirs[-1]:
                del ours[-1], theirs[-1]
            prefixes.add(".".join(theirs) + ".")
    return tuple(prefixes)


def find_ties(
    weights: Mapping[str, ir.Value], paths: Mapping[str, Sequence[str]], records: Records
) -> dict[str, Tie]:
    """The copies among the `weights`. No two trained matrices are equal unless they are tied."""
    # One that has kept its name makes the better original.
    ordered = sorted(
        weights.values(), key=lambda value: name_of(value) not in paths[name_of(value)]
    )
    matches = list(_equal_pairs(ordered, records))
    cloned = _cloned_modules([(a, b) for a, b, transposed in matches if not transposed], records)
    ties = {}
    for original, copy, transposed in matches:
        name, values = name_of(copy), array_of(copy)
        if records.sources(original) and records.sources(copy):
            is_tied = records.sources(original) == records.sources(copy)
        else:
            is_clone = any(path.startswith(cloned) for path in paths[name])
            is_clone |= _are_clones(original, copy, records)
            is_tied = values.squeeze().ndim > 1 and (transposed or not is_clone)
        if is_tied and name not in ties and name_of(original) not in ties:
            ties[name] = Tie(name_of(original), values.shape, transposed)
    return ties


def _equal_pairs(
    weights: Iterable[ir.Value], records: Records
) -> Iterator[tuple[ir.Value, ir.Value, bool]]:
    """Each weight with the earlier ones that it equals, and whether it does so once transposed."""
    groups: dict[object, list[ir.Value]] = defaultdict(list)
    for value in weights:
        values = array_of(value).squeeze()
        # Transposing leaves the first and the last element where they were.
        key: tuple[object, ...] = values.size, values.dtype, values.flat[0], values.flat[-1]
        if is_uniform(values):  # Equal values prove nothing then, so the record has to say it.
            passed = {records.passed_to(Use(*use)) for use in value.uses()}
            if not records.sources(value) or len(passed) != 1 or None in passed:
                continue
            key += (*passed,)
        for earlier in groups[key]:
            others = array_of(earlier).squeeze()
            if np.array_equal(values, others):
                yield earlier, value, False
            elif values.ndim == 2 and np.array_equal(values, others.T):
                yield earlier, value, True
        if len(groups[key]) < 32:  # Many weights that begin and end alike would cost their square.
            groups[key].append(value)


def find_repeats(
    model: ir.Model, weights: Mapping[str, ir.Value], paths: Mapping[str, Sequence[str]]
) -> dict[str, Tie]:
    """Class tokens, initial states and looked-up rows that were stored once for each sample."""
    batches = {size for x in free_inputs(model.graph) for size in (dims_of(x) or [])[:2]}
    names, ties = names_in(model.graph), {}
    for name, value in weights.items():
        values, uses = array_of(value), [Use(*use) for use in value.uses()]
        is_state = any(use.slot in INITIAL_STATES for use in uses)
        batch_axis = 1 if is_state else 0
        is_activation = is_state or {use.node.op_type for use in uses} <= {"Add", "Concat", "Mul"}
        if not is_activation or values.ndim < 3 or values.shape[batch_axis] not in batches:
            continue
        axes = [
            axis for axis, n in enumerate(values.shape) if n > 1 and repeats_along(values, axis)
        ]
        if is_uniform(values):  # Then only the role of a token or a state shows the repetition.
            is_token = is_state or any(use.node.op_type == "Concat" for use in uses)
            axes = [axis for axis in axes if axis == batch_axis and is_token]
        if axes and name not in paths[name]:
            original = names.claim(next(iter(paths[name]), name))
            ties[name] = Tie(original, values.shape, repeated_axes=tuple(axes))
    return ties
