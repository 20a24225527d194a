"""Graph mode: capture a function of Tensors, and decide when a captured plan still holds."""

from singa_lite.transforms.jit.compiled import Compiled, jit

__all__ = ["Compiled", "jit"]
