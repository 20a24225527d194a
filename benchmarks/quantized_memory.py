"""The memory that LoRA takes on a 4-bit ONNX file, beside the same file in float32.

    python -m benchmarks.quantized_memory [--rows 2] [--length 128]

The models are two sizes of SmolLM2, and an MLP as large as the smaller, with adapters of rank 8.
Each file is trained in a process of its own, whose whole resident memory is measured from the first
step on.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import environments
from benchmarks.contenders import Contender
from benchmarks.worker import Turn, Worker

_STEPS = 3


class Job(NamedTuple):
    path: Path
    adapted: str
    inputs: np.ndarray
    labels: np.ndarray


def training(job: Job) -> Callable[[], float]:
    import onnx_io
    from singa_lite import autograd, layer, opt

    net = onnx_io.load(job.path)
    layer.add_lora(net, job.adapted, rank=8, alpha=16)
    net.optimizer = opt.AdamW(1e-4)

    def loss(logits: autograd.Tensor, labels: autograd.Tensor) -> autograd.Tensor:
        return autograd.softmax_cross_entropy(autograd.flatten(logits, axis=-1), labels.reshape(-1))

    return lambda: net.fit([(job.inputs, job.labels)], loss=loss, verbose=False)["loss"][0]


def measured(job: Job) -> Turn:
    worker = Worker(Contender("ours", "quantized_memory"), "training", {}, timeout=600)
    try:
        worker.send(job)
        worker.receive()
        return worker.take_turn(_STEPS)
    finally:
        worker.stop()


def main() -> None:
    from benchmarks.quantized_files import MLP_WIDTH, decoder, wide_mlp
    from singa_lite import get_num_threads

    parser = argparse.ArgumentParser("python -m benchmarks.quantized_memory", description=__doc__)
    parser.add_argument("--rows", type=int, default=2, help="in a batch of the decoder")
    parser.add_argument("--length", type=int, default=128, help="of each row, in tokens")
    options = parser.parse_args()
    os.environ |= environments.threads(get_num_threads())
    rng = np.random.default_rng(0)
    ids = rng.integers(100, 40_000, (options.rows, options.length + 1))
    samples = rng.standard_normal((64, MLP_WIDTH), np.float32), rng.integers(MLP_WIDTH, size=64)
    text = "blocks.*", ids[:, :-1], ids[:, 1:]
    rows = {
        f"SmolLM2-135M, {ids[:, 1:].size} tokens": (decoder, *text),
        "SmolLM2-360M, the same": (partial(decoder, size="360M"), *text),
        "MLP, batch 64": (wide_mlp, "*.W", *samples),
    }
    print("| model | float32, peak MB | 4 bits, peak MB | share |\n|---|---:|---:|---:|")
    for name, (file, *rest) in rows.items():
        wide, packed = (measured(Job(file(bits), *rest)).peak_megabytes for bits in (32, 4))
        print(f"| {name} | {wide:.0f} | {packed:.0f} | {packed / wide:.0%} |")


if __name__ == "__main__":
    main()
