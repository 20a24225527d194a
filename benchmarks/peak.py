"""The machine's float32 peak: multiply-adds that load nothing, at the vector width in use.

The loop is written in LLVM's own language, so that the yardstick owes nothing to our kernels.
"""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from llvmlite import binding

from singa_lite import get_num_threads
from singa_lite.cpu.language import target

_ROUNDS = 10_000_000
_SUMS = 12  # Enough to hide the latency of a multiply-add, and few enough for 16 registers.


def _source(lanes: int) -> str:
    vector, sums = f"<{lanes} x float>", range(_SUMS)
    fma, factors = f"@llvm.fmuladd.v{lanes}f32", f"{vector} %a, {vector} %b"
    lines = [
        f"declare {vector} {fma}({vector}, {vector}, {vector})",
        "define void @spin(ptr %memory) {",
        "start:",
        *[f"%{name} = load volatile {vector}, ptr %memory, align 4" for name in "ab"],
        *[f"%first{i} = load volatile {vector}, ptr %memory, align 4" for i in sums],
        "br label %loop",
        "loop:",
        f"%rounds = phi i64 [{_ROUNDS}, %start], [%left, %loop]",
        *[f"%old{i} = phi {vector} [%first{i}, %start], [%new{i}, %loop]" for i in sums],
        *[f"%new{i} = call {vector} {fma}({factors}, {vector} %old{i})" for i in sums],
        "%left = sub i64 %rounds, 1",
        "%done = icmp eq i64 %left, 0",
        "br i1 %done, label %end, label %loop",
        "end:",
        *[f"store volatile {vector} %new{i}, ptr %memory, align 4" for i in sums],
        "ret void }",
    ]
    return "\n".join(lines)


def gigaflops() -> float:
    host, threads = target.host(), get_num_threads()
    lanes = host.vector_bytes // 4
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(host.triple).create_target_machine(host.cpu, host.features)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_source(lanes)), machine)
    engine.finalize_object()
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
    zeros, seconds = [(ctypes.c_float * lanes)() for _ in range(threads)], []
    with ThreadPoolExecutor(threads) as pool:  # ctypes releases the GIL during a call.
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(spin, zeros))
            seconds.append(time.perf_counter() - start)
    return 2e-9 * threads * _ROUNDS * _SUMS * lanes / min(seconds)
