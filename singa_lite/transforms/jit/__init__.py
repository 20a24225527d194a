"""Graph mode: the user's Python runs on every call, and what it asks for runs as one plan.

`run.py` has the idea. `recording.py` holds what calls share, `regions.py` watches a call as it is
recorded, `varying.py` turns sizes into symbols, and `segments.py` compiles and runs the plans.
"""

from singa_lite.transforms.jit.compiled import Compiled, jit

__all__ = ["Compiled", "jit"]
