"""The environment variables that decide which code each library runs."""

import subprocess
import sys
from pathlib import Path

AVX2 = {
    "SINGA_LITE_MAX_ISA": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",  # MKL reads this only on a CPU that it takes for Intel's.
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
    # XLA's YNNPACK kernels ignore the limit. Without them, its products run at AVX2's peak.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
OVERRIDES = (*AVX2, "OPENBLAS_L2_SIZE", "OMP_WAIT_POLICY")
"""Left over in the shell, any of these would slow one contender down unnoticed."""


def fast_mkl(folder: Path) -> dict[str, str]:
    """MKL keeps its fastest code for Intel's CPUs. This library tells it that it runs on one."""
    if sys.platform != "linux":
        return {}
    library = folder / "fast_mkl.so"
    if not library.exists():
        source = "int mkl_serv_intel_cpu_true(void) { return 1; }"
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", str(library)]
        subprocess.run(command, input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def threads(count: int) -> dict[str, str]:
    return dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(count))


def code_caches(folder: Path) -> dict[str, str]:
    return {"SINGA_LITE_CACHE": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder)}
