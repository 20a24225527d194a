"""`singa-lite inspect`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from onnx_io.cli.report import Report
from onnx_io.files.contents import Contents
from onnx_io.files.reading import blamed_on, read
from onnx_io.importing.weights import Role, is_uniform, roles_of, separate_equal_weights
from onnx_io.interpreter.graph import Survey, survey
from onnx_io.interpreter.inputs import shape_text
from onnx_io.protos.flow import Flow
from onnx_io.protos.graphs import all_nodes, dims_of, dtype_of, free_inputs, opset_of
from onnx_io.table import qualified
from singa_lite.backend import NumpyArray

_FOLDED_BIAS = re.compile(r"^onnx::Conv_\d+$|weight_bias$")
"""What PyTorch's two exporters call a bias that they made out of a BatchNorm."""


def inspect_file(file: Path, nodes: bool = False) -> Report:
    contents = Contents.from_ir(whole := read(file))
    model, graph = contents.proto, contents.proto.graph
    counts = Counter(qualified(node.domain, node.op_type) for node in all_nodes(graph.node))
    with blamed_on(file):
        found = survey(whole)
        separate_equal_weights(contents)
        flow, stored = Flow(model), contents.stored()
    roles = roles_of(flow, stored)
    weights = {name: stored[name] for name, role in roles.items() if role is Role.WEIGHT}

    producer = f"{model.producer_name} {model.producer_version}".strip() or "an unnamed program"
    report = Report(f"{file}: opset {opset_of(model)}, written by {producer}")
    report.section("Inputs", map(_port, free_inputs(graph)))
    report.section("Outputs", map(_port, graph.output))
    marks = dict.fromkeys(found.handed_over, "handed over, no gradient")
    marks |= dict.fromkeys(found.unknown, "unknown")
    report.section("Operators", [(op, n, marks.get(op, "")) for op, n in sorted(counts.items())])
    if nodes:
        report.section("Nodes", [(n.name, n.op_type, ", ".join(n.output)) for n in graph.node])
    total = sum(x.size for x in weights.values())
    report.section(
        f"Trainable parameters: {total:,} values in {len(weights)} tensors",
        [(name, x.dtype, x.shape) for name, x in weights.items()] or [["none"]],
    )
    report.section("Notes", [[note] for note in _notes(graph, weights)])
    report.problems(list(_problems(found, flow, weights)))
    return report


def _port(value: onnx.ValueInfoProto) -> tuple[object, ...]:
    if (dtype := dtype_of(value.type)) is None:
        return value.name, (value.type.WhichOneof("value") or "").removesuffix("_type"), ""
    return value.name, "string" if dtype.kind == "O" else dtype, shape_text(value.type)


def _problems(found: Survey, flow: Flow, weights: Mapping[str, NumpyArray]) -> Iterator[str]:
    if found.unknown:
        yield (
            f"It cannot run: the operators {', '.join(sorted(found.unknown))} are unknown. Define "
            "them with onnx_io.register_operator, or cut before them with outputs=."
        )
    if found.quantized:
        yield "It is quantized, so it trains only with onnx_io.load(..., dequantize=True)."
    after_weights = (node for name in flow.downstream_of(weights) for node in flow.makers[name])
    blocking = found.handed_over & {qualified(node.domain, node.op_type) for node in after_weights}
    if blocking and not found.quantized:
        yield (
            f"No gradient passes through {', '.join(sorted(blocking))}, so the weights before "
            "that cannot train. Cut there with outputs=, or use onnx_io.register_operator."
        )


def _notes(graph: onnx.GraphProto, weights: Mapping[str, NumpyArray]) -> Iterator[str]:
    nodes = all_nodes(graph.node)
    convolutions = [node for node in nodes if node.op_type == "Conv"]
    biases = [name for node in convolutions for name in node.input[2:] if name in weights]
    folded = sum(bool(_FOLDED_BIAS.search(name)) for name in biases)
    normalises = any("Normalization" in node.op_type or node.op_type == "Sqrt" for node in nodes)
    if folded or (len(biases) == len(convolutions) > 1 and not normalises):
        yield (
            f"BatchNorm {'was' if folded else 'may have been'} folded into "
            f"{folded or len(biases)} convolutions. They train as plain ones, which needs a lower "
            "learning rate. An export in training mode keeps BatchNorm."
        )
    for first, second in _stored_twice(weights):
        yield (
            f"{first!r} and {second!r} hold the same values, as a tied weight does once it is "
            "stored twice. They train as separate parameters."
        )
    if any((dims_of(value.type) or [])[:1] == [1] for value in free_inputs(graph)):
        yield "It declares batch size one. Once loaded, it takes any batch."


def _stored_twice(weights: Mapping[str, NumpyArray]) -> Iterator[tuple[str, str]]:
    alike: dict[object, list[str]] = defaultdict(list)
    for name, x in weights.items():
        if x.ndim > 1 and not is_uniform(x):
            # Transposing leaves the first and the last element where they were.
            earlier = alike[x.size, x.flat[0], x.flat[-1]]
            copies = (o for o in earlier if any(np.array_equal(weights[o], y) for y in (x, x.T)))
            if original := next(copies, None):
                yield original, name
            else:
                earlier.append(name)
