"""The CPU as a device: it compiles graphs of NumPy arrays to native code.

`lowering` turns a graph into launches of `kernels`, which are written in the kernel `language`.
The `runtime` compiles those through LLVM, and runs them on a pool of threads.
"""

import numpy as np

from singa_lite.cpu.plan import compile_plan
from singa_lite.cpu.runtime.pool import get_num_threads, set_num_threads
from singa_lite.ir import devices

__all__ = ["get_num_threads", "set_num_threads"]

devices.register(np.ndarray, compile_plan)
devices.thread_limiters.append(lambda count: set_num_threads(min(get_num_threads(), count)))
