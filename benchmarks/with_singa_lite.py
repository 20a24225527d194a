"""The benchmark's tasks through each of our interfaces.

This file and workloads.py use public names only, so that they also run on another checkout.
"""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.program import ADAMW, SGD, File, Step, in_rounds, labels_for
from benchmarks.workloads import Workload, loss_of
from singa_lite import Tensor, autograd, jit, layer, model, opt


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


def _at_any_precision(task: Callable[..., Step]) -> Callable[..., Step]:
    def make(given: object, interface: str, precision: str | None = None) -> Step:
        if precision is None:
            return task(given, interface)
        from singa_lite import autocast  # Here, since another checkout may lack it.

        return autocast(precision)(task(given, interface))

    return make


def _mean_magnitude(y: Tensor) -> float:
    return float(np.abs(y.numpy()).mean(dtype=np.float32))  # NumPy would add up in bfloat16.


def imported(workload: Workload) -> tuple[layer.Layer, np.ndarray, np.ndarray]:
    import onnx_io  # Only here, so that it adds nothing to the memory of the other interfaces.

    net, x, y = workload.build()
    if workload.twin:  # It comes from a file already.
        return net, x, y
    if workload.from_file is None:
        axes = {"input": {1: "length"}} if workload.lengths else None
        return onnx_io.load(onnx_io.to_onnx(net, [x], check=False, dynamic_axes=axes)), x, y
    published: Any = workload.from_file()
    published.layers[-1] = net[-1]  # type: ignore[index]
    return published, x, y


def _fit(workload: Workload, use_graph: bool) -> Step:
    net, x, y = workload.build()
    trainer, batches = Trainer(net, workload.optimizer), workload.batches(x)
    options = {"epochs": workload.epochs, "batch_size": len(x), "use_graph": use_graph}
    options["shuffle"] = False  # The peers' loops take the batches in order.
    epoch = batches[: len(batches) // workload.epochs]
    if workload.lengths:
        data = [[(batch, labels_for(batch, y)) for batch in epoch]]
    else:
        data = [np.concatenate(epoch), np.tile(y, len(epoch))]
    return lambda: statistics.fmean(
        trainer.fit(*data, loss=loss_of, verbose=False, **options)["loss"]
    )


@_at_any_precision
def training(workload: Workload, interface: str) -> Step:
    if interface in ("fit", "fit-eager"):
        return _fit(workload, use_graph=interface == "fit")
    net, x, y = imported(workload) if interface == "imported" else workload.build()
    trainer = Trainer(net, workload.optimizer)
    trainer.compile([x], use_graph=interface in ("graph", "imported"))
    step = jit(trainer.train_one_batch, pure=True) if interface == "pure" else trainer
    # Like the peers, it gets tensors of its own kind. An array would be copied on each step.
    batches = [(Tensor(batch), Tensor(labels_for(batch, y))) for batch in workload.batches(x)]
    return in_rounds(lambda batch: step(*batch).item(), batches)


def _forward(net: layer.Layer, inputs: list[np.ndarray], interface: str) -> Step:
    forward = autograd.no_grad()(net.eval() if interface == "eager" else jit(net.eval()))
    return lambda: _mean_magnitude(forward(*inputs))


@_at_any_precision
def inference(file: File, interface: str) -> Step:
    import onnx_io

    return _forward(onnx_io.load(file.path), file.inputs, interface)


@_at_any_precision
def call(workload: Workload, interface: str) -> Step:
    net, x, _ = workload.build()
    return _forward(net, [x], interface)


@_at_any_precision
def per_sample(workload: Workload, interface: str) -> Step:
    from singa_lite import vmap  # Here, since another checkout may lack it.

    net, x, y = workload.build()
    parameters = [*net.get_params().values()]

    def gradients(x: Tensor, y: Tensor) -> Any:
        return autograd.grad(loss_of(net.forward(x[None]), y[None]), parameters)

    run = vmap(gradients) if interface == "eager" else jit(vmap(gradients))
    return lambda: sum(_mean_magnitude(g) for g in run(x, y) if g.ndim == 2)


@_at_any_precision
def jacobian(workload: Workload, interface: str) -> Step:
    net, x, _ = workload.build()
    run = autograd.jacobian if interface == "eager" else jit(autograd.jacobian)
    return lambda: _mean_magnitude(run(net.forward, x))


@_at_any_precision
def attention(qkv: np.ndarray, interface: str) -> Step:
    def gradients(*inputs: Tensor) -> Any:
        attended = autograd.scaled_dot_product_attention(*inputs, is_causal=True)
        return autograd.grad(attended.sum(), inputs)

    def step(inputs: list[Tensor]) -> float:
        return sum(_mean_magnitude(g) for g in run(*inputs))

    run = gradients if interface == "eager" else jit(gradients)
    # What the library loads on first use is not attention's memory, so a short call comes first.
    step([Tensor(x[:, :, :64].copy(), requires_grad=True) for x in qkv])
    whole = [Tensor(x, requires_grad=True) for x in qkv]
    return lambda: step(whole)
