"""`singa-lite verify`."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnx_io.cli.report import Report
from onnx_io.comparing import difference, is_random, rounds_activations, tolerance_for
from onnx_io.errors import InputError, ModelError
from onnx_io.fallback.session import OnnxruntimeError, onnxruntime_for
from onnx_io.files.contents import Contents
from onnx_io.files.reading import blamed_on, read
from onnx_io.files.stored import is_constant
from onnx_io.files.writing import in_readable_version, serialized
from onnx_io.interpreter.blocks import describe
from onnx_io.interpreter.variants import Runner
from singa_lite import Tensor, autograd

_NODE_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2


def verify_file(file: Path, inputs: Path | None = None, tolerance: float | None = None) -> Report:
    contents = read(file)
    with blamed_on(file), autograd.no_grad():
        runner = Runner(contents)
        given = runner.inputs.examples() if inputs is None else _arrays_in(inputs)
        values = runner.inputs.bind((), given)
        arrays = {name: runner.inputs.converted(name, x).numpy() for name, x in values.items()}
        expected = _values_in_onnxruntime(contents, arrays, are_made_up=inputs is None)
        problems = _differing_nodes(runner, values, expected, tolerance)[:1]
        if not problems and not rounds_activations(contents):
            overall = tolerance_for(contents) if tolerance is None else tolerance
            results = zip(runner.program.outputs, runner.run(values, None))
            problems = [p for y, got in results for p in _differences(y, got, expected[y], overall)]
    report = Report(f"{file}: {'differs from' if problems else 'matches'} onnxruntime")
    report.section("Inputs", [(name, x.dtype, x.shape) for name, x in arrays.items()])
    report.problems(problems)
    return report


def _arrays_in(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} is no .npz file. Write it with numpy.savez.") from None


def _values_in_onnxruntime(
    contents: Contents, inputs: Mapping[str, Any], are_made_up: bool
) -> dict[str, Any]:
    """The outputs, and those of every node of the main graph."""
    exposed = contents.copy()
    graph = exposed.proto.graph
    in_readable_version(exposed.proto)
    inner = {name for node in graph.node if not is_constant(node) for name in node.output if name}
    inner -= {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(inner))
    with serialized(exposed) as model:
        try:
            results = onnxruntime_for(model)(inputs)
        except (ModelError, OnnxruntimeError) as error:
            advice = " If random inputs do not suit it, pass --inputs." if are_made_up else ""
            raise ModelError(f"onnxruntime cannot run it: {error}{advice}") from None
    return dict(zip([value.name for value in graph.output], results))


def _differing_nodes(
    runner: Runner, values: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float | None
) -> list[str]:
    """Each node is given onnxruntime's values, so that rounding cannot add up along the way."""
    problems: list[str] = []

    def compare(node: onnx.NodeProto, made: Mapping[str, Any]) -> None:
        for name, y in made.items():
            is_half = isinstance(y, Tensor) and y.dtype.name.endswith("float16")
            usual = _HALF_TOLERANCE if is_half else _NODE_TOLERANCE
            allowed = np.inf if is_random(node) else usual if tolerance is None else tolerance
            found = list(_differences(name, y, expected[name], allowed))
            problems.extend(f"The first node that differs is {describe(node)}: {p}" for p in found)
            if isinstance(y, Tensor) and not found:
                y.array = expected[name]

    try:
        runner.run(values, None, compare)
    except ModelError:
        if not problems:  # Otherwise this is a consequence of the first one.
            raise
    return problems


def _differences(name: str, got: Any, want: Any, tolerance: float) -> Iterator[str]:
    if isinstance(got, Tensor):
        if found := difference(got.numpy(), np.asarray(want), tolerance):
            yield f"{name!r} {found}."
    elif isinstance(got, list):
        if len(got) != len(want):
            yield f"{name!r} has {len(got)} items instead of {len(want)}."
        for item, wanted in zip(got, want):
            yield from _differences(name, item, wanted, tolerance)
