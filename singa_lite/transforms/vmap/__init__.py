"""`vmap`: a function of one sample as a function of a batch.

The function runs once, on tensors that show one sample and stand for all of them. `mapping` turns
each operator call into a call of `operators.Mapped` on whole batches, and `batching` rewrites that
operator's primitives. So operators need no rules of their own, and `jit` sees ordinary calls.
"""

from singa_lite.transforms.vmap.function import vmap

__all__ = ["vmap"]
