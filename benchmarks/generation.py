"""Generating text with SmolLM2-135M, beside onnxruntime and llama.cpp.

    python -m benchmarks.generation int4 --llama-bench PATH --gguf FILE --onnx FILE

As in llama-bench, one figure is for reading a prompt of 512 tokens, and the other for making 128
tokens, one by one, after next to no prompt. The contenders take turns, and the best of each counts.

onnxruntime runs the file of `save_decoder`. It is faster on one from onnxruntime-genai's model
builder, whose cache it updates in place: give that as --onnx. llama.cpp needs a llama-bench that
was built for this CPU, and a GGUF file of the same precision (F32, BF16, or a pure Q4_0).
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import onnx_io
from singa_lite import get_num_threads, layer, models
from singa_lite.backend import NumpyArray
from singa_lite.generation import Generative

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = np.random.default_rng(0).integers(100, 40_000, (1, 512))
SHORT_PROMPT, COUNT = PROMPT[:, :4], 128

Stream = Callable[[NumpyArray, int], Iterator[object]]
"""From a prompt and a count to that many greedy tokens."""


class Speeds(NamedTuple):
    """In tokens a second."""

    reading: float
    generating: float


def loaded(precision: str) -> models.Llama:
    if precision in ("float32", "bfloat16"):
        return models.Llama.from_pretrained(NAME, dtype=precision)
    layer.quantize(net := models.Llama.from_pretrained(NAME), precision)
    return net


def our_stream(net: Generative) -> Stream:
    return partial(net.stream, temperature=0, stop_tokens=())


def onnxruntime_stream(path: Path) -> Stream:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    inputs = {x.name: x.shape for x in session.get_inputs()}
    pasts = [name for name in inputs if name.startswith("past_key_values")]
    presents = [name.replace("past_key_values", "present") for name in pasts]
    in_place = b"GroupQueryAttention" in path.read_bytes()
    as_value = onnxruntime.OrtValue.ortvalue_from_numpy

    def stream(ids: NumpyArray, count: int) -> Iterator[object]:
        length, binding = ids.shape[1], session.io_binding()
        shape = (1, 3, length + count if in_place else 0, 64)
        cache = [as_value(np.zeros(shape, np.float32)) for _ in pasts]
        for total in range(length, length + count):
            binding.bind_cpu_input("input_ids", ids)
            binding.bind_cpu_input("attention_mask", np.ones((1, total), np.int64))
            if "position_ids" in inputs:
                binding.bind_cpu_input("position_ids", np.arange(total - ids.size, total)[None])
            binding.bind_output("logits")
            if total == length or not in_place:
                for past, present, value in zip(pasts, presents, cache):
                    binding.bind_ortvalue_input(past, value)
                    if in_place:
                        binding.bind_ortvalue_output(present, value)
                    else:
                        binding.bind_output(present)
            session.run_with_iobinding(binding)
            logits, *cache = binding.get_outputs()
            yield (ids := logits.numpy()[:, -1:].argmax(-1))

    return stream


def speeds_of(stream: Stream) -> Speeds:
    start = time.perf_counter()
    next(stream(PROMPT, 1))
    reading = time.perf_counter() - start
    next(tokens := stream(SHORT_PROMPT, COUNT + 1))
    start = time.perf_counter()
    assert len([*tokens]) == COUNT
    return Speeds(PROMPT.size / reading, COUNT / (time.perf_counter() - start))


def warmed_up(stream: Stream) -> Callable[[], Speeds]:
    for prompt in PROMPT, SHORT_PROMPT, PROMPT, SHORT_PROMPT:
        [*stream(prompt, 4)]
    return partial(speeds_of, stream)


def llama_cpp_speeds(program: Path, file: Path) -> Speeds:
    """With flash attention, which is the faster here for both."""
    settings = {"-m": file, "-t": get_num_threads(), "-p": PROMPT.size, "-n": COUNT}
    settings |= {"-fa": 1, "-r": 1, "-o": "json"}
    command = [program, *[str(x) for pair in settings.items() for x in pair]]
    rows = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return Speeds(*[row["avg_ts"] for row in rows])


def best_of(speeds: Iterable[Speeds]) -> Speeds:
    return Speeds(*map(max, zip(*speeds)))


def memory_bandwidth() -> float:
    """The bytes a second that all threads read from arrays far larger than the caches."""
    arrays, seconds = [np.ones(2**25, np.float32) for _ in range(get_num_threads())], []
    with ThreadPoolExecutor(len(arrays)) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(np.max, arrays))
            seconds.append(time.perf_counter() - start)
    return sum(x.nbytes for x in arrays) / min(seconds)


def print_first_token_times(precision: str) -> None:
    start = time.perf_counter()
    net = loaded(precision)
    times = [time.perf_counter()]
    times += [time.perf_counter() for _ in our_stream(net)(PROMPT[:, :40], 2)]
    loading, first, second = np.diff([start, *times])
    print(
        f"In a new process with a warm code cache, loading takes {loading:.1f} s, the first token "
        f"{first:.1f} s more, and the second {second:.1f} s."
    )


def compare(options: argparse.Namespace) -> None:
    net = loaded(options.precision)
    weight_bytes = sum(x.size * x.dtype.itemsize for x in net.get_states().values())
    with tempfile.TemporaryDirectory() as folder:
        if (file := options.onnx) is None:
            onnx_io.save_decoder(net, file := Path(folder, "decoder.onnx"), check=False)
        contenders = {
            "singa_lite": warmed_up(our_stream(net)),
            "singa_lite, on the ONNX file": warmed_up(our_stream(onnx_io.load(file))),
            "onnxruntime": warmed_up(onnxruntime_stream(file)),
        }
    if options.llama_bench:
        contenders["llama.cpp"] = partial(llama_cpp_speeds, options.llama_bench, options.gguf)
    turns, bandwidth = [], 0.0
    for _ in range(options.turns):  # A shared machine's bandwidth drifts, so it takes turns too.
        turns.append([turn() for turn in contenders.values()])
        bandwidth = max(bandwidth, memory_bandwidth())
    results = dict(zip(contenders, map(best_of, zip(*turns))))

    best = best_of(x for name, x in results.items() if not name.startswith("singa_lite"))
    print(f"| {options.precision} | prompt, tokens/s | ratio | generation, tokens/s | ratio |")
    print("|---|---|---|---|---|")
    for name, speeds in results.items():
        print(f"| {name} |", *[f"{x:.0f} | {x / peer:.2f} |" for x, peer in zip(speeds, best)])
    used = weight_bytes * results["singa_lite"].generating
    print(
        f"\nRatios are to the fastest peer. A token reads {weight_bytes / 1e6:.0f} MB of weights, "
        f"at {used / bandwidth:.0%} of the {bandwidth / 1e9:.0f} GB/s that {get_num_threads()} "
        "threads read from memory."
    )
    command = [sys.executable, "-m", "benchmarks.generation", options.precision, "--first-token"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)  # It fills the code cache.
    subprocess.run(command, check=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    add = parser.add_argument
    add("precision", choices=["float32", "bfloat16", "int8", "int4"], help="of the weights")
    add("--onnx", type=Path, help="another file of the model, in Optimum's form")
    add("--llama-bench", type=Path, help="llama.cpp's benchmark program")
    add("--gguf", type=Path, help="the model, for llama-bench")
    add("--turns", type=int, default=3)
    add("--first-token", action="store_true", help="time only the loading and the first tokens")
    options = parser.parse_args()
    if (options.llama_bench is None) != (options.gguf is None):
        parser.error("--llama-bench and --gguf go together")
    if options.first_token:
        print_first_token_times(options.precision)
    else:
        compare(options)


if __name__ == "__main__":
    main()
