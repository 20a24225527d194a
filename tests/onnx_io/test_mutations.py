"""Valid graphs, damaged at random, give a result or one of our errors in both modes."""

import warnings
from contextlib import suppress

import numpy as np
import onnx
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import onnx_io
import singa_lite
from singa_lite import Tensor, autograd
from singa_lite.errors import EagerFallbackWarning, SingaError
from tests.checks import as_list
from tests.conformance import arrays_of, node_cases

INTEGERS = [-(2**63), -(2**31), -100, -5, -2, -1, 0, 1, 2, 3, 4, 7, 100, 2**31, 2**62, 2**63 - 1]
FLOATS = [-np.inf, -1e30, -1.0, 0.0, 1e-30, 0.5, 3.0, 1e30, np.inf, np.nan]
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]


def valid_graphs():
    """The suite's small cases on plain arrays, as (model, inputs), by operator."""
    by_operator = {}
    for name, case in node_cases().items():
        arrays = arrays_of(case.data_sets[0][0])
        if "expanded" not in name and all(isinstance(x, np.ndarray | np.generic) for x in arrays):
            arrays = list(map(np.asarray, arrays))
            if all(x.size < 2000 and x.dtype.name in DTYPES for x in arrays):
                operator = case.model.graph.node[-1].op_type
                by_operator.setdefault(operator, []).append((case.model, arrays))
    del by_operator["Loop"]  # It may rightly run for ever.
    return list(by_operator.values())


def changed_list(values, choices, rng):
    values = list(values)
    position = rng.randrange(len(values) + 1)
    values[position : position + rng.choice([0, 1, 1])] = rng.choices(
        choices, k=rng.choice([0, 1, 1])
    )
    return values


def all_nodes(graph):
    inner = [a.g for node in graph.node for a in node.attribute if a.type == a.GRAPH]
    return [*graph.node, *[node for body in inner for node in all_nodes(body)]]


def change_attribute(model, arrays, rng):
    node = rng.choice(all_nodes(model.graph))
    declared = onnx.defs.get_schema(node.op_type, node.domain).attributes
    if not declared:
        return
    name = rng.choice(sorted(declared))
    attribute = next((a for a in node.attribute if a.name == name), None)
    attribute = attribute or node.attribute.add(name=name, type=declared[name].type.value)
    attribute.i, attribute.f = rng.choice(INTEGERS), rng.choice(FLOATS)
    attribute.s = rng.choice([b"", b"SAME_LOWER", b"reflect", b"max", b"ii->ij", b"\xff"])
    attribute.ints[:] = changed_list(attribute.ints, INTEGERS, rng)
    attribute.floats[:] = changed_list(attribute.floats, FLOATS, rng)


def change_shape(model, arrays, rng):
    name = rng.choice(sorted(arrays))
    arrays[name] = np.resize(arrays[name], changed_list(arrays[name].shape, range(6), rng))


def change_dtype(model, arrays, rng):
    dtype = rng.choice(DTYPES)
    for name in rng.sample(sorted(arrays), rng.randint(1, len(arrays))):
        arrays[name] = arrays[name].astype(dtype)


def change_value(model, arrays, rng):
    """Indices, sizes and axes are the integers, so those go first."""
    name = rng.choice([name for name, x in arrays.items() if x.dtype.kind == "i"] or list(arrays))
    x = arrays[name] = arrays[name].copy()
    if x.size:
        choices = FLOATS if x.dtype.kind == "f" else INTEGERS
        x.flat[rng.randrange(x.size)] = np.array(rng.choice(choices)).astype(x.dtype)


def change_wiring(model, arrays, rng):
    node = rng.choice(all_nodes(model.graph))
    names = rng.choice([node.input, node.input, node.output])
    names[:] = changed_list(names, ["", "other", *arrays], rng)


def change_opset(model, arrays, rng):
    model.opset_import[0].version = rng.randrange(onnx.defs.onnx_opset_version() + 2)


def mutated(graphs, rng):
    """A model and its inputs. Some become initializers, which graph mode folds into its kernels."""
    valid, inputs = rng.choice(rng.choice(graphs))
    model = onnx.ModelProto.FromString(valid.SerializeToString())
    graph = model.graph
    arrays = {value.name: x for value, x in zip(graph.input, inputs)}
    changes = [change_attribute, change_wiring, change_opset]
    changes += (
        [change_attribute, change_shape, change_shape, change_dtype, change_value] if arrays else []
    )
    for change in rng.choices(changes, k=rng.randint(1, 2)):
        change(model, arrays, rng)
    for name in list(arrays)[1:]:
        if rng.random() < 0.6:
            graph.initializer.append(numpy_helper.from_array(arrays.pop(name), name))
    del graph.input[:]
    for name, x in arrays.items():
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, None))
    return model, list(arrays.values())


def outcome(step, arrays):
    """The results' shapes and dtypes, or None for one of our errors."""
    with suppress(SingaError):
        return [(y.numpy().shape, y.dtype) for y in step(*arrays)]


def check_both_modes(model, arrays):
    try:
        net = onnx_io.load(model)
    except SingaError:
        return

    def step(*inputs):
        xs = [Tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
        ys = [y for y in as_list(net(*xs)) if isinstance(y, Tensor)]
        losses = [y.sum() for y in ys if y.requires_grad]
        sources = [x for x in (*xs, *net.get_params().values()) if x.requires_grad]
        gradients = autograd.grad(losses[0], sources, allow_unused=True) if losses else ()
        return [*ys, *[gradient for gradient in gradients if gradient is not None]]

    eager, compiled = outcome(step, arrays), singa_lite.jit(step)
    with warnings.catch_warnings(action="ignore", category=EagerFallbackWarning):
        assert [outcome(compiled, arrays) for _ in range(3)] == [eager] * 3


def test_a_mutated_graph_gives_a_result_or_one_of_our_errors(monkeypatch):
    monkeypatch.setattr(onnx_io.limits, "MAX_TENSOR_BYTES", 2**22)
    graphs = valid_graphs()

    @settings(
        max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.randoms(use_true_random=True))
    def check(rng):
        with np.errstate(all="ignore"):
            check_both_modes(*mutated(graphs, rng))

    check()
