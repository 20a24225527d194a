"""Time training steps, or inference, beside the peers. It prints a Markdown table."""

import argparse
import os
import statistics
from contextlib import ExitStack

import numpy as np

from benchmarks.contenders import OURS, PEERS, RUNTIMES, Contender


def race(workload: str, names: list[str], turns: int) -> list[Contender]:
    from benchmarks.recording import record
    from benchmarks.workloads import WORKLOADS

    program = record(WORKLOADS[workload]) if PEERS.keys() & names else None
    contenders = [Contender(name) for name in names]
    with ExitStack() as running:
        for contender in contenders:
            contender.start(workload, program)
            running.callback(contender.stop)
        first, *others = [each for each in contenders if each.name != "fit"]
        for other in others:  # The first loss checks the forward pass, and the rest the update.
            message = f"{other.name} does not compute what {first.name} does on {workload}"
            np.testing.assert_allclose(other.losses[0], first.losses[0], 1e-4, err_msg=message)
            np.testing.assert_allclose(other.losses, first.losses, 2e-2, err_msg=message)
        for _ in range(turns):
            for contender in contenders:
                contender.take_turn()
    return contenders


def chart(ratios: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 0.8 + 0.3 * len(ratios)), layout="tight")
    axes = figure.subplots()
    axes.bar_label(axes.barh([*ratios][::-1], [*ratios.values()][::-1]), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("speed relative to the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    from benchmarks import peak
    from benchmarks.workloads import GROUPS, WORKLOADS

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of: {' '.join([*GROUPS, *WORKLOADS])}")
    parser.add_argument("--ours", nargs="+", choices=OURS, default=["graph"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[*PEERS][:2])
    parser.add_argument("--inference", action="store_true", help="beside onnxruntime")
    parser.add_argument("--details", action="store_true", help="add first steps and peak memory")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--chart", help="a picture file for the ratios")
    options = parser.parse_args()
    workloads = [w for name in options.workloads or ["core"] for w in GROUPS.get(name, [name])]
    if unknown := set(workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    for variable in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # They would slow NumPy down.
        os.environ.pop(variable, None)

    ours, peers = (
        (RUNTIMES[:1], RUNTIMES[1:]) if options.inference else (options.ours, options.peers)
    )
    print(f"Peak: {peak.gigaflops():.0f} GFLOP/s. Median milliseconds per step:\n")
    print(f"| workload | {' | '.join([*ours, *peers])} | {ours[0]} against the fastest peer |")
    print("|---" + "|---:" * (len(ours) + len(peers) + 1) + "|")
    ratios = {}
    for workload in workloads:
        contenders = race(workload, [*ours, *peers], options.turns)
        times = [contender.milliseconds for contender in contenders]
        ratios[workload] = min(times[len(ours) :]) / times[0]
        cells = [
            np.format_float_positional(each.milliseconds, 3, fractional=False, trim="-")
            + f" ({each.first_step:.1f} s, {each.megabytes:.0f} MB)" * options.details
            for each in contenders
        ]
        print(f"| {workload} | {' | '.join(cells)} | {ratios[workload]:.2f}x |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}x")
    if options.chart:
        chart(ratios, options.chart)


if __name__ == "__main__":
    main()
