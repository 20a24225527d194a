"""Graph mode: the user's Python runs on every call, and what it asks for runs as one plan.

Start with `run.py`, which has the idea. Its `Run` builds on `inputs.py`, which turns tensors into
traced values, and on `segments.py`, which computes those. `recording.py` holds what runs share,
and `regions.py` adds one call to that. `compiled.py` starts the runs: it skips one by a `Shortcut`,
drops a recording that is over its `Budget`, and pauses in eager mode when out of `Patience`.
"""

from singa_lite.transforms.jit.compiled import Compiled, jit

__all__ = ["Compiled", "jit"]
