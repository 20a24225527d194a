"""Two single-threaded ranks against one on ResNet-18, beside PyTorch's DistributedDataParallel.

    python benchmarks/distributed.py

Each rank takes a batch of its own, so perfect scaling doubles the samples per second.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

LINKS = {"1 Gbit/s": 1e9 / 8, "10 Gbit/s": 1e10 / 8, "100 Gbit/s": 1e11 / 8}
LATENCY = 30e-6
WIDTHS = 64, 64, 64, 128, 128, 256, 256, 512, 512


def singa_lite_step(x, y, folder):
    import singa_lite
    from singa_lite import models, opt

    net = models.resnet18(10, small_images=True)
    net.set_optimizer(opt.DistOpt(opt.SGD(0.01, momentum=0.9)))
    singa_lite.set_num_threads(1)
    net.compile([x], use_graph=True)
    return lambda: net(x, y), sum(p.size for p in net.get_params().values())


def torch_resnet18(torch):
    nn = torch.nn

    def conv(inputs, outputs, size, stride=1):
        product = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return product, nn.BatchNorm2d(outputs)

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            first, second = conv(inputs, outputs, 3, stride), conv(outputs, outputs, 3)
            self.body = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
            self.skip = nn.Sequential(*conv(inputs, outputs, 1, stride) if stride > 1 else ())

        def forward(self, x):
            return (self.body(x) + self.skip(x)).relu_()

    blocks = map(Block, WIDTHS, WIDTHS[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*conv(3, 64, 3), nn.ReLU(inplace=True), *blocks, *head)


def pytorch_step(x, y, folder):
    import torch
    from mpi4py import MPI

    torch.set_num_threads(1)
    net = twin = torch_resnet18(torch).to(memory_format=torch.channels_last)
    if (world := MPI.COMM_WORLD).size > 1:
        meeting = Path(folder, "meeting").as_uri()
        torch.distributed.init_process_group(
            "gloo", meeting, world_size=world.size, rank=world.rank
        )
        twin = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9, fused=True)
    x, y = torch.from_numpy(x).to(memory_format=torch.channels_last), torch.from_numpy(y)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()

    return step, sum(p.numel() for p in net.parameters())


def measure(arguments):
    """Runs on each rank. The first prints the median step."""
    from mpi4py import MPI

    rng = np.random.default_rng(MPI.COMM_WORLD.rank)
    x = rng.standard_normal((arguments.batch, 3, arguments.size, arguments.size), np.float32)
    make = {"singa_lite": singa_lite_step, "PyTorch": pytorch_step}[arguments.library]
    step, parameters = make(x, rng.integers(10, size=len(x)), arguments.folder)
    seconds = []
    for _ in range(4 + arguments.steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps([statistics.median(seconds[4:]), parameters]))


def launch(library, ranks):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = ["mpiexec", "-n", str(ranks), sys.executable, *sys.argv]
        command += ["--library", library, "--folder", folder]
        return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def estimate(step, parameters):
    """A ring all-reduce sends 2 (n - 1) / n of the gradient. None of it is taken to overlap."""
    print(f"\nEstimate for a step of {step * 1e3:.0f} ms and {parameters * 4e-6:.1f} MB:\n")
    print("| link | 8 hosts | 64 hosts |\n|---|---|---|")
    for link, speed in LINKS.items():
        waits = [2 * (n - 1) * (4 * parameters / n / speed + LATENCY) for n in (8, 64)]
        print(f"| {link} |", *[f"{step / (step + wait):.0%} |" for wait in waits])


def compare(batch):
    print("| library | 1 rank, samples/s | 2 ranks, samples/s | efficiency |\n|---|---|---|---|")
    results = {}
    for library in "singa_lite", "PyTorch":
        (one, parameters), (two, _) = launch(library, 1), launch(library, 2)
        results[library] = one, two, parameters
        print(f"| {library} | {batch / one:.1f} | {2 * batch / two:.1f} | {one / two:.0%} |")
    (one, two, parameters), (_, theirs, their_parameters) = results.values()
    assert parameters == their_parameters
    print(f"\nOn two ranks, singa_lite runs at {theirs / two:.2f} times PyTorch's speed.")
    estimate(one, parameters)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32, help="examples per rank")
    parser.add_argument("--size", type=int, default=32, help="the images' side")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--library", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    measure(arguments) if arguments.library else compare(arguments.batch)
