"""Writing one of our networks down as a Program."""

import dataclasses
import itertools
from collections import Counter
from typing import Any

import numpy as np

from benchmarks.program import Call, Program
from benchmarks.workloads import Workload, loss_of
from singa_lite import Parameter, Tensor, autograd
from singa_lite.core.context import Stacked

# The composites that peers have operators of their own for. Others are recorded as their parts.
_WHOLE = {
    "Attention", "AveragePool", "BatchNorm", "Elu", "Flatten", "GRU", "Gemm", "GlobalAveragePool",
    "GroupNorm", "InstanceNorm", "LSTM", "LayerNorm", "ReLU6", "Resize", "SoftmaxCrossEntropy",
}  # fmt: skip


def record(workload: Workload) -> Program:
    net, x, y = workload.build()
    program, depth = Program(workload.optimizer, workload.batches(x)), 0
    batch = [Tensor(x), Tensor(y)]
    numbers = {tensor: i for i, tensor in enumerate(batch)}
    program.constants[1] = y

    def number(tensor: Tensor) -> int:
        if tensor not in numbers:
            kind = program.parameters if isinstance(tensor, Parameter) else program.constants
            kind[numbers.setdefault(tensor, len(numbers))] = tensor.numpy()
        return numbers[tensor]

    def observe(apply: Any, op: Any, inputs: Any) -> Any:
        nonlocal depth
        name = type(op).__name__
        if depth or (isinstance(op, autograd.Composite) and name not in _WHOLE):
            return apply(op, inputs)
        given = [None if x is None else number(x) for x in inputs]
        depth += 1
        outputs = apply(op, inputs)
        depth -= 1
        settings = dataclasses.asdict(op) if dataclasses.is_dataclass(op) else {}
        if name == "Reshape":  # A size that is kept becomes 0, so that it serves any length.
            sizes = itertools.zip_longest(op.shape, inputs[0].shape[: len(op.shape)])
            settings["shape"] = [0 if new == old else new for new, old in sizes]
        made = [numbers.setdefault(y, len(numbers)) for y in outputs]
        program.calls.append(Call(name, settings, given, made))
        return outputs

    class Recorder(Stacked):
        def apply(self, op: Any, inputs: Any) -> Any:
            return observe(self.outer.apply, op, inputs)

    with autograd.no_grad(), Recorder():
        loss_of(net.forward(batch[0]), batch[1])
    _join_biases(program)
    _reorder_gates(program)
    return program


def _join_biases(program: Program) -> None:
    """x @ W + b is one call in a peer's Linear layer."""
    uses, calls = Counter(i for call in program.calls for i in call.inputs), program.calls
    for i in reversed(range(len(calls) - 1)):
        first, second = calls[i : i + 2]
        linear = (first.name, second.name) == ("MatMul", "Add") and uses[first.outputs[0]] == 1
        if (
            linear
            and second.inputs[0] == first.outputs[0]
            and second.inputs[1] in program.parameters
        ):
            calls[i : i + 2] = [Call("Gemm", {}, [*first.inputs, second.inputs[1]], second.outputs)]


def _reorder_gates(program: Program) -> None:
    """A recurrent call gets PyTorch's weights: four per direction, with the gates in its order."""
    unused = itertools.count(-1, -1)
    for call in program.calls:
        if order := {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}.get(call.name):
            W, R, B = (program.parameters.pop(i) for i in call.inputs[1:4] if i is not None)
            del call.inputs[1:]
            for direction in zip(W, R, *np.split(B, 2, axis=1)):
                for weight in direction:
                    gates = np.split(weight, len(order))
                    call.inputs.append(number := next(unused))
                    program.parameters[number] = np.concatenate([gates[g] for g in order])
