"""The operators that a model's `train()` and `eval()` switch."""

from collections.abc import Sequence

from onnx_io.errors import ModelError
from onnx_io.operators.creation import uniform
from onnx_io.table import Node, number, reads
from singa_lite import Tensor
from singa_lite import autograd as ag


@reads("BatchNormalization")
def read_batch_norm(node: Node, x: Tensor, *states: Tensor) -> Sequence[Tensor]:
    """A graph that reads the new statistics gets them in either mode."""
    # Before opset 9, `spatial=0` gives every position statistics of its own.
    if x.ndim == 1 or (node["spatial"] == 0 and states[0].ndim > 1):
        y, *rest = read_batch_norm(node, ag.flatten(x), *[t.reshape(-1) for t in states])
        return y.reshape(x.shape), *[t.reshape(states[0].shape) for t in rest]
    written = bool(node["training_mode"]) if node.opset >= 14 else node.output_count > 1
    if node.training is not None and not any(node.wanted[1:]):
        op = ag.BatchNorm(node["epsilon"], node["momentum"], node.training, unbiased=not written)
        return (op.tracking(x, *states),)
    outputs = ag.BatchNorm(node["epsilon"], node["momentum"], written).apply(x, *states)
    if node.training:
        for running, new in zip(states[2:], outputs[1:]):
            running.data = new
    if any(node.wanted[3:]):  # Before opset 14, the batch's own mean and variance.
        _, *moments = ag.Standardize((0, *range(2, x.ndim))).apply(x)
        return (*outputs, *[moment.flatten() for moment in moments])
    return outputs


@reads("Dropout")
def read_dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> Sequence[Tensor]:
    """The output, and the mask of what was kept."""
    active = number(training, False) if node.training is None else node.training
    chance = number(ratio, 0.5 if node["ratio"] is None else node["ratio"]) if active else 0
    if not 0 <= chance < 1:
        raise ModelError(f"It needs a ratio of at least 0 and below 1, but got {chance}.")
    kept = uniform(node, x.shape) >= chance if chance else Tensor(True).broadcast_to(x.shape)
    y = ag.where(kept, x * (1 / (1 - chance)), 0) if chance else x
    return y, kept if node.opset >= 10 else kept.astype(x.dtype)
