"""Drop a check that has passed already, as a backward pass repeats those of its indices.

State is overwritten only after the last check, so a late one costs a copy of every weight.
"""

from singa_lite import backend
from singa_lite.backend import Array
from singa_lite.ir.passes.rewrite import Rewrite
from singa_lite.ir.value import Value


def rule(value: Value, rewrite: Rewrite) -> Array | None:
    if value.primitive is not backend.check:
        return None
    x, holds = value.inputs[:2]
    for other in rewrite.only_users(holds):
        is_earlier_check = other.primitive is backend.check and other in rewrite.new
        if is_earlier_check and other.inputs[0] is x and other.inputs[1] is holds:
            return rewrite.new[other]
    return None
