"""The CPU that code is generated for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from singa_lite.cpu.language.llvm import llvm
from singa_lite.dtypes import DType
from singa_lite.errors import ArgumentError


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)


@cache
def host() -> Target:
    """This machine. With SINGA_LITE_MAX_ISA=avx2, it counts as one that lacks AVX-512."""
    with llvm() as binding:
        triple, cpu = binding.get_process_triple(), binding.get_host_cpu_name()
        features = binding.get_host_cpu_features()
    limit = os.environ.get("SINGA_LITE_MAX_ISA", "")
    if limit.lower() not in ("", "avx2"):
        raise ArgumentError(f"SINGA_LITE_MAX_ISA must be avx2 or empty, not {limit!r}.")
    if limit and features.get("avx512f"):
        cpu = "x86-64-v3"
        for name in features:
            if name.startswith(("avx512", "avx10", "amx", "evex")):
                features[name] = False
    if features.get("avx512vl"):
        vector_bytes, registers = 64, 32
    elif triple.startswith("x86"):
        vector_bytes, registers = 32 if features.get("avx") else 16, 16
    else:
        vector_bytes, registers = 16, 32
    return Target(triple, cpu, features.flatten(), vector_bytes, registers)


_chosen: list[Target] = []


def current() -> Target:
    return _chosen[-1] if _chosen else host()


@contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Plan and compile for `target`, which lets one machine test the vector widths of others."""
    _chosen.append(target)
    try:
        yield
    finally:
        _chosen.pop()
