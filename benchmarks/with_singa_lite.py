"""A workload through each of our interfaces, and its exported file through onnxruntime."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import singa_lite
from benchmarks.program import ADAMW, SGD
from benchmarks.workloads import Workload, loss_of
from singa_lite import Tensor, autograd, jit, layer, model, opt

BATCHES_PER_FIT = 938
"""An epoch of MNIST at batch 64. `fit` traces once in each."""


class Trainer(model.Model):
    def __init__(self, net: layer.Layer, optimizer: str) -> None:
        self.net = net
        self.set_optimizer(getattr(opt, optimizer)(**(SGD if optimizer == "SGD" else ADAMW)))

    def forward(self, x: Tensor) -> Any:
        return self.net(x)

    def train_one_batch(self, x: Tensor, y: Tensor) -> Tensor:
        loss = loss_of(self.forward(x), y)
        self.optimizer(loss)
        return loss


def _imported(workload: Workload) -> tuple[layer.Layer, Any, Any]:
    import onnx_io  # Only here, so that it adds nothing to the memory of the other interfaces.

    net, x, y = workload.build()
    if workload.from_file is None:
        axes = {"input": {1: "length"}} if workload.lengths else None
        return onnx_io.load(onnx_io.to_onnx(net, [x], check=False, dynamic_axes=axes)), x, y
    twin: Any = workload.from_file()
    twin.layers[-1] = net[-1]  # type: ignore[index]
    return twin, x, y


def step_of(workload: Workload, interface: str) -> Any:
    net, x, y = _imported(workload) if interface == "imported" else workload.build()
    trainer = Trainer(net, workload.optimizer)
    trainer.compile([x], use_graph=interface != "eager")
    if interface != "fit":
        batches = itertools.cycle(workload.batches(x))
        return lambda: trainer(next(batches), y).item()
    rows, labels = (np.concatenate([column] * BATCHES_PER_FIT) for column in (x, y))
    options = {"loss": loss_of, "batch_size": len(x), "verbose": False}
    return lambda: trainer.fit(rows, labels, **options)["loss"][-1]


def inference_of(workload: Workload, runtime: str) -> Any:
    """Both run the same file. The step gives one number, so that the two can be compared."""
    net, x, _ = _imported(workload)
    if runtime == "singa_lite":
        forward = autograd.no_grad()(jit(net.eval()))
        return lambda: np.abs(forward(x).numpy()).mean()
    import onnxruntime

    import onnx_io

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = singa_lite.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        onnx_io.save(net, path := Path(folder, "net.onnx"), [x], check=False)
        session = onnxruntime.InferenceSession(path, options)
    feed = {session.get_inputs()[0].name: x}
    return lambda: np.abs(session.run(None, feed)[0]).mean()
