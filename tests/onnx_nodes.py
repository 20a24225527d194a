"""Models of one node, and the checks that any small ONNX model should pass."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

import singa_lite
from onnx_io.files.reading import read
from onnx_io.interpreter.graph import Interpreter
from singa_lite import Tensor
from tests.checks import assert_close, check_gradient


def floats(*shape, low=None, high=None):
    rng = np.random.default_rng([len(shape), *shape])
    values = rng.standard_normal(shape) if low is None else rng.uniform(low, high, shape)
    return np.asarray(values, np.float32)


def fixed(values, dtype=None):
    """An input that the model stores. Arrays are fed to it instead."""
    array = np.asarray(values, dtype)
    narrow = dtype is None and array.dtype == np.float64
    return numpy_helper.from_array(array.astype(np.float32) if narrow else array)


@dataclass
class Sample:
    name: str
    model: onnx.ModelProto
    arrays: list

    def __repr__(self):
        return self.name

    def run(self, *tensors):
        names = [value.name for value in self.model.graph.input]
        return Interpreter(read(self.model)).run(dict(zip(names, tensors)))

    def tensors(self, dtype=np.float32):
        return [
            Tensor(x, dtype, requires_grad=True) if x.dtype == np.float32 else Tensor(x)
            for x in self.arrays
        ]

    def check_gradient(self):
        check_gradient(self.run, self.tensors(np.float64))

    def check_graph_mode(self):
        compiled = singa_lite.jit(self.run)
        for _ in range(3):  # The third call is the first that replays.
            got = compiled(*map(Tensor, self.arrays))
        assert_close(got, self.run(*self.tensors()))


def node(operator, *inputs, opset=21, outputs=1, **attributes):
    """`outputs` is their count, or their names with "" for one that is omitted."""
    domain, _, op_type = operator.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    fed = {name: x for name, x in zip(names, inputs) if isinstance(x, np.ndarray)}
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in fed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [
            numpy_helper.from_array(numpy_helper.to_array(x), name)
            for name, x in zip(names, inputs)
            if isinstance(x, onnx.TensorProto)
        ],
    )
    opsets = [
        helper.make_opsetid(*entry)
        for entry in ({"": opset} | {domain: 1 if domain else opset}).items()
    ]
    settings = " ".join(f"{k}={v}" for k, v in attributes.items() if not hasattr(v, "name"))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return Sample(f"{op_type}-{opset} {settings}".strip(), model, list(fed.values()))
