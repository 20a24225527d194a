"""Running a model in onnxruntime."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache, partial
from typing import Any

from onnx_io import limits

Run = Callable[[Mapping[str, Any]], Sequence[Any]]
"""From the inputs by name to all the outputs."""


def onnxruntime_for(model: bytes | str) -> Run:
    """A whole model, run as its nodes are written."""
    import onnxruntime  # Slow to import, and most programs never get here.

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return partial(_run_interruptibly, _session(model, options))


def onnxruntime_for_node(model: bytes, has_subgraphs: bool) -> Run:
    """A model of one node, on one thread and within the limit on memory."""
    import onnxruntime

    _share_an_arena(limits.MAX_TENSOR_BYTES)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.intra_op_num_threads = 1  # A pool of spinning threads for each node would starve ours.
    session = _session(model, options)
    # onnxruntime can stop only between nodes.
    return partial(_run_interruptibly, session) if has_subgraphs else partial(session.run, None)


def _session(model: bytes | str, options: Any) -> Any:
    import onnxruntime

    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


@lru_cache(1)
def _share_an_arena(most_bytes: int) -> None:
    """onnxruntime caps only the arena that sessions can ask to share."""
    import onnxruntime as ort

    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": most_bytes}))


def _run_interruptibly(session: Any, inputs: Mapping[str, Any]) -> Any:
    """In a second thread, because Python sees no Ctrl-C while this one is inside onnxruntime."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    with ThreadPoolExecutor(1) as worker:
        try:
            running = worker.submit(session.run, None, dict(inputs), options)
            while wait([running], timeout=0.1).not_done:
                pass  # On Windows, Ctrl-C does not end a wait.
        finally:
            options.terminate = True
    return running.result()
