"""The CPU that code is generated for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from singa_lite.dtypes import DType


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
    from llvmlite import binding  # Loading LLVM would double the time to import singa_lite.

    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    if features.get("avx512vl"):
        vector_bytes, registers = 64, 32
    elif triple.startswith("x86"):
        vector_bytes, registers = 32 if features.get("avx") else 16, 16
    else:
        vector_bytes, registers = 16, 32
    return Target(triple, binding.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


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
