"""Small ONNX models for the import and export tests, written in ONNX's text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper

from singa_lite import autograd, opt
from tests.checks import as_list


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def parse(text, opset=17, domains="", **initializers):
    """`text` is a graph without its name. An initializer is an array, or a shape to fill."""
    header = f'<ir_version: 9, opset_import: ["": {opset}{domains and ", "}{domains}]>'
    proto = onnx.parser.parse_model(f"{header} test {text}")
    for seed, (name, value) in enumerate(initializers.items()):
        array = random(*value, seed=seed) if isinstance(value, tuple) else np.asarray(value)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def op_types(proto):
    return [node.op_type for node in proto.graph.node]


def initializers(proto):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def shapes(values):
    return {
        value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]
        for value in values
    }


def trained(net, *inputs, steps=2, lr=0.01):
    """`net` in eval mode, after a few steps that pull its first output towards 1."""
    optimizer = opt.SGD(lr)
    for _ in range(steps):
        y = as_list(net.train()(*inputs))[0]
        optimizer(autograd.mse_loss(y, np.ones(y.shape, y.dtype)))
    return net.eval()
